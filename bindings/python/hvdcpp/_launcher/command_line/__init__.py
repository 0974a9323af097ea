"""Reads hvdrun's flags, its config file and its host lists."""
