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
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection
from unittest import mock

from support import devices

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


def run_call(connection: Connection, call: bytes) -> object:
    try:
        hvd.init()
        if USES_TORCH:
            torch.manual_seed(0)
        result = pickle.loads(call)()
        hvd.barrier()
        return result
    except BaseException:  # pytest's own failures are not an Exception.
        # Sent at once, so that it is shown even if the shutdown hangs.
        connection.send(("failed", traceback.format_exc()))
        return None
    finally:
        # After a failure this also frees the peers that wait for this rank.
        hvd.shutdown()


def serve(connection: Connection) -> None:
    while True:
        try:
            call, environment, time_limit = connection.recv()
        except EOFError:
            return
        with watchdog(time_limit), mock.patch.dict(os.environ, environment):
            result = run_call(connection, call)
        # Plain pickle, because `send` would pass a tensor as shared memory.
        connection.send(("finished", pickle.dumps(result)))
        # What survives is mostly torch, which later collections need not walk again.
        gc.collect()
        gc.freeze()


def main() -> None:
    faulthandler.enable()
    if USES_TORCH:
        torch.set_num_threads(1)
    gc.freeze()
    # The first init() also waits for the slowest rank's imports.
    with watchdog(60):
        hvd.init()
        rank = hvd.rank()
        devices.prepare(rank, hvd.size())
        hvd.barrier()
        hvd.shutdown()
    with Client(sys.argv[1], family="AF_UNIX") as connection:
        connection.send(rank)
        serve(connection)


if __name__ == "__main__":
    main()
