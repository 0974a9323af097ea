"""`State`, `ObjectState` and `run`."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hvdcpp import _core
from hvdcpp._elastic import commits, counters, generators, layout, peers, rollback
from hvdcpp._elastic.commits import RANKS_PART, Commits, HostsUpdatedInterrupt, Parts
from hvdcpp._elastic.packing import Links, pack, unpack
from hvdcpp._elastic.restorable import Restorable
from hvdcpp._elastic.saved import Saved
from hvdcpp._native import HorovodInternalError

_Function = TypeVar("_Function", bound=Callable[..., Any])

_EXIT_TO_RESTART = 75  # EX_TEMPFAIL. It is not 0, so that a shell script around the rank stops too.
_LOST_PEER = "Horovod has been shut down"
_ATTRIBUTES_PART = "attributes"
_VALUES_PART = "values"


def broadcast_packed(value: Any) -> Any:
    """Rank 0's value. Unlike `broadcast_object`, it refers to the script's classes and does not copy them."""
    packed = peers.broadcast_bytes(pack(value) if peers.rank() == 0 else bytearray(), "hvdcpp.sync")
    return value if peers.rank() == 0 else unpack(packed)


class State(Restorable):
    """The base class of the training state that survives a restart.

    Most scripts use a subclass, such as `TorchState`. A subclass of your own defines three methods. `save`
    copies the training state into attributes of this object. `restore` puts that copy back, and finds those
    attributes again even in a new process. `sync` makes all ranks agree on the state. It may also define
    `reset`.
    """

    _kept_commits: Commits | None = None  # Set by the first run, if hvdrun keeps this job's commits.
    _number_in_commits = 0
    _running_functions = 0

    def __init__(
        self, bcast_object: Callable[[Any], Any] = broadcast_packed, get_rank: Callable[[], int] = _core.rank
    ) -> None:
        if get_rank is _core.rank and not callable(bcast_object):
            raise TypeError(
                f"{type(self).__name__}: the first argument is {type(bcast_object).__name__}, but must be a "
                "function that broadcasts an object. Pass values by keyword, as in ObjectState(step=0)."
            )
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these functions called after each restart, for example to rescale the learning rate."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Runs after a restart, once the last commit is restored; never at the first start."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """Override it to react to a restart."""

    def commit(self, *, wait: bool = False) -> None:
        """Save the state, and make it the checkpoint to restart from. All ranks call it together.

        The copy is sent to hvdrun and written to `--state-dir` while training goes on. With `wait=True` the
        call waits for that, and raises `OSError` if the commit cannot be written. If saving raises, the
        previous commit stays intact.

        If hosts have been added or removed, it raises `HostsUpdatedInterrupt`, which the `run` decorator
        handles.
        """
        if self._kept_commits is None:
            with rollback.all_or_nothing():
                self.save()
            if commits.has_uploader():
                warnings.warn(
                    "this commit will not survive a restart: its state has not been passed to a function "
                    "that @hvd.elastic.run decorates",
                    stacklevel=2,
                )
            return
        self._send_commit(self._kept_commits, may_leave=self._running_functions > 0, waits=wait)

    def check_host_updates(self) -> None:
        """If the hosts have changed, commit and raise HostsUpdatedInterrupt. All ranks call it together."""
        if self._kept_commits is not None and self._kept_commits.have_hosts_changed():
            self.commit()

    def _send_commit(self, kept: Commits, **how: bool) -> None:
        kept.make(self._number_in_commits, self._save_own_part, self._commit_parts, **how)

    def _save_own_part(self) -> tuple[bytearray, int]:
        self.save()
        own = {"generators": generators.capture(), "objects": self._own_state()}
        return pack(own), counters.checksum([self._number_in_commits, *self._counter_holders()])

    def _begin_run(self) -> None:
        """Resume from the last commit if this is the state's first run and there is one, and sync."""
        kept = commits.connect() if self._kept_commits is None else None
        if kept is None:
            self.sync()
            return
        self._number_in_commits, parts = kept.register_state()
        if parts:
            self._resume_from(parts, kept.origin)
        else:
            if kept.is_fresh and kept.restarts:
                self.on_reset()
            self.sync()
        if kept.is_fresh:  # A failure before the first commit must lead back to these very weights.
            self._send_commit(kept, is_baseline=True)
        self._kept_commits = kept

    def _resume_from(self, parts: Parts, origin: str) -> None:
        own_parts = layout.split(parts[RANKS_PART].view)
        try:
            self._adopt_parts({name: block for name, block in parts.items() if name != RANKS_PART})
            self.restore()
            own = unpack(own_parts[peers.rank()]) if peers.rank() < len(own_parts) else None
        except (MemoryError, OSError, HorovodInternalError):
            raise  # These say nothing about the commit, which must not be thrown away for them.
        except Exception as error:
            raise RuntimeError(
                f"cannot resume from {origin}, which does not fit this script: {error}\n"
                "Run the script that made it, or start over with another --state-dir."
            ) from error
        inherited = _inherited_generators(own_parts) if peers.size() > len(own_parts) else {}
        generators.restore(own["generators"] if own else inherited)
        self.on_reset()
        self.sync()
        self._resume_own(own["objects"] if own else {})

    def _commit_parts(self) -> Parts:
        """What was saved last, without what differs between ranks."""
        return named_blocks({_ATTRIBUTES_PART: self._saved_attributes()})

    def _adopt_parts(self, parts: Parts) -> None:
        """Take `parts`, from a commit of another process, as the copy that `restore` goes back to."""
        if _ATTRIBUTES_PART in parts:
            self._adopt_attributes(unpack(parts[_ATTRIBUTES_PART].view))

    def _own_state(self) -> dict[str, Any]:
        """What differs between ranks, and must be put back after `sync` has overwritten it."""
        return {}

    def _resume_own(self, own: dict[str, Any]) -> None:
        """Put back what `_own_state` gave on this rank before the restart. A new rank gets an empty dict."""


