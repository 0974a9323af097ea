"""Guards the methods by which a sharded optimizer uses its state outside `step()`, such as `swap_ema()`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from hvdcpp.torch._optimizer.subclass import is_torchs_own

if TYPE_CHECKING:
    from hvdcpp.torch._sharding.optimizer import ShardedOptimizer


def guarded_methods(plain: type, mixin: type) -> dict[str, Callable[..., Any]]:
    """A replacement for each method that `plain` adds to those of torch's classes."""
    bases = [base for base in plain.__mro__ if not is_torchs_own(base)]
    names = {name for base in bases for name in vars(base) if not name.startswith("__")}
    methods = {name: inspect.getattr_static(plain, name) for name in names - {*dir(Optimizer), *dir(mixin)}}
    return {name: _guarded(name, method) for name, method in methods.items() if inspect.isfunction(method)}


def _guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    is_generator = inspect.isgeneratorfunction(inspect.unwrap(method))

    @functools.wraps(method)
    def guarded(optimizer: ShardedOptimizer, /, *args: Any, **kwargs: Any) -> Any:
        if not optimizer._hvd_guards_methods:
            return method(optimizer, *args, **kwargs)
        with _guarding(optimizer, name):
            result = method(optimizer, *args, **kwargs)
        if is_generator and isinstance(result, contextlib.AbstractContextManager):
            return _guarded_context(result, functools.partial(_guarding, optimizer, name))
        return result

    return guarded


@contextlib.contextmanager
def _guarded_context(context: Any, guarding: Callable[[], Any]) -> Iterator[Any]:
    """The code of a `@contextmanager` runs at the start and the end of the user's block."""

    def leave(*error: Any) -> Any:
        with guarding():
            return context.__exit__(*error)

    with contextlib.ExitStack() as stack:
        with guarding():
            value = context.__enter__()
        stack.push(leave)
        yield value


@contextlib.contextmanager
def _guarding(optimizer: ShardedOptimizer, name: str) -> Iterator[None]:
    """The method gets the whole state if this rank has it. If not, its use of the share is reported."""
    state = optimizer.state
    if optimizer._shards.is_whole:
        with optimizer._shards.lending_copies():
            yield
    elif optimizer._hvd_is_forced or isinstance(state, _ReportingState):
        yield
    else:
        reporting: Any = _ReportingState(state, f"{type(optimizer).__name__}.{name}()")
        optimizer.state = reporting
        try:
            yield
        finally:
            if optimizer.state is reporting:
                optimizer.state = state


@contextlib.contextmanager
def unguarded(optimizer: ShardedOptimizer) -> Iterator[None]:
    """For `step()`, `state_dict()` and their like, which arrange the state themselves.

    They may call guarded methods, or be called by one.
    """
    reporting: Any = optimizer.state
    is_reporting = isinstance(reporting, _ReportingState)
    if is_reporting:
        optimizer.state = reporting.real
    guarded, optimizer._hvd_guards_methods = optimizer._hvd_guards_methods, False
    try:
        yield
    finally:
        optimizer._hvd_guards_methods = guarded
        if is_reporting and optimizer.state is reporting.real:
            optimizer.state = reporting


class _ReportingState(MutableMapping[Any, Any]):
    """Stands for `optimizer.state`, and warns when it is first used."""

    def __init__(self, state: dict[Any, Any], user: str) -> None:
        self.real = state
        self._user: str | None = user

    def _used(self) -> dict[Any, Any]:
        user, self._user = self._user, None
        if user is not None:
            warnings.warn(
                f"{user} uses the optimizer's state, but with shard=True this rank has only its share, so "
                "the other parameters are left out. Call optimizer.consolidate_state_dict() on every rank "
                "first, or leave out shard=True.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self.real

    def __getitem__(self, key: Any) -> Any:
        return self._used()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._used()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._used()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._used())

    def __len__(self) -> int:
        return len(self._used())

    # The inherited forms of these two would make a defaultdict add the key.
    def __contains__(self, key: object) -> bool:
        return key in self._used()

    def get(self, key: Any, default: Any = None) -> Any:
        return self._used().get(key, default)
