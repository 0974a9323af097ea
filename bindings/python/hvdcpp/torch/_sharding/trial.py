"""Finds out whether sharding would change an optimizer's results, by trying it.

Two miniatures of the optimizer take a few steps on the same made-up gradients. One updates all parameters.
The other updates this rank's share, and gets the remaining weights from the first, as it would from other
ranks. If the two part, the optimizer looks across parameters.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdcpp.torch import _compat
from hvdcpp.torch._optimizer.hessians import gradients_have_graph
from hvdcpp.torch._optimizer.wrapped import WrappedOptimizer
from hvdcpp.torch._sharding.global_norm_check import watching_for_global_norm
from hvdcpp.torch._sharding.miniature import Miniature, hold_only
from hvdcpp.torch._sharding.shards import Shards

# The size of the gradients in each step. Clipping shows only on large ones, and a floor only on small ones.
FULL_TRIAL = (1.0, 1.0, 1e-4, 1e-2, 1.0, 1e2, 1e4, 1.0)
SHORT_TRIAL = (1e-2, 1e2)
_LONGEST_SIDE = 16
# The most elements that are copied in full size.
_LARGEST_FULL_COPY = 1 << 24
# A warm-up starts with a learning rate that hardly moves the weights, and would hide any difference.
_LOWEST_RATE = 1e-3
# A batch of parameters may round differently from a smaller batch.
_TOLERANCE = 1e-4

_Weights = Mapping[Tensor, Tensor]


class Finding(enum.IntEnum):
    """Why an optimizer is unfit. The ranks agree on the highest, so the more precise ones come last."""

    NONE = 0
    FAILS = 1
    COMBINES_PARAMETERS = 2
    KEEPS_STATE_ELSEWHERE = 3
    MOVES_WEIGHTS_IN_EVAL = 4
    MOVES_WEIGHTS_FOR_CLOSURE = 5
    TAKES_GLOBAL_NUMBER = 6
    DRAWS_RANDOM_NUMBERS = 7
    TAKES_SECOND_DERIVATIVES = 8
    REPEATS_CLOSURE = 9


class Arguments(NamedTuple):
    """What the user has passed to `step()`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def try_sharding(
    optimizer: WrappedOptimizer, shards: Shards, arguments: Arguments, scales: Sequence[float]
) -> tuple[Finding, Exception | None]:
    """Changes nothing in `optimizer`, and sends nothing. With `FAILS` comes what a miniature has raised."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if not is_lazy(p)]
    if gradients_have_graph(parameters):
        return Finding.TAKES_SECOND_DERIVATIVES, None
    sparse_dims = {p: p.grad.sparse_dim() for p in parameters if p.grad is not None and p.grad.is_sparse}
    failure = None
    # A state whose shapes do not follow its parameter's cannot be cut down. The trial then starts with an
    # empty one, and if the optimizer cannot do that, in full size.
    attempts: list[tuple[int | None, bool]] = [(_LONGEST_SIDE, True), (_LONGEST_SIDE, False)]
    if scales is FULL_TRIAL and sum(map(torch.numel, parameters)) <= _LARGEST_FULL_COPY:
        attempts.append((None, True))
    for longest_side, keeps_state in attempts:
        with _isolated(parameters) as has_drawn:
            try:
                trial = _Trial(optimizer, shards, arguments, longest_side, sparse_dims)
                finding = trial.run(scales, keeps_state)
            except Exception as error:
                finding, failure = Finding.FAILS, error
            if has_drawn():
                finding = max(finding, Finding.DRAWS_RANDOM_NUMBERS)
        if finding != Finding.FAILS:
            return finding, None
    return Finding.FAILS, failure


class _Trial:
    def __init__(
        self,
        optimizer: WrappedOptimizer,
        shards: Shards,
        arguments: Arguments,
        longest_side: int | None,
        sparse_dims: Mapping[Tensor, int],
    ) -> None:
        self._whole, self._sharded = (Miniature(optimizer, shards, longest_side) for _ in range(2))
        self._share = shards.likely_share().intersection(self._whole.parameters)
        self._small_share = {self._sharded.parameters[parameter] for parameter in self._share}
        self._arguments = arguments
        self._sparse_dims = sparse_dims
        self._findings = {Finding.NONE}
        # The weights that the closure has seen. An optimizer may move them before it calls the closure.
        self._evaluated: dict[Miniature, dict[Tensor, Tensor]] = {}

    def run(self, scales: Sequence[float], keeps_state: bool) -> Finding:
        self._whole.drop_state(kept=self._whole.parameters if keeps_state else ())
        self._sharded.drop_state(kept=self._share if keeps_state else ())
        for miniature in (self._whole, self._sharded):
            for group in miniature.optimizer.param_groups:
                if isinstance(group.get("lr"), (int, float)):
                    group["lr"] = max(group["lr"], _LOWEST_RATE)
        self._switch_mode("train")
        for seed, scale in enumerate(scales):
            starts = _weights_of(self._whole)
            self._evaluated.clear()
            self._step(self._whole, seed, scale)
            if max(self._findings):
                return max(self._findings)
            self._step(self._sharded, seed, scale)
            if self._evaluated and _moves_differ(
                starts, self._evaluated[self._whole], self._evaluated[self._sharded], starts
            ):
                return Finding.MOVES_WEIGHTS_FOR_CLOSURE
            if self._weights_differ(starts, self._share) or self._states_differ():
                return Finding.COMBINES_PARAMETERS
            for parameter, small in self._sharded.parameters.items():
                small.detach().copy_(self._whole.parameters[parameter])
        if self._shares_differ():
            return Finding.KEEPS_STATE_ELSEWHERE
        starts = _weights_of(self._whole)
        with contextlib.suppress(KeyError):  # eval() may insist on the state of another rank's parameter.
            self._switch_mode("eval")
        return Finding.MOVES_WEIGHTS_IN_EVAL if self._weights_differ(starts, starts) else Finding.NONE

    def _switch_mode(self, name: str) -> None:
        """Schedule-free optimizers have `train()` and `eval()` as modules do, and trainers call them."""
        for miniature in (self._whole, self._sharded):
            method = getattr(miniature.optimizer, name, None)
            if callable(method) and _needs_no_arguments(method):
                method()

    def _step(self, miniature: Miniature, seed: int, scale: float) -> None:
        calls = 0

        def begin_update() -> None:
            if miniature is self._sharded:
                hold_only(miniature.optimizer, self._small_share, cleanup)
            elif seed == 0:
                watch = watching_for_global_norm(
                    miniature.parameters.values(), lambda: self._findings.add(Finding.TAKES_GLOBAL_NUMBER)
                )
                cleanup.enter_context(watch)

        def closure(*_: object, **__: object) -> Tensor:
            nonlocal calls
            calls += 1
            self._evaluated[miniature] = _weights_of(miniature)
            self._set_gradients(miniature, 2 * seed + 1, scale)
            if calls == 1:
                begin_update()
            else:
                self._findings.add(Finding.REPEATS_CLOSURE)
            return torch.tensor(1 / (seed + 1), device=next(iter(miniature.parameters)).device)

        args, kwargs = self._arguments
        is_positional = bool(args) and callable(args[0])
        is_named = not is_positional and kwargs.get("closure") is not None
        args = tuple(
            closure if is_positional and i == 0 else miniature.copy_of(a) for i, a in enumerate(args)
        )
        kwargs = {
            k: closure if is_named and k == "closure" else miniature.copy_of(v) for k, v in kwargs.items()
        }
        self._set_gradients(miniature, 2 * seed, scale)
        with contextlib.ExitStack() as cleanup:
            if not is_positional and not is_named:
                begin_update()
            miniature.optimizer.step(*args, **kwargs)

    def _set_gradients(self, miniature: Miniature, seed: int, scale: float) -> None:
        generator = torch.Generator("cpu").manual_seed(seed)
        for parameter, small in miniature.parameters.items():
            if small.requires_grad:
                values = torch.randn(small.shape, generator=generator, device="cpu")
                # The square of a large number would overflow float16.
                gradient = (values * (min(scale, 10) if small.dtype == torch.float16 else scale)).to(small)
                dims = self._sparse_dims.get(parameter)
                small.grad = gradient.detach() if dims is None else gradient.detach().to_sparse(dims)

    def _weights_differ(self, starts: _Weights, among: Iterable[Tensor]) -> bool:
        return _moves_differ(starts, self._whole.parameters, self._sharded.parameters, among)

    def _states_differ(self) -> bool:
        """Compares the share's state, the groups' options, and the state that belongs to no parameter."""

        def view(miniature: Miniature) -> list[object]:
            state, groups = miniature.optimizer.state, miniature.optimizer.param_groups
            return [
                [state.get(miniature.parameters[parameter]) or {} for parameter in self._share],
                [{key: value for key, value in group.items() if key != "params"} for group in groups],
                {key: value for key, value in state.items() if isinstance(key, str)},
            ]

        return _differ(view(self._whole), view(self._sharded))

    def _shares_differ(self) -> bool:
        """Whether `state_dict()` holds more than the parameters' own entries that depends on the share."""
        whole, sharded = self._whole.optimizer.state_dict(), self._sharded.optimizer.state_dict()
        return "state" not in whole or _differ({**whole, "state": None}, {**sharded, "state": None})


