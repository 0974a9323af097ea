from hvdcpp._launcher.base.processes import (
    descendants,
    die_with_parent,
    kill_descendants,
    leaving_nothing_behind,
    send_signal,
)

__all__ = ["descendants", "die_with_parent", "kill_descendants", "leaving_nothing_behind", "send_signal"]
