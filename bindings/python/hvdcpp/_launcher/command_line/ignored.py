from hvdcpp._settings import ignored_variables, no_effect_notice

__all__ = ["ignored_variables", "no_effect_notice"]
