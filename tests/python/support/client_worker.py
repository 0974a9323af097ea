"""One rank of a `Job` whose calls start torch.distributed themselves, as a user's script would.

It neither imports hvdcpp.torch nor calls hvd.init(), so only torch's entry point or the launcher's hook can
bring the backend in.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Client, Connection

import torch


def serve(connection: Connection) -> None:
    while True:
        try:
            call, _, time_limit = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(time_limit)
        signal.alarm(time_limit + 10)  # In case pytest is gone.
        try:
            result = pickle.loads(call)()
        except BaseException:  # pytest's own failures are not an Exception.
            # A library's global state is now in doubt, so the next test gets a new job.
            connection.send(("failed", traceback.format_exc()))
            raise SystemExit(1) from None
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
        connection.send(("finished", pickle.dumps(result)))
        gc.freeze()


def main() -> None:
    faulthandler.enable()
    torch.set_num_threads(1)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DS_ACCELERATOR="cpu")
    with Client(sys.argv[1], family="AF_UNIX") as connection:
        connection.send(int(os.environ["RANK"]))
        serve(connection)


if __name__ == "__main__":
    main()
