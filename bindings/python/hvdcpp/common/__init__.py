"""The names that need no framework, where Horovod's scripts look for them."""
