"""What elastic training costs. Rank 0 prints the figures.

hvdrun -np 2 --state-dir DIR tools/bench_elastic.py commit
hvdrun -np 2 --min-np 2 tools/bench_elastic.py restart
"""

from __future__ import annotations

import argparse
import os
import signal
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import hvdcpp.torch as hvd
from hvdcpp.torch import elastic

ROUNDS = 9
FAILURES = 3
FAILED_AT = Path("bench_elastic.tmp")


def seconds(action: Callable[[], object]) -> float:
    hvd.barrier()
    start = time.perf_counter()
    action()
    hvd.barrier()
    return time.perf_counter() - start


@elastic.run
def compare_with_a_copy(state: elastic.TorchState) -> None:
    weights = list(state.model.state_dict().values())
    copies = [weight.clone() for weight in weights]

    def copy() -> None:
        for target, weight in zip(copies, weights):
            target.copy_(weight)

    copying, apart = [], []
    for _ in range(ROUNDS):
        state.commit(wait=True)
        copying.append(seconds(copy))
        apart.append(seconds(state.commit))
    in_a_row = [seconds(state.commit) for _ in range(2 * ROUNDS)]
    if hvd.rank() == 0:
        unit = statistics.median(copying)
        print(f"one copy: {1000 * unit:.1f} ms")
        print(f"a commit, once the one before is written: {statistics.median(apart) / unit:.2f} copies")
        print(f"commits with no pause between them: {statistics.median(in_a_row) / unit:.2f} copies")


def process_age() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


@elastic.run
def fail_and_resume(state: elastic.TorchState, called_at: float, raises: bool) -> None:
    if state.failures and hvd.rank() == 0:
        restoring = time.time() - called_at
        starting = time.time() - process_age() - float(FAILED_AT.read_text())
        print(
            f"resumed in {starting + restoring:.2f} s, plus the script's own start-up: "
            f"{starting:.2f} s until the new ranks ran, and {restoring:.2f} s to restore"
        )
        FAILED_AT.unlink()
    if state.failures < FAILURES:
        state.failures += 1
        state.commit()
        if hvd.rank() == hvd.size() - 1:
            FAILED_AT.write_text(str(time.time()))
            if raises:
                raise RuntimeError("a planned failure")
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the cost of a commit, or of a restart.")
    parser.add_argument("what", choices=["commit", "restart"])
    parser.add_argument("--mib", type=int, default=256, help="size of the state, in layers of 1 MiB")
    parser.add_argument("--raises", action="store_true", help="fail by an exception, and not by SIGKILL")
    arguments = parser.parse_args()

    hvd.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(511, 512) for _ in range(arguments.mib)))
    state = elastic.TorchState(model, failures=0)
    if arguments.what == "commit":
        compare_with_a_copy(state)
    else:
        hvd.barrier()
        fail_and_resume(state, time.time(), arguments.raises)


if __name__ == "__main__":
    main()
