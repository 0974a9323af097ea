"""The states of a process's global random number generators."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any


def capture() -> dict[str, Any]:
    """Covers only the libraries that the script has imported."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state()
    return states


def restore(states: Mapping[str, Any]) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
    if "torch" in states:
        torch = importlib.import_module("torch")
        torch.set_rng_state(states["torch"])
    if "cuda" in states and (cuda := importlib.import_module("torch.cuda")).is_available():
        cuda.set_rng_state(states["cuda"])


def are_equal(first: Any, second: Any) -> bool:
    """Whether two states of a generator are equal. A state may hold tensors, arrays and dicts."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if hasattr(first, "tolist") and hasattr(second, "tolist"):
        return bool(first.tolist() == second.tolist())
    return type(first) is type(second) and bool(first == second)
