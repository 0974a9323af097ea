from hvdcpp._launcher.base.loop import Loop, start_thread

__all__ = ["Loop", "start_thread"]
