"""Runs the ranks of a job as Ray actors."""

try:
    import ray  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "ray":
        raise
    raise ModuleNotFoundError("hvdcpp.ray needs Ray. Install it with: pip install ray", name="ray") from None

from hvdcpp.ray.elastic import ElasticRayExecutor
from hvdcpp.ray.runner import RayExecutor
from hvdcpp.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
