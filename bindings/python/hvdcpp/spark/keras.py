"""Horovod has its estimator for Keras here."""

from hvdcpp.spark._estimators import left_out

raise left_out(__name__)
