"""Horovod's module for the driver of an elastic job."""
