"""The names that need no framework, where Horovod's scripts look for them."""

# Scripts reach these as attributes, with no import.
from hvdcpp.common import compression, elastic, exceptions, process_sets, util  # noqa: F401
