"""Horovod has its stores and backends for estimators here."""

from hvdcpp.spark._estimators import left_out

raise left_out(__name__)
