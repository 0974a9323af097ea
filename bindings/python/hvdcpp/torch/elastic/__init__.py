"""Elastic training: a job that loses ranks or hosts goes on from its last commit."""

from hvdcpp._elastic.state import ObjectState, State, run
from hvdcpp.torch.elastic.sampler import ElasticSampler
from hvdcpp.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
