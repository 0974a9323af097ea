"""Jobs that mpirun starts, on this host and on test hosts."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hvdcpp
from hvdcpp._launcher.base import handshake
from hvdcpp._launcher.starters.rendezvous import Listener
from launcher.harness import MPI_KINDS, PATIENCE, Workspace, last_line, only_line, sorted_lines, wait_until
from support import mpi

PACKAGE = Path(hvdcpp.__file__).parent
AWKWARD = "a 'b' \"c\" $(d) `e`; * \\ : \n"

every_mpi = pytest.mark.parametrize("kind", MPI_KINDS)


def on_hosts(count=2, *, host2="true"):
    """A command prefix: makes the hosts, and first runs a shell command on the second."""
    return [mpi.WITH_HOSTS, str(count), "--", "sh", "-c", 'ssh -n host2 "$0" && exec "$@"', host2]


def with_library(kind):
    return {**mpi.environment(kind), "LD_LIBRARY_PATH": str(mpi.prefix(kind) / "lib")}


def results(done):
    return [json.loads(line.partition(" ")[2]) for line in sorted_lines(done)]


@every_mpi
@pytest.mark.root
def test_mpi_and_hvdrun_agree_on_ranks_and_hosts(workspace, kind):
    script = workspace.script("""
        import json
        from mpi4py.MPI import COMM_WORLD as world
        names = [socket.gethostname(), os.environ["HOROVOD_HOSTNAME"]]
        print(json.dumps([world.rank, world.allreduce(1), *names, len(os.sched_getaffinity(0))]))
    """)
    (workspace.directory / "hosts").write_text("host2 slots=2\nhost1\nhost3:4\n")
    arguments = ["-np", "4", "--hostfile", "hosts", "--network-interface", "eth0", script]
    done = workspace.run(*arguments, prefix=on_hosts(3), env=with_library(kind))
    cores = len(os.sched_getaffinity(0))
    hosts = ["host2", "host2", "host1", "host3"]
    assert results(done) == [[rank, 4, host, host, cores] for rank, host in enumerate(hosts)]


@every_mpi
@pytest.mark.root
def test_text_arrives_unchanged_over_the_chosen_port_and_key(tmp_path, kind):
    workspace = Workspace(tmp_path / AWKWARD)
    workspace.directory.mkdir()
    key = tmp_path / "my 'key'"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "authorized").write_text(Path(f"{key}.pub").read_text())
    sshd = (
        f"/usr/sbin/sshd -f /run/test-hosts/sshd_config -p 2222 -o AuthorizedKeysFile={tmp_path}/authorized"
    )
    script = workspace.script("""
        import json
        variables = [os.environ.get(name) for name in ("NCCL_X", "MINE", "HVDCPP_CONTROL_SECRET")]
        port = os.environ["SSH_CONNECTION"].split()[-1]
        print(json.dumps([os.getcwd(), sys.argv[1:], variables, port, len(sys.stdin.read())]))
    """)
    done = workspace.run(
        *("-H", "host2:2", "-p", "2222", "-i", key, "-x", "MINE", script, AWKWARD, ""),
        prefix=on_hosts(host2=sshd),
        env={**mpi.environment(kind), "NCCL_X": AWKWARD, "MINE": AWKWARD},
        input=b"x" * 10**6,
    )
    common = [str(workspace.directory), [AWKWARD, ""], [AWKWARD, AWKWARD, None], "2222"]
    assert results(done) == [[*common, 10**6], [*common, 0]]


@every_mpi
@pytest.mark.root
def test_a_death_on_another_host_is_named_and_ends_the_job(workspace, kind):
    script = workspace.script("""
        from mpi4py.MPI import COMM_WORLD as world
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        meet()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.barrier()
    """)
    done = workspace.run(
        "-H", "localhost,host2", "--grace-period", "1000", script, prefix=on_hosts(), env=with_library(kind)
    )
    assert done.returncode == 137
    assert last_line(done).startswith("hvdrun: rank 1 on host2 was killed by SIGKILL")


@every_mpi
@pytest.mark.root
def test_nothing_outlives_a_killed_hvdrun_on_any_host(workspace, kind):
    script = workspace.script("detach_grandchild(); meet(); time.sleep(100)")
    outliving = ["sh", "-c", '"$@" & read go; kill -KILL $!; cd /; sleep 100', "sh"]
    prefix = ["env", "-C", "/", *on_hosts(), "env", "-C", workspace.directory, *outliving]
    hosts = workspace.start(
        "-H",
        "host1,host2",
        script,
        prefix=prefix,
        env=mpi.environment(kind),
        stdin=subprocess.PIPE,
        bufsize=0,
    )
    try:
        workspace.await_meeting(2)
        assert len(workspace.processes()) >= 6
        hosts.stdin.write(b"\n")
        wait_until(lambda: not workspace.processes())
        assert hosts.poll() is None
    finally:
        hosts.kill()


@pytest.mark.parametrize("kind", ["openmpi", "openmpi4"])
@pytest.mark.root
def test_mpi_args_hold_for_every_host(workspace, kind):
    arguments = ["-H", "host1,host2", "--mpi-args", "--bind-to none -x A=b", "printenv", "A"]
    done = workspace.run(*arguments, prefix=on_hosts(), env=mpi.environment(kind))
    assert sorted_lines(done) == ["[0] b", "[1] b"]


def hide(directory):
    return f"mount -t tmpfs tmpfs {shlex.quote(str(directory))}"


@pytest.mark.parametrize(
    ("flags", "host2", "fragment"),
    [
        ("-H host1,host9", "true", "host host9 is unreachable (ssh: Could not resolve"),
        ("-H host1,host2 -p 23", "true", "host host2 is unreachable (ssh: connect to host host2 port 23"),
        pytest.param(
            "-H host1,host2",
            "(sleep 0.05; ip link set eth0 down) >/dev/null 2>&1 &",
            "host host2 is unreachable",
            marks=pytest.mark.slow,
        ),
        ("-H host1,host2", hide(PACKAGE), "host host2 does not have hvdcpp"),
        (
            "-H host1,host2",
            f"echo '__version__ = \"0.0.9\"' >$TMPDIR/old; mount --bind $TMPDIR/old {PACKAGE}/__init__.py",
            f"host host2 has hvdcpp 0.0.9, and this host has {hvdcpp.__version__}",
        ),
        ("-H host1,host2", hide(Path(sys.executable).parent), f"host host2 cannot run {sys.executable}"),
        ("-H host1,host2", "mount -t tmpfs tmpfs {mpi}", "host host2 lacks MPI (Open MPI 5"),
        ("-H host2,10.77.0.2", "true", "host2 and 10.77.0.2 are the same host"),
        (
            "-H host1,host2 --network-interface ib0",
            "true",
            "host host1 has no interface ib0; it has lo, eth0",
        ),
        ("-H host1,host2 --backend shm", "true", "cannot span 2 hosts"),
    ],
    ids=["unknown", "refusing", "silent", "package", "version", "python", "mpi", "alias", "interface", "shm"],
)
@pytest.mark.root
def test_a_bad_host_gets_one_line(workspace, flags, host2, fragment):
    prefix = on_hosts(host2=host2.replace("{mpi}", shlex.quote(str(mpi.prefix("openmpi")))))
    done = workspace.run(*flags.split(), "true", prefix=prefix, env=mpi.environment("openmpi"))
    assert fragment in only_line(done)


def test_an_unknown_kind_of_mpirun_is_refused(workspace):
    (workspace.directory / "mpirun").symlink_to("/bin/true")
    done = workspace.run(
        "-np", "2", "--mpi", "/bin/true", env={**os.environ, "PATH": str(workspace.directory)}
    )
    assert "neither Open MPI's launcher nor Hydra" in only_line(done)


def test_mpirun_explains_the_arguments_that_it_refuses(workspace):
    done = workspace.run(
        "-np", "2", "--mpi", "--mpi-args", "--nonsense", "true", env=mpi.environment("mpich")
    )
    assert "unrecognized argument" in done.stderr
    assert "had not started when mpirun exited" in last_line(done)


def test_only_the_jobs_secret_opens_the_control_port():
    listener = Listener("127.0.0.1", size=1)
    listener.start(on_link=lambda *_: None)
    address = ("127.0.0.1", listener.port)
    with socket.create_connection(address) as stranger, pytest.raises(ConnectionError):
        handshake.greet(stranger, "a guess", 0, handshake.CONTROL)
    with socket.create_connection(address) as agent:
        handshake.greet(agent, listener.secret, 0, handshake.CONTROL)
    listener.close()


@pytest.mark.slow
@pytest.mark.root
def test_hosts_limit_and_count_their_traffic():
    script = "bytes-sent host2; ssh host2 head -c 1000000 /dev/zero | wc -c; bytes-sent host2; exit 3"
    started = time.monotonic()
    done = subprocess.run(
        [mpi.WITH_HOSTS, "2", "--rate", "4mbit", "--", "sh", "-c", script],
        capture_output=True,
        timeout=PATIENCE,
    )
    before, received, after = map(int, done.stdout.split())
    assert done.returncode == 3
    assert received <= after - before < 1.3 * received
    assert time.monotonic() - started > 1.4
