"""Helpers, where Horovod's scripts look for them."""
