"""Subsets of a job's ranks."""

from hvdcpp._process_sets import ProcessSet, global_process_set
from hvdcpp._runtime import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
