"""Runs a collective over a range of sizes, on each library in turn."""

from __future__ import annotations

import itertools
import operator
import os
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

import hvdcpp.torch as hvd
from hvdcpp._bench import flags
from hvdcpp._bench.cases import REDUCING, WITH_IN_PLACE_FORM, Case
from hvdcpp._bench.libraries import Library, Prepared
from hvdcpp._bench.peers import ranks_on_this_gpu
from hvdcpp._bench.together import OURS, OverRanks, RefusalError, agree, first_line, take_turns

# How the ranks' times are combined, indexed by the value of -a.
OVER_RANKS: list[tuple[str, OverRanks]] = [
    ("rank 0's", operator.itemgetter(0)),
    ("the ranks' mean", statistics.fmean),
    ("the quickest rank's", min),
    ("the slowest rank's", max),
]


@dataclass(frozen=True)
class Measurement:
    time_us: float
    algbw: float
    busbw: float
    # Elements, over all ranks. None if nothing was checked.
    wrong: int | None
    # The time as a multiple of hvdcpp's.
    ratio: float


@dataclass(frozen=True)
class Row:
    library: str
    size: int
    count: int
    type: str
    redop: str | None
    root: int | None
    offset: int | None
    out_of_place: Measurement
    in_place: Measurement | None


def _sizes(options: Namespace) -> Iterator[int]:
    size = options.minbytes
    while size <= options.maxbytes:
        yield size
        size = max(1, size * options.stepfactor) if options.stepfactor > 1 else size + options.stepbytes


def _ops(options: Namespace) -> list[str | None]:
    if options.command not in REDUCING:
        return [None]
    possible = flags.OPS if options.command == "allreduce" else ("sum", "avg")
    if options.op not in (*possible, flags.ALL):
        raise RefusalError(f"{options.command} has no op {options.op}. Use one of {', '.join(possible)}.")
    return [op for op in possible if options.op in (op, flags.ALL)]


def _roots(options: Namespace) -> list[int | None]:
    if options.command != "broadcast":
        return [None]
    if options.root != flags.ALL and options.root >= hvd.size():
        raise RefusalError(f"-r is {options.root}, but the job's last rank is {hvd.size() - 1}.")
    return [root for root in range(hvd.size()) if options.root in (root, flags.ALL)]


def plan(options: Namespace) -> Iterator[Case]:
    """The cases that the flags ask for. A size is rounded down to whole elements."""
    collective, ranks = options.command, hvd.size()
    if collective == "sendrecv" and ranks == 1:
        raise RefusalError("sendrecv needs two ranks or more. Start it with hvdrun -np 2.")
    datatypes = [name for name in flags.DATATYPES if options.datatype in (name, flags.ALL)]
    for datatype, offset in itertools.product(datatypes, options.offset or ()):
        if offset % (element := getattr(torch, datatype).itemsize):
            raise RefusalError(f"--offset {offset} would misalign {datatype}. Give multiples of {element}.")

    def cases_of(datatype: str, op: str | None, root: int | None) -> Iterator[Case]:
        counts = (Case.count_for(size, collective, datatype, ranks) for size in _sizes(options))
        for count, _repeats in itertools.groupby(filter(None, counts)):
            for offset in options.offset or [None]:
                yield Case(collective, count, datatype, op, root, ranks, offset)

    kinds = itertools.product(datatypes, _ops(options), _roots(options))
    cases = itertools.chain.from_iterable(itertools.starmap(cases_of, kinds))
    first = next(cases, None)
    if first is None:
        smallest = Case(collective, 1, datatypes[0], None, None, ranks).size
        raise RefusalError(f"the smallest {collective} here has {smallest} bytes. Raise -b or -e.")
    return itertools.chain([first], cases)


def check_memory(options: Namespace, device: torch.device, libraries: int) -> None:
    """Refuses a sweep that would run out of memory at its largest size."""
    # The input, the right result, the comparison's scratch and each library's output.
    needed = options.maxbytes * (3 + libraries)
    if device.type == "cuda":
        present = torch.cuda.get_device_properties(device).total_memory // len(ranks_on_this_gpu(device))
    else:
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // hvd.local_size()
    problem = f"a rank would need {needed >> 20} MiB of memory and has {present >> 20} MiB. Lower -e."
    agree(problem if needed > present else None)


def _result_of(prepared: Prepared) -> Tensor:
    call, output = prepared
    result: Tensor = call()
    return result if output is None else output


class Sweep:
    def __init__(
        self,
        libraries: Mapping[str, Library],
        options: Namespace,
        device: torch.device,
        on_unsupported: Callable[[str, str], None],
    ) -> None:
        """`on_unsupported` gets a peer's name and the reason, for each case that the peer cannot run."""
        self._libraries = libraries
        self._options = options
        self._device = device
        self._on_unsupported = on_unsupported

    def run(self, case: Case) -> list[Row]:
        """A row for each library that can run the case."""
        able = [name for name in self._libraries if name == OURS or self._supports(name, case)]
        out_of_place = self._measure(able, case, in_place=False)
        in_place = self._measure(able, case, in_place=True) if case.collective in WITH_IN_PLACE_FORM else {}
        columns = (case.size, case.count, case.datatype, case.op, case.root, case.offset)
        return [Row(name, *columns, out_of_place[name], in_place.get(name)) for name in able]

    def _supports(self, name: str, case: Case) -> bool:
        source = torch.zeros(case.input_count, dtype=case.dtype, device=self._device)
        problem = None
        try:
            _result_of(self._libraries[name].prepare(case, source, False))
        except (RuntimeError, TypeError, ValueError, OverflowError) as error:
            problem = first_line(error)
        try:
            agree(problem)
        except RefusalError as refusal:
            self._on_unsupported(name, str(refusal))
            return False
        return True

    def _count_wrong(self, name: str, case: Case, in_place: bool) -> int | None:
        if self._options.check == 0:
            return None
        wrong = 0
        for seed in range(1, 1 + self._options.check):
            source = case.input_of(hvd.rank(), seed, self._device)
            result = _result_of(self._libraries[name].prepare(case, source, in_place))
            wrong += case.count_wrong(result, hvd.rank(), seed)
        return int(hvd.allreduce(torch.tensor(wrong), op=hvd.Sum))

    def _time(self, names: list[str], case: Case, in_place: bool) -> dict[str, float]:
        options = self._options
        # In place, floats soon reach infinity, which costs a processor no more than other values.
        source = case.input_of(hvd.rank(), 0, self._device)
        prepared = {name: self._libraries[name].prepare(case, source, in_place) for name in names}
        return take_turns(
            {name: call for name, (call, _output) in prepared.items()},
            self._device,
            OVER_RANKS[options.average][1],
            warm_ups=options.warmup_iters,
            calls=options.iters,
            rounds=options.rounds,
        )

    def _measure(self, names: list[str], case: Case, in_place: bool) -> dict[str, Measurement]:
        seconds = self._time(names, case, in_place)
        measurements = {}
        for name in names:
            algbw = case.size / seconds[name] / 1e9
            measurements[name] = Measurement(
                time_us=seconds[name] * 1e6,
                algbw=algbw,
                busbw=algbw * case.bus_factor,
                wrong=self._count_wrong(name, case, in_place),
                ratio=seconds[name] / seconds[OURS],
            )
        return measurements
