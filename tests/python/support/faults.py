"""What a rank of a contained job can do to itself or to its launcher. Quick to import."""

import ctypes
import os
import re
import resource
import signal
import sys
import time

# The last words of hvdrun for each, with the culprit's rank, and its exit code.
ENDINGS = {
    "killed": (r"rank {rank} on \S+ was killed by SIGKILL", 137),
    "crashes": (r"rank {rank} on \S+ was killed by SIGSEGV", 139),
    "raises": (r"rank {rank} on \S+ exited with code 1", 1),
    "returns": (r"rank {rank} on \S+ exited with code 0 while rank \d+ still waited for it.*join\(\)", 1),
    "ctrl-c": ("interrupted by SIGINT", 130),
    "sigterm": ("terminated by SIGTERM", 143),
}
# Only a rank on hvdrun's own host can cause these.
TO_THE_LAUNCHER = {"ctrl-c": signal.SIGINT, "sigterm": signal.SIGTERM}


def is_explained(fault, rank, exit_code, last_line, across_hosts):
    words, right_code = ENDINGS[fault]
    if across_hosts and fault in ("raises", "returns"):
        # Open MPI may abort the rank as it exits, and then nobody knows the code that it meant.
        words += r"|rank {rank} on \S+ left the job while rank \d+ still waited for it"
    return exit_code == right_code and bool(re.match(f"hvdrun: ({words.format(rank=rank)})", last_line))


def note_fault():
    os.write(1, f"fault at {time.monotonic()}\n".encode())


def commit(fault):
    note_fault()
    if fault in TO_THE_LAUNCHER:
        os.kill(int(os.environ["LAUNCHER_PID"]), TO_THE_LAUNCHER[fault])
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "crashes":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif fault == "raises":
        raise RuntimeError("a bad shard")
    else:
        sys.exit(0)