def _weights_of(miniature: Miniature) -> dict[Tensor, Tensor]:
    return {parameter: small.detach().clone() for parameter, small in miniature.parameters.items()}


def _moves_differ(starts: _Weights, first: _Weights, second: _Weights, among: Iterable[Tensor]) -> bool:
    return any(_differ(first[p].detach() - starts[p], second[p].detach() - starts[p]) for p in among)


def _needs_no_arguments(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


def _differ(first: Any, second: Any) -> bool:
    """Compares numbers and tensors, also inside containers. Other objects count as equal."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return len(first) != len(second) or any(
            _differ(first[key], second[key]) for key in first if key in second
        )
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) != len(second) or any(map(_differ, first, second))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.shape != second.shape:
            return True
        first, second = (tensor.detach().to_dense() for tensor in (first, second))
        if torch.equal(first, second):
            return False
        first, second = (_finite(tensor) for tensor in (first, second))
        return bool((first - second).abs().max() > _TOLERANCE * first.abs().max())
    if isinstance(first, (int, float)) and isinstance(second, (int, float)):
        return bool(abs(first - second) > _TOLERANCE * abs(first))
    return (first is None) != (second is None)


def _finite(tensor: Tensor) -> Tensor:
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return values.cpu().double().nan_to_num(0, 0, 0)


@contextlib.contextmanager
def _isolated(parameters: Sequence[Tensor]) -> Iterator[Callable[[], bool]]:
    """Keeps a trial from touching the program. Gives a function that tells whether it drew random numbers."""
    gpus = sorted({parameter.device.index for parameter in parameters if parameter.device.type == "cuda"})
    numpy_random = sys.modules.get("numpy.random")
    numpy_state, python_state = numpy_random and numpy_random.get_state(), random.getstate()

    def generators() -> object:
        tensors = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
        loaded = sys.modules.get("numpy.random")
        return (
            [tensor.tolist() for tensor in tensors],
            random.getstate(),
            loaded and pickle.dumps(loaded.get_state()),
        )

    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, python_state)
        if numpy_random:
            undo.callback(numpy_random.set_state, numpy_state)
        # A copied optimizer may still reach the real parameters through a lambda. It finds no gradients.
        for parameter in parameters:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        undo.enter_context(_compat.without_compiling())
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        before = generators()
        yield lambda: generators() != before
