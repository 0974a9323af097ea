"""Training loops for tests that count what a step costs. Models differ only in their number of parameters."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

import hvdcpp.torch as hvd
from support.devices import DEVICE

FEW, MANY = 8, 400
_ELEMENTS = 8 * 3600
# The weights fill four buckets.
ENVIRONMENT = {"HOROVOD_FUSION_THRESHOLD": str(_ELEMENTS)}
# The replicas are compared in steps 1, 2, 6 and 22.
STEPS_BEFORE_CHECK, STEPS_BEFORE_STEADY = 5, 6


@dataclass(frozen=True)
class Loop:
    name: str
    options: dict[str, object] = field(default_factory=dict)
    passes: int = 1
    uses_no_sync: bool = False
    clips: bool = False
    # Whether the gradients are cleared by `model.zero_grad()`, which the optimizer does not hear of.
    clears_model: bool = False
    sets_to_none: bool = True
    has_frozen_half: bool = False
    has_group_for_each: bool = False
    is_channels_last: bool = False

    def __str__(self) -> str:
        return self.name


LOOPS = [
    Loop("plain"),
    Loop("fp16", {"compression": hvd.Compression.fp16}),
    Loop("clipping", clips=True),
    Loop("passes-per-step", {"backward_passes_per_step": 2}, passes=2),
    Loop("no-sync", passes=2, uses_no_sync=True),
    Loop("two-passes", passes=2),
    Loop("zeroed-in-place", sets_to_none=False, clears_model=True),
    Loop("frozen", has_frozen_half=True),
    Loop("groups", has_group_for_each=True),
    Loop("channels-last", is_channels_last=True),
    Loop("sum", {"op": hvd.Sum}),
    Loop("sum-cleared-by-model", {"op": hvd.Sum}, clears_model=True),
    Loop("sharded", {"shard": True}),
]


class Trainer:
    def __init__(self, loop: Loop, count: int, is_wrapped: bool = True) -> None:
        self._loop, self._is_wrapped = loop, is_wrapped
        layout = torch.channels_last if loop.is_channels_last else torch.contiguous_format
        weight = torch.ones(_ELEMENTS // count // 8, 2, 2, 2, device=DEVICE)
        self.model = nn.ParameterList(weight.clone(memory_format=layout) for _ in range(count))
        self.weights = list(self.model)
        for frozen in self.weights[::2] if loop.has_frozen_half else ():
            frozen.requires_grad_(False)
        self._trained = [weight for weight in self.weights if weight.requires_grad]
        self._gradient = weight
        groups = (
            [{"params": [weight]} for weight in self.weights] if loop.has_group_for_each else self.weights
        )
        self.optimizer = torch.optim.SGD(groups, lr=1e-3, foreach=True)
        if is_wrapped:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, **loop.options)

    def backward(self) -> None:
        """Autograd copies each gradient, which is the least work that it can do for a parameter."""
        torch.autograd.backward(self._trained, [self._gradient] * len(self._trained))

    def step(self) -> None:
        loop = self._loop
        (self.model if loop.clears_model else self.optimizer).zero_grad(set_to_none=loop.sets_to_none)
        for _ in range(loop.passes - 1):
            with (
                self.optimizer.no_sync()
                if loop.uses_no_sync and self._is_wrapped
                else contextlib.nullcontext()
            ):
                self.backward()
        self.backward()
        if loop.clips:
            if self._is_wrapped:
                self.optimizer.synchronize()
            nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()

    def take_steps(self, count: int) -> Trainer:
        for _ in range(count):
            self.step()
        return self


@contextlib.contextmanager
def _traced(tracer: Callable[..., object]) -> Iterator[None]:
    """A tracer sees one thread, so backward stays on it. No finalizer runs meanwhile."""
    before = sys.gettrace()
    gc.disable()
    sys.settrace(tracer)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        sys.settrace(before)
        gc.enable()


def python_events(action: Callable[[], object]) -> int:
    """The calls, lines and returns that Python runs. Each turn of a comprehension is a line."""
    events = 0

    def count(*_: object) -> Callable[..., object]:
        nonlocal events
        events += 1
        return count

    with _traced(count):
        action()
    return events


def added_python(loop: Loop, count: int) -> int:
    """What the wrapper adds to a steady step. A long wait runs Python too, so the least of three counts."""
    wrapped = Trainer(loop, count).take_steps(STEPS_BEFORE_STEADY)
    plain = Trainer(loop, count, is_wrapped=False).take_steps(1)
    return min(python_events(wrapped.step) for _ in range(3)) - python_events(plain.step)
