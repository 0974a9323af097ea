"""One rank of a `Job`: runs each call that it is sent between `hvd.init()` and `hvd.shutdown()`."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Client, Connection
from unittest import mock

from hvdcpp._core import handles, sharing
from support import devices, gpus

# The ranks of the NumPy adapter's tests must work where torch is not installed.
USES_TORCH = os.environ.get("HVDCPP_TEST_ADAPTER") != "numpy"
if USES_TORCH:
    import torch

    import hvdcpp.torch as hvd
else:
    import hvdcpp.numpy as hvd


@contextlib.contextmanager
def watchdog(seconds: int) -> Iterator[None]:
    """Print all stacks after `seconds`. A little later end this process, in case pytest is gone."""
    faulthandler.dump_traceback_later(seconds)
    signal.alarm(seconds + 10)
    yield
    signal.alarm(0)
    faulthandler.cancel_dump_traceback_later()


class KeptRuntime:
    """Holds a runtime from one call to the next, as torch.distributed would, to spare NCCL's start and end.

    `hvd.shutdown()` still resets all that Python knows, and the next `hvd.init()` joins the runtime.
    """

    def __init__(self) -> None:
        self._session = None
        self._environment: Mapping[str, str] = {}

    def init(self, environment: Mapping[str, str]) -> None:
        if environment != self._environment:
            self.release()
        self._environment = environment
        hvd.init()
        self.release()  # So that a test's own shutdown is a real one.

    def hold(self) -> None:
        self._session = sharing.shared()
        sharing.hold(self._session)

    def release(self) -> None:
        if self._session is not None:
            sharing.release(self._session)
        self._session = None


def run_call(
    connection: Connection, call: bytes, environment: Mapping[str, str], kept: KeptRuntime
) -> object:
    try:
        kept.init(environment)
        runtime = sharing.shared()
        if USES_TORCH:
            torch.manual_seed(0)
        with devices.restored() if USES_TORCH else contextlib.nullcontext():
            result = pickle.loads(call)()
        if gpus.IDS and USES_TORCH and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A kernel's fault or hang belongs to this call, and not to the next.
        hvd.barrier()
        if gpus.IDS:
            # The test may have started another runtime, with other settings, or left collectives open.
            is_used_up = sharing.shared() is not runtime or bool(handles._pending)
            if not hvd.any_rank(is_used_up, name="is the runtime used up"):
                kept.hold()
        return result
    except BaseException:  # pytest's own failures are not an Exception.
        # Sent at once, so that it is shown even if the shutdown hangs.
        connection.send(("failed", traceback.format_exc()))
        return None
    finally:
        # After a failure this also frees the peers that wait for this rank.
        hvd.shutdown()


def serve(connection: Connection) -> None:
    kept = KeptRuntime()
    while True:
        try:
            call, environment, time_limit = connection.recv()
        except EOFError:
            kept.release()
            return
        with watchdog(time_limit), mock.patch.dict(os.environ, environment):
            result = run_call(connection, call, environment, kept)
        # Plain pickle, because `send` would pass a tensor as shared memory.
        connection.send(("finished", pickle.dumps(result)))
        # What survives is mostly torch, which later collections need not walk again.
        gc.collect()
        gc.freeze()


def main() -> None:
    faulthandler.enable()
    if USES_TORCH:
        torch.set_num_threads(1)
    else:
        gpus.hide_other_gpus()
    gc.freeze()
    # The first init() also waits for the slowest rank's imports.
    with watchdog(60):
        hvd.init()
        rank = hvd.rank()
        if USES_TORCH:
            devices.prepare(rank, hvd.size())
        hvd.barrier()
        hvd.shutdown()
    with Client(sys.argv[1], family="AF_UNIX") as connection:
        connection.send(rank)
        serve(connection)


if __name__ == "__main__":
    main()
