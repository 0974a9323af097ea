"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

from hvdcpp._elastic.state import ObjectState, State, run

__all__ = ["ObjectState", "State", "run"]
