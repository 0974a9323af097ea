"""`hvdcpp.run`. The functions are local ones, which travel by value as a notebook's do."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hvdcpp
from hvdcpp import _core
from hvdcpp._launcher.base import handshake
from hvdcpp._launcher.call.exchange import Exchange
from launcher.harness import PATIENCE, sorted_lines, wait_until
from support import mpi


@pytest.mark.parametrize("use_mpi", [False, True])
def test_results_come_in_rank_order(use_mpi, monkeypatch):
    monkeypatch.setenv("PATH", mpi.environment("mpich")["PATH"])

    class Result:
        def __init__(self, *values):
            self.values = values

    def work(payload, *, factor):
        _core.init()
        _core.barrier()
        return Result(_core.rank() * factor, payload, os.environ.get("HVDCPP_BACKEND"))

    payload = os.urandom(3 << 20)
    results = hvdcpp.run(work, (payload,), {"factor": 10}, np=3, use_mpi=use_mpi)
    assert all(isinstance(result, Result) for result in results)
    assert [result.values for result in results] == [
        (n, payload, "mpi" if use_mpi else None) for n in (0, 10, 20)
    ]


def test_threads_run_jobs_at_once_and_output_goes_to_streams_that_are_no_files():
    def work(word):
        _core.init()
        print(word)
        return _core.size()

    with contextlib.redirect_stdout(io.StringIO()) as output, ThreadPoolExecutor() as threads:
        jobs = [threads.submit(hvdcpp.run, work, [word], num_proc=n) for word, n in (("één", 1), ("two", 2))]
        assert [job.result(PATIENCE) for job in jobs] == [[1], [2, 2]]
    assert sorted(output.getvalue().splitlines()) == ["[0] two", "[0] één", "[1] two"]


def test_a_failed_rank_is_an_error_with_its_traceback_and_spares_the_callers_children():
    def work():
        _core.init()
        if _core.rank() == 1:
            raise KeyError("shard 7")
        _core.barrier()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        with pytest.raises(RuntimeError, match=r"(?s)rank 1 on \S+ exited with code 1.*KeyError: 'shard 7'"):
            hvdcpp.run(work, np=2)
        assert child.poll() is None


def test_an_elastic_job_gives_the_results_of_its_last_ranks():
    def work():
        _core.init()
        restarts = int(os.environ["HVDCPP_RESTARTS"])
        if (restarts, _core.rank()) == (0, 1):
            sys.exit(3)
        return restarts

    assert hvdcpp.run(work, np=2, min_np=2, reset_limit=1, cooldown_range=(1, 2)) == [1, 1]


@pytest.mark.parametrize(
    ("work", "fragment"),
    [
        (sys.exit, "rank 0 exited before the function had returned"),
        (socket.socket, "cannot pickle"),
    ],
)
def test_no_result_is_an_error(work, fragment):
    with pytest.raises(RuntimeError, match=fragment):
        hvdcpp.run(work)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ({"hosts": "a:1", "hostfile": "hosts"}, "either hosts or hostfile"),
        ({"use_gloo": True, "use_mpi": True}, "either use_gloo or use_mpi"),
        ({"np": 0}, "expected a whole number"),
        ({"np": 3, "hosts": "localhost:2"}, "too few slots"),
        ({"cooldown_range": [1]}, "cooldown_range"),
        ({"func": "train"}, "Pass the function itself"),
    ],
)
def test_bad_arguments(arguments, fragment):
    with pytest.raises(ValueError, match=fragment):
        hvdcpp.run(**{"func": print, **arguments})


@pytest.mark.root
def test_other_hosts_get_the_function_and_the_callers_modules(workspace):
    (workspace.directory / "code").mkdir()
    (workspace.directory / "code" / "place.py").write_text(
        "import socket\ndef host(): return socket.gethostname()"
    )
    main = "import hvdcpp, place; print(hvdcpp.run(place.host, np=2, hosts='host2,host1'))"
    (workspace.directory / "code" / "main.py").write_text(main)
    done = workspace.python(
        "code/main.py", prefix=[mpi.WITH_HOSTS, "2", "--"], env=mpi.environment("openmpi")
    )
    assert sorted_lines(done) == ["['host2', 'host1']"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_job_ends_with_its_caller(workspace, ending):
    main = """if True:
        import hvdcpp, os, pathlib, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvdcpp.run(lambda: (pathlib.Path(f"ready.{os.getpid()}").touch(), time.sleep(100)), np=2)
    """
    with subprocess.Popen([sys.executable, "-c", main], cwd=workspace.directory) as caller:
        workspace.await_meeting(2)
        caller.send_signal(ending)
        assert caller.wait(PATIENCE) == -ending
    wait_until(lambda: not workspace.processes())


def test_the_call_is_only_for_who_knows_the_secret():
    with contextlib.closing(Exchange([b"call"], spans_hosts=False)) as exchange:
        (invitation,) = exchange.variables().values()
        _, port, (address,) = json.loads(invitation)
        with socket.create_connection((address, port)) as stranger, pytest.raises(ConnectionError):
            handshake.greet(stranger, "a guess", 0, handshake.CONTROL)
        assert exchange.results == []
