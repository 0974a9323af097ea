"""When the system keeps `init` from working, the error names the limit or the namespace."""

import re
import resource
import signal
from pathlib import Path

import pytest

import hvdcpp.numpy as hvd
from mpi.commands import fails, succeeds
from mpi.rank import total
from support.script import hvdrun


def start_within_limits():
    def error_under(kind, limit):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit, before[1]))
        with pytest.raises(hvd.HorovodInternalError) as caught:
            hvd.init()
        resource.setrlimit(kind, before)
        return str(caught.value)

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # As in a C++ program.
    assert re.search(
        r"create \d+ KiB of shared.*`ulimit -f`.* 1024 KiB", error_under(resource.RLIMIT_FSIZE, 2**20)
    )
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    assert re.search(r"map \d+ KiB of shared.*`ulimit -v`", error_under(resource.RLIMIT_AS, used + 2**22))
    hvd.init()
    assert total(1) == 2


def test_limits_on_files_and_on_the_address_space_are_named():
    assert succeeds(hvdrun(2), start_within_limits) == []


def start_without_room_for_a_thread():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
    hvd.init()


@pytest.mark.slow
def test_a_thread_that_cannot_start_names_the_limit():
    *launcher, python = hvdrun(2)
    large_stacks = ["sh", "-c", 'ulimit -s 131072 && exec "$@"', "sh"]
    output = fails([*launcher, *large_stacks, python], start_without_room_for_a_thread)
    assert re.search(r"could not start the thread.*`ulimit -v`", output)


@pytest.mark.root
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_in_another_network_namespace_is_told_so(rank):
    *launcher, python = hvdrun(2)
    apart = ["sh", "-c", f'[ $HOROVOD_RANK = {rank} ] && exec unshare --net "$@"; exec "$@"', "sh"]
    output = fails([*launcher, *apart, python], hvd.init)
    assert "are in different network namespaces" in output
    assert "did not reach" not in output
