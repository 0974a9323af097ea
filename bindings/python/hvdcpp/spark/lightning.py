"""Horovod has its estimator for Lightning here."""

from hvdcpp.spark._estimators import left_out

raise left_out(__name__)
