from hvdcpp._launcher.base.hosts import fill, parse_host_list

__all__ = ["fill", "parse_host_list"]
