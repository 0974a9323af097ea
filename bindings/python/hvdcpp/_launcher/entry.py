from hvdcpp._helpers import helper_command

__all__ = ["helper_command"]
