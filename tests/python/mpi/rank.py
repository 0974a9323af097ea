"""What the ranks of these tests run. Collectives take numpy arrays, as torch is slow to import."""

import os
import re
import sys
from pathlib import Path

import numpy as np

from hvdcpp import _core as hvd
from hvdcpp import _native

AVERAGE, SUM = 0, 1


class _Result:
    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **_):
        return self._capsule


def _run(kind, array, *, in_place=False, process_set=hvd.global_process_set, op=SUM, root=0, splits=None):
    inputs, outputs = [array.__dlpack__()], [array.__dlpack__()] if in_place else None
    results = hvd.session.session().submit(
        True, kind, inputs, outputs, "", hvd.id_of(process_set), op, 1.0, 1.0, root, splits, False
    )
    return array if in_place else np.from_dlpack(_Result(results[0]))


def allreduce(array, **options):
    """In place."""
    return _run(_native.ALLREDUCE, array, in_place=True, **options)


def broadcast(array, root, **options):
    """In place."""
    return _run(_native.BROADCAST, array, in_place=True, root=root, **options)


def allgather(array):
    return _run(_native.ALLGATHER, array)


def alltoall(array, splits):
    return _run(_native.ALLTOALL, array, splits=splits)


def reducescatter(array, **options):
    return _run(_native.REDUCESCATTER, array, **options)


def total(number, **options):
    return allreduce(np.array([number]), **options).item()


def launched_rank():
    """The launcher's number for this process, which is known before `init`."""
    return int(next(filter(None, map(os.getenv, ["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]))))


def mapped_mpi_libraries():
    return set(re.findall(r"/\S+/libmpi\.so\S*", Path("/proc/self/maps").read_text()))


def uses_shared_memory():
    return "memfd:hvd" in Path("/proc/self/maps").read_text()


def say(*words):
    """Print a line in one write, so that the lines of ranks do not mix."""
    os.write(sys.stdout.fileno(), " ".join(map(str, words)).encode() + b"\n")
