"""How time and memory grow with the work: `hvdrun -np 2 tools/bench_scaling.py`."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import torch

import hvdcpp.torch as hvd
from hvdcpp._bench.together import take_turns

Work = Callable[[], object]
MIB = 1 << 20


def loose_requests(count: int) -> Work:
    tensors = [torch.ones(256) for _ in range(count)]

    def work() -> None:
        for handle in [hvd.allreduce_async_(t, name=f"{count}.{i}") for i, t in enumerate(tensors)]:
            hvd.synchronize(handle)

    return work


def training_step(count: int, elements: int = 256, is_wrapped: bool = True) -> Work:
    weights = [torch.ones(elements, requires_grad=True) for _ in range(count)]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    if is_wrapped:
        hvd.DistributedOptimizer(optimizer)

    def work() -> None:
        optimizer.zero_grad()
        torch.autograd.backward([weight.sum() for weight in weights])
        optimizer.step()

    return work


def one_tensor(mib: int) -> Work:
    tensor = torch.ones(mib * MIB // 4)
    return lambda: hvd.allreduce_(tensor)


def one_copy(mib: int) -> Work:
    source, target = torch.ones(mib * MIB // 4), torch.ones(mib * MIB // 4)
    return lambda: target.copy_(source)


def tenfold(make: Callable[[int], Work], amount: int) -> str:
    works = {"once": make(amount), "tenfold": make(10 * amount)}
    seconds = take_turns(works, torch.device("cpu"), max, warm_ups=1, calls=1, rounds=25)
    return f"{seconds['tenfold'] / seconds['once']:.1f} times the time"


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_of_training(is_wrapped: bool) -> float:
    step = training_step(16, 64 * MIB // 4, is_wrapped)
    for _ in range(3):
        step()
    return peak_mib()


def main() -> None:
    plain = peak_of_training(is_wrapped=False)
    hvd.init()
    figures = {
        "a model of 1 GiB": f"{peak_of_training(is_wrapped=True) - plain:.0f} MiB more than without hvdcpp",
        "4,000 requests against 400": tenfold(loose_requests, 400),
        "a step with 4,000 parameters against 400": tenfold(training_step, 400),
        "  the same without hvdcpp": tenfold(lambda count: training_step(count, is_wrapped=False), 400),
        "an all-reduce of 640 MiB against 64": tenfold(one_tensor, 64),
        "  a plain copy": tenfold(one_copy, 64),
    }
    if hvd.rank() == 0:
        print(*(f"{what}: {figure}" for what, figure in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
