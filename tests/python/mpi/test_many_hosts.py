"""Plain C++ ranks on 16 test hosts: their results, and what each host sends to whom."""

import collections
import functools

import pytest

from cpp.building import ROOT, compile_by_hand, may_build, run
from mpi.commands import TIME_LIMIT, mpirun, on_hosts

pytestmark = [pytest.mark.root, may_build]

HOSTS, LEVELS = 16, 4
TENSOR = 1 << 20
OTHERS = (HOSTS - 1) / HOSTS

# The most that a host may send in an operation, as a multiple of the tensor.
SHARE_SENT = {
    "allreduce": 2 * OTHERS,
    "maximum": 2 * OTHERS,
    "bfloat16": 2 * OTHERS,
    "reduce": 1,
    "reducescatter": OTHERS,
    "allgather": OTHERS,
    "broadcast": 2,
    "gather": 0.55,
    "scatter": 1,
    "small_allreduce": 0,
    "small_bfloat16": 0,
    "narrow_average": LEVELS * 4000 / TENSOR,
    "alltoall_counts": 0,
}
# For MPI's headers and for negotiation.
OVERHEAD = 0.02


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("many hosts") / "collectives"
    compile_by_hand(ROOT / "tests" / "hosts" / "collectives.cc", path)
    return path


class Traffic:
    """Runs tests/hosts/collectives.cc, which checks all results, and reads its reports."""

    def __init__(self, program, folder, kind, ranks_per_host, **variables):
        ranks = HOSTS * ranks_per_host
        hosts = ",".join(f"host{number}:{ranks_per_host}" for number in range(1, HOSTS + 1))
        # No host knows that it shares two cores with the others.
        placing = ["-H", hosts, "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        flags = ["-hosts", hosts] if kind == "mpich" else placing
        launcher = mpirun(kind, ranks, *flags, HOROVOD_START_TIMEOUT=2 * TIME_LIMIT, **variables)[:-1]
        run(*on_hosts(HOSTS), *launcher, program, folder, environment={"OMP_NUM_THREADS": "1"})
        self.links = collections.defaultdict(collections.Counter)
        self.received_by_rank = collections.defaultdict(collections.Counter)
        for rank in range(ranks):
            for line in (folder / str(rank)).read_text().splitlines():
                operation, host, *counts = line.split()
                for sender, size in (map(int, count.split(":")) for count in counts):
                    self.links[operation][sender, int(host)] += size
                    self.received_by_rank[operation][rank] += size

    def most_sent(self, operation):
        sent = collections.Counter()
        for (sender, _), size in self.links[operation].items():
            sent[sender] += size
        return max(sent.values()) / TENSOR

    def most_peers(self, operation):
        """A neighbour in the tree of negotiation counts only if data has passed too."""
        tree = set(map(frozenset, self.links["barrier"]))
        links = self.links[operation].items()
        pairs = {frozenset(link) for link, size in links if size > TENSOR / 64 or frozenset(link) not in tree}
        return max(collections.Counter(host for pair in pairs for host in pair).values(), default=0)

    def check_bytes_and_peers(self):
        for operation, share in SHARE_SENT.items():
            assert self.most_sent(operation) <= share + OVERHEAD, operation
            assert self.most_peers(operation) <= 2 * LEVELS + 1, operation
        assert self.most_sent("allreduce") >= 2 * OTHERS
        # Adasum is a large exchange and small sums, which take different routes.
        assert self.most_peers("adasum") <= 3 * LEVELS

    def leaves_out_zeros(self):
        """Only hvdcpp's own algorithms do, which tells them from the library's."""
        return self.most_sent("zeros") < OVERHEAD


@pytest.fixture
def run_job(program, tmp_path):
    return functools.partial(Traffic, program, tmp_path)


def test_the_collectives_of_mpich(run_job):
    traffic = run_job("mpich", 1)
    traffic.check_bytes_and_peers()
    assert not traffic.leaves_out_zeros()


def test_both_ranks_of_each_host_use_the_collectives_of_open_mpi(run_job):
    traffic = run_job("openmpi", 2)
    traffic.check_bytes_and_peers()
    assert not traffic.leaves_out_zeros()
    for operation in ("allreduce", "maximum", "allgather", "reducescatter"):
        received = [traffic.received_by_rank[operation][rank] / TENSOR for rank in range(2 * HOSTS)]
        assert received == pytest.approx([SHARE_SENT[operation] / 2] * 2 * HOSTS, abs=OVERHEAD), operation
    assert max(traffic.received_by_rank["broadcast"].values()) / TENSOR <= 0.5 + OVERHEAD


def test_the_setting_keeps_to_hvdcpps_own_algorithms(run_job):
    traffic = run_job("openmpi", 1, HVDCPP_MPI_COLLECTIVES="never")
    traffic.check_bytes_and_peers()
    assert traffic.leaves_out_zeros()
    assert traffic.most_peers("start") <= 2 * LEVELS + 1