class ObjectState(State):
    """A training state of plain Python values, such as `ObjectState(step=0)`.

    Each keyword becomes an attribute. Only those attributes are saved, as deep copies. When training starts
    or resumes, all ranks take the values of rank 0. `bcast_object` replaces the function that sends them,
    and `get_rank` the one that gives this rank; scripts rarely pass either.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_packed,
        get_rank: Callable[[], int] = _core.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._value_names = list(kwargs)
        self._packed_values = Saved()
        self._check_names(kwargs)
        self._set_values(kwargs)
        self._store_values(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._store_values(self._named_values())

    def restore(self) -> None:
        self._set_values(self._packed_values.load(self._unpack_values))

    def sync(self) -> None:
        if self._value_names:
            self._set_values(self._broadcast_values())
        self.save()

    def _store_values(self, values: dict[str, Any]) -> None:
        self._packed_values.store(values, _OptimizerWarning())

    def _unpack_values(self, packed: layout.Bytes) -> Any:
        return unpack(packed)

    def _broadcast_values(self) -> Any:
        return self._bcast_object(self._named_values())

    def _adopt_values(self, values: dict[str, Any]) -> None:
        self._store_values({name: values.get(name, own) for name, own in self._named_values().items()})

    def _named_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._value_names}

    def _counter_holders(self) -> list[object]:
        return [*super()._counter_holders(), *self._named_values().values()]

    def _set_values(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if hasattr(ObjectState, name):
                raise ValueError(
                    f"{type(self).__name__}: {name!r} is one of its methods. Choose another name."
                )

    def _commit_parts(self) -> Parts:
        return {**super()._commit_parts(), **named_blocks({_VALUES_PART: self._packed_values})}

    def _adopt_parts(self, parts: Parts) -> None:
        super()._adopt_parts(parts)
        values = self._unpack_values(parts[_VALUES_PART].view) if _VALUES_PART in parts else {}
        compare_names(values, self._value_names)
        self._adopt_values(values)


class _OptimizerWarning(Links):
    def reduce(self, value: object) -> Any:
        if (optim := sys.modules.get("torch.optim")) and isinstance(value, optim.Optimizer):
            warnings.warn(
                "an ObjectState brings an optimizer back as a copy, which is not distributed and may train "
                "copies of the parameters. Use a TorchState, which restores it in place.",
                stacklevel=1,
            )
        return NotImplemented


def named_blocks(holders: dict[str, Saved | None]) -> Parts:
    return {name: saved.block for name, saved in holders.items() if saved and saved.block}


def compare_names(committed: Collection[str], present: Collection[str]) -> None:
    """A state may gain entries between runs. It may not lack any, since its next commit would drop them."""
    if lacking := [name for name in committed if name not in present]:
        raise ValueError(f"it holds {', '.join(map(repr, lacking))}, which the state lacks")
    if (new := [name for name in present if name not in committed]) and peers.rank() == 0:
        warnings.warn(f"not in the commit, so starting afresh: {', '.join(map(repr, new))}", stacklevel=2)


def _inherited_generators(own_parts: list[memoryview]) -> dict[str, Any]:
    """The generator states that a new rank takes from rank 0: those that the script seeded alike on both.

    Such a script may count on all ranks drawing the same numbers. All ranks call this together.
    """
    fresh = generators.capture()
    first_fresh = unpack(peers.broadcast_bytes(pack(fresh), "hvdcpp.generators"))
    return {
        name: state
        for name, state in unpack(own_parts[0])["generators"].items()
        if generators.are_equal(fresh.get(name), first_fresh.get(name))
    }


def run(func: _Function) -> _Function:
    """Decorate the training function `func(state, ...)`, so that it resumes from the last commit.

    All ranks call the decorated function together. It restores the last commit, if there is one, gives all
    ranks the same state, and then calls `func`. After a failure or a change of hosts, hvdrun starts the whole
    script again, so only the state survives. See docs/elastic.md.
    """

    @functools.wraps(func)
    def elastic_func(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise ValueError(
                f"the first argument of a function that hvd.elastic.run decorates is {type(state).__name__}. "
                "Pass a State, such as an ObjectState or a TorchState."
            )
        state._begin_run()
        state._running_functions += 1
        try:
            while True:
                try:
                    return func(state, *args, **kwargs)
                except HostsUpdatedInterrupt as interrupt:
                    if state._kept_commits is not None and state._kept_commits.has_left:
                        raise SystemExit(_EXIT_TO_RESTART) from None
                    state.on_reset()  # The script has raised the interrupt itself, so the hosts are the same.
                    if not interrupt.skip_sync:
                        state.sync()
        except HorovodInternalError as error:
            if state._kept_commits is not None and _LOST_PEER in str(error):
                # This exits with one line, since the traceback that matters is that of the rank that failed.
                raise SystemExit(str(error)) from error
            raise
        finally:
            state._running_functions -= 1

    return cast(_Function, elastic_func)
