from hvdcpp._launcher.starters.builder import JobBuilder as JobFactory

__all__ = ["JobFactory"]
