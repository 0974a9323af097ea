"""Starts and ends the process's runtime."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util  # noqa: F401  Its exit handler waits for children, so `shutdown` must run before it.
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal

from hvdcpp import _native
from hvdcpp._core import sharing
from hvdcpp._core.process_sets import (
    ProcessSet,
    add_process_set,
    is_communicator,
    register_global_set,
    unregister_all,
)
from hvdcpp._core.session import is_initialized, session, set_session
from hvdcpp._settings import ignored_variables, no_effect_notice

_init_callbacks: list[Callable[[], None]] = []
_last_calls: list[Callable[[], None]] = []
_shutdown_callbacks: list[Callable[[], None]] = []
_lock = threading.RLock()
# The process sets that `shutdown` has left in a runtime that torch.distributed went on using.
_leftover_sets: dict[_native.Session, list[int]] = {}


def on_init(callback: Callable[[], None]) -> None:
    """Has every `init` that starts a session call `callback` once the rank is known, and now if one runs."""
    _init_callbacks.append(callback)
    if is_initialized():
        callback()


def before_shutdown(callback: Callable[[], None]) -> None:
    """Has every shutdown call `callback` while the runtime still works. It must neither wait nor raise."""
    _last_calls.append(callback)


def on_shutdown(callback: Callable[[], None]) -> None:
    """Has every shutdown call `callback`, to drop what belonged to that runtime."""
    _shutdown_callbacks.append(callback)


def _ranks_or_handle(comm: Any) -> tuple[list[int], int | None]:
    if is_communicator(comm):
        mpi = sys.modules["mpi4py.MPI"]
        if comm == mpi.COMM_NULL or comm.Is_inter():
            raise ValueError("init: comm is null or an intercommunicator. Pass one that holds this rank.")
        return [], mpi._handleof(comm)
    try:
        return [] if comm is None else [operator.index(rank) for rank in comm], None
    except TypeError:
        raise ValueError(f"init: comm is {comm!r}. Pass a list of ranks or an mpi4py communicator.") from None


def init(
    comm: Iterable[int] | object | None = None,
    process_sets: Iterable[ProcessSet | Iterable[int]] | Literal["dynamic"] | None = None,
) -> None:
    """Connect this process to the other ranks of its job. Every rank calls it before any collective.

    Without a launcher, the job has one rank. A second call does nothing.

    - `comm` restricts the job to some of the launched ranks. It is a list of ranks or an mpi4py communicator,
      and must include this rank. If the job uses MPI, the other ranks must start MPI too, either through
      mpi4py or with a `comm` of their own. Without `comm`, `init` shares the runtime that `torch.distributed`
      has started, if there is one.
    - `process_sets` are registered as by `add_process_set`. That function works at any time, so Horovod's
      value `"dynamic"` changes nothing.
    """
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"init: process_sets is {process_sets!r}. Pass a list of ProcessSet, or 'dynamic'.")
    static_sets = [] if process_sets is None or isinstance(process_sets, str) else list(process_sets)
    with _lock:
        if is_initialized():
            return
        started = (sharing.shared() if comm is None else None) or _native.Session(*_ranks_or_handle(comm))
        sharing.hold(started)
        if sharing.shared() is None:
            sharing.share(started)
        set_session(started)
        register_global_set(comm if is_communicator(comm) else None)
        try:
            started.agree("init()", [("the number of process sets", str(len(static_sets)))], 0)
            for number in _leftover_sets.pop(started, []):
                started.remove_process_set(number)
            for process_set in static_sets:
                add_process_set(process_set)
            for callback in _init_callbacks:
                callback()
        except BaseException:
            shutdown()
            raise
        if started.rank == 0 and "HVDCPP_JOB_ID" not in os.environ:  # hvdrun has said it already.
            _mention_ignored_variables()


@functools.cache
def _mention_ignored_variables() -> None:
    if names := ignored_variables(os.environ):
        print(f"hvdcpp: {no_effect_notice(names)}", file=sys.stderr)


def shutdown() -> None:
    """Leave the job. Collectives that are still pending fail.

    It runs by itself when the process exits, and `init` may be called again after it. If `torch.distributed`
    uses the same runtime, the runtime goes on until `destroy_process_group`, and pending collectives stay
    pending.
    """
    _leave(sharing.release)


@atexit.register
def _shut_down_at_exit() -> None:
    _leave(lambda _: sharing.shut_down_all())


def _leave(end_runtime: Callable[[_native.Session], None]) -> None:
    with _lock:
        if not is_initialized():
            return
        for callback in _last_calls:
            callback()
        runtime = session()
        end_runtime(runtime)
        set_session(None)
        for callback in _shutdown_callbacks:
            callback()
        numbers = unregister_all()
        if runtime.is_running:
            _leftover_sets[runtime] = numbers


def _leave_after_an_uncaught_exception() -> None:
    """Leaves the job at once if the main thread has raised while other threads still run.

    Python waits for those threads before it runs exit handlers, and the other ranks would wait as long.
    """
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    if hasattr(sys, "last_value") and not all(thread.daemon for thread in others):
        # The session stays set, so that a later call on those threads says that it has been shut down.
        sharing.shut_down_all()


# Only this private function runs a callback before that wait. It raises if the main thread has ended.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_leave_after_an_uncaught_exception)  # type: ignore[attr-defined]


def _reset_lock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)
