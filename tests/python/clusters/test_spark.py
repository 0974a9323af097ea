"""hvdcpp.spark on a standalone Spark cluster of two test hosts, with two slots each.

The bodies run on its driver.
"""

import contextlib
import functools
import io
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import py4j.protocol
import pyspark
import pytest

import hvdcpp
from clusters import ranks
from clusters.cluster import CALL_SECONDS, START_SECONDS, Cluster, on_driver
from clusters.waiting import wait_until
from hvdcpp.spark import run, run_elastic

pytestmark = [pytest.mark.root, pytest.mark.timeout(START_SECONDS + CALL_SECONDS + 60)]


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster("spark")
    yield cluster
    cluster.stop()


def context():
    return pyspark.SparkContext.getOrCreate()


def running_tasks():
    executors = context()._jsc.sc().statusTracker().getExecutorInfos()
    return sum(executor.numRunningTasks() for executor in executors)


class OnOutput(io.StringIO):
    """A stream that calls `action` when a rank writes to it."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def write(self, text):
        if text:
            self._action()


def kill_task():
    """A rank's parent is its agent, whose parent is the task's Python."""
    task = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
    os.kill(int(task), 9)
    time.sleep(600)


# It comes first, because Spark is sure to spread two tasks over the hosts only in an idle cluster.
@on_driver
def test_torch_trains_on_two_hosts():
    results = run(ranks.train_with_torch, num_proc=2)
    assert sorted(host for host, *_ in results) == ["host1", "host2"]
    for _, with_ddp, with_horovod in results:
        ranks.assert_trained(with_ddp)
        ranks.assert_trained(with_horovod)


@on_driver
def test_every_slot_gets_a_rank_and_the_ranks_of_a_host_are_consecutive():
    stderr = io.StringIO()
    ranks.assert_two_by_two(run(ranks.place, nics={"eth0"}, env={"HVDCPP_REPORT": "1"}, stderr=stderr))
    assert "hvdrun: report" in stderr.getvalue()


@on_driver
def test_a_rank_gets_its_arguments_variables_and_files_and_its_output_comes_back():
    def describe(first, *, second):
        import shipped

        print("to stdout")
        print("to stderr", file=sys.stderr)
        return first, second, shipped.VALUE, os.environ.get("GIVEN"), os.environ.get("ON_THE_DRIVER")

    Path("shipped.py").write_text("VALUE = 3")
    context().addPyFile("shipped.py")
    os.environ["ON_THE_DRIVER"] = "yes"
    stdout, stderr = io.StringIO(), io.StringIO()
    with mock.patch("json.dump", wraps=json.dump) as to_hvdrun:
        results = run(describe, (1,), {"second": 2}, 2, env={"GIVEN": "a b;$c"}, stdout=stdout, stderr=stderr)
    # What hvdrun never gets, it cannot send to the tasks unencrypted.
    assert not re.search("GIVEN|HVDCPP_CALLER", str(to_hvdrun.call_args.args[0]))
    assert results == [(1, 2, 3, "a b;$c", None)] * 2
    assert sorted(stdout.getvalue().splitlines()) == ["[0]<stdout>:to stdout", "[1]<stdout>:to stdout"]
    # On a busy machine hvdrun also says that it waits for the tasks.
    lines = [line for line in stderr.getvalue().splitlines() if not line.startswith("hvdrun: waiting")]
    assert sorted(lines) == ["[0]<stderr>:to stderr", "[1]<stderr>:to stderr"]
    run(print, ["late"], num_proc=1, stdout=stdout, prefix_output_with_timestamp=True)
    assert re.search(r"\d\d:\d\d:\d\d \[0\]<stdout>:late\n$", stdout.getvalue())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (ranks.die, r": rank 1 on host\d (was killed by SIGKILL|left the job)"),
        (ranks.fail, r": rank 1 on host\d (?s:.*)ZeroDivisionError: no samples"),
        (kill_task, r"rank 1 on host\d is gone: its task was killed"),
    ],
    ids=["killed", "raises", "task-killed"],
)
@on_driver
def test_a_rank_that_fails_is_named_and_the_tasks_end(fault, message):
    with pytest.raises(RuntimeError, match=message):
        run(ranks.lose_a_rank, (1, fault), num_proc=2)
    wait_until(lambda: not running_tasks())


@on_driver
def test_a_job_that_cannot_start_says_why():
    with pytest.raises(RuntimeError, match=r"waiting for 5 slots, of which \d are there.* start_timeout"):
        run(ranks.place, num_proc=5, start_timeout=1)
    with pytest.raises(RuntimeError, match=r"nics: host host\d has no interface ib7; it has lo, eth0"):
        run(ranks.place, num_proc=1, nics=["ib7"])
    with pytest.raises(RuntimeError, match=r"rank 0 on host\d could not start: /no/python"):
        run(ranks.place, num_proc=1, executable="/no/python")
    with pytest.raises(ValueError, match="env: cannot set 'A=B'"):
        run(ranks.place, env={"A=B": "C"})
    with pytest.raises(ValueError, match="num_proc is 0"):
        run(ranks.place, num_proc=0)
    with pytest.raises(ValueError, match="are 3, 2 and 3"):
        run_elastic(ranks.place, num_proc=2, min_num_proc=3)


@on_driver
def test_cancelling_the_spark_job_ends_the_ranks():
    def wait():
        print("running")
        time.sleep(600)

    with pytest.raises(RuntimeError, match=r"cancelled|its task was killed"):
        run(wait, num_proc=2, stdout=OnOutput(context().cancelAllJobs))


@pytest.mark.parametrize(("victim", "fault"), [(0, ranks.die), (1, kill_task)], ids=["killed", "task-killed"])
@on_driver
def test_an_elastic_job_goes_on_from_its_last_commit(victim, fault):
    stderr = io.StringIO()
    ranks.assert_resumed(run_elastic(ranks.train_elastic, (victim, fault), num_proc=2, stderr=stderr), 2, 2)
    assert f"hvdrun: rank {victim} on host" in stderr.getvalue()


@on_driver
def test_an_elastic_job_takes_a_slot_that_comes_free():
    def other_work():
        context().setJobGroup("other work", "holds three of the four slots")
        with contextlib.suppress(py4j.protocol.Py4JJavaError):
            context().parallelize(range(3), 3).foreach(lambda _: time.sleep(600))

    # Spark offers each free slot to the oldest job first, so this one has all its slots before ours has any.
    pyspark.InheritableThread(other_work, daemon=True).start()
    wait_until(lambda: context().statusTracker().getJobIdsForGroup("other work"))
    on_step = functools.partial(ranks.grow_at_third_commit, lambda: print("more, please"))
    stdout = OnOutput(lambda: context().cancelJobGroup("other work"))
    results = run_elastic(ranks.train_elastic, (), {"on_step": on_step}, 1, max_num_proc=2, stdout=stdout)
    ranks.assert_resumed(results, 1, 2)


@on_driver
def test_an_elastic_job_gives_up_at_its_reset_limit():
    stderr = io.StringIO()
    with pytest.raises(RuntimeError, match="ZeroDivisionError: no samples"):
        run_elastic(ranks.fail, num_proc=1, reset_limit=1, stderr=stderr)
    assert "would exceed its reset limit (reset_limit 1)" in stderr.getvalue()


@on_driver
def test_the_stand_in_for_horovod_reaches_the_executors():
    def version():
        import horovod

        return horovod.__version__

    with pytest.raises(RuntimeError, match="No module named 'horovod'"):
        run(version, num_proc=1)
    hvdcpp.as_horovod()
    assert run(version, num_proc=1) == ["0.28.1"]


@on_driver
def test_a_script_for_horovod_runs_on_local_spark_under_hvdrun():
    script = """if True:
        import horovod.spark
        import pyspark

        def total():
            import horovod.numpy as hvd
            import numpy as np
            from horovod.spark.task import get_available_devices
            hvd.init()
            return int(hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum)), get_available_devices()

        with pyspark.SparkContext("local[2]", conf=pyspark.SparkConf().set("spark.ui.enabled", "false")):
            print("totals", horovod.spark.run(total))
    """
    hvdrun = [sys.executable, "-m", "hvdcpp._launcher", "--as-horovod", "-np", "1"]
    output = subprocess.check_output([*hvdrun, sys.executable, "-c", script], text=True)
    assert "totals [(3, []), (3, [])]" in output


@on_driver
def test_an_elastic_job_goes_on_when_a_host_is_powered_off():
    results = run_elastic(ranks.train_elastic, ("host2", ranks.power_off), num_proc=4, min_num_proc=2)
    ranks.assert_resumed(results, 4, 2)
