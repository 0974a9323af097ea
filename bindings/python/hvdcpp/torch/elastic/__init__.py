"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

import torch

from hvdcpp import _moved
from hvdcpp._elastic.state import ObjectState, State, run
from hvdcpp.torch.elastic.sampler import ElasticSampler
from hvdcpp.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

if torch.__version__ >= "2.6":  # Older versions cannot allow a class under another name.
    torch.serialization.add_safe_globals(list(_moved.data_classes()))
