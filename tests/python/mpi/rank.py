"""What the ranks of these tests run. Collectives take numpy arrays, as torch is slow to import."""

import os
import re
import sys
from pathlib import Path

import numpy as np

import hvdcpp.numpy as hvd

AVERAGE, SUM = hvd.Average, hvd.Sum


def allreduce(array, op=SUM, **options):
    """In place."""
    return hvd.allreduce_(array, op=op, **options)


def broadcast(array, root, **options):
    """In place."""
    return hvd.broadcast_(array, root, **options)


allgather = hvd.allgather


def alltoall(array, splits):
    return hvd.alltoall(array, splits)[0]


def reducescatter(array, op=SUM, **options):
    return hvd.reducescatter(array, op=op, **options)


def total(number, **options):
    return allreduce(np.array([number]), **options).item()


def launched_rank():
    """The launcher's number for this process, which is known before `init`."""
    return int(
        next(filter(None, map(os.getenv, ["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"])))
    )


def mapped_mpi_libraries():
    return set(re.findall(r"/\S+/libmpi\.so\S*", Path("/proc/self/maps").read_text()))


def uses_shared_memory():
    return "memfd:hvd" in Path("/proc/self/maps").read_text()


def say(*words):
    """Print a line in one write, so that the lines of ranks do not mix."""
    os.write(sys.stdout.fileno(), " ".join(map(str, words)).encode() + b"\n")
