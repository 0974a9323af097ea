from hvdcpp._launcher.base.hosts import Host
from hvdcpp._launcher.supervision.spec import JobSpec as Plan

__all__ = ["Host", "Plan"]
