"""The driver of a Ray or Spark cluster on two test hosts. It starts the cluster, and then runs tests' bodies.

Ray probes addresses outside its cluster, so neither it nor Spark ever runs outside the test hosts. Their
processes end with those hosts, and their files lie in each host's own $TMPDIR.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import os
import pickle
import shlex
import shutil
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path

from clusters.waiting import wait_until

ADDRESSES = {"host1": "10.77.0.1", "host2": "10.77.0.2"}
SLOTS = 2  # On each host.
RAY_HEAD = f"{ADDRESSES['host1']}:6379"

_SSH = shutil.which("ssh")
_FORWARDED = ("HOME", "PATH", "PYTHON", "HVDCPP_", "RAY_", "SPARK_", "PYSPARK_", "JAVA_")


def start_on(host, *command):
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_FORWARDED)]
    words = ["env", "--chdir", os.environ["TMPDIR"], *variables, *map(str, command)]
    return subprocess.Popen([_SSH, host, shlex.join(words)], stdin=subprocess.DEVNULL)


def forbid_launchers(folder):
    """From now on ssh and mpirun fail, here and in the cluster."""
    folder.mkdir()
    for name in ("ssh", "mpirun", "mpiexec"):
        (folder / name).symlink_to(shutil.which("false"))
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def start_ray():
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.urandom(16).hex(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_raylet_start_wait_time_s="180",
        RAY_agent_register_timeout_ms="180000",
        RAY_worker_register_timeout_seconds="180",
        RAY_CLIENT_INITIAL_CONNECTION_TIMEOUT_S="30",
        RAY_memory_monitor_refresh_ms="0",
    )
    import ray

    # The GPUs are only numbers that Ray hands out.
    start = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        f"--num-cpus={SLOTS}",
        f"--num-gpus={SLOTS}",
    ]
    start += [f"--object-store-memory={80 << 20}"]
    as_head = ["--head", "--include-dashboard=false"]
    for host, role in [("host1", as_head), ("host2", [f"--address={RAY_HEAD}"])]:
        assert start_on(host, *start, *role, f"--node-ip-address={ADDRESSES[host]}").wait() == 0
    ray.init(RAY_HEAD)
    wait_until(lambda: ray.cluster_resources()["CPU"] == 2 * SLOTS)


def start_spark():
    home = Path(importlib.util.find_spec("pyspark").origin).parent
    os.environ.update(
        SPARK_HOME=str(home),
        SPARK_LOCAL_DIRS=os.environ["TMPDIR"],
        PYSPARK_PYTHON=sys.executable,
        # Six JVMs start on a small machine, and none of them has much to do.
        JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
        f"-Djava.io.tmpdir={os.environ['TMPDIR']}",
    )
    import pyspark

    def start_daemon(host, name, *arguments):
        program = [home / "bin" / "spark-class", f"org.apache.spark.deploy.{name}"]
        start_on(host, *program, "--host", ADDRESSES[host], *arguments)

    master = f"spark://{ADDRESSES['host1']}:7077"
    start_daemon("host1", "master.Master")
    wait_until(lambda: listens(ADDRESSES["host1"], 7077))
    for host in ADDRESSES:
        start_daemon(host, "worker.Worker", "--cores", SLOTS, "--work-dir", "work", master)
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.executor.memory": "512m",
        "spark.cores.max": str(2 * SLOTS),
        # No task starts before both hosts have their executors.
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "240s",
    }
    pyspark.SparkContext(master, "hvdcpp", conf=pyspark.SparkConf().setAll(settings.items()))


def main(kind, address):
    os.chdir(os.environ["TMPDIR"])
    os.environ["HOME"] = os.environ["TMPDIR"]
    forbid_launchers(Path(address).with_name("bin"))
    with Client(address, family="AF_UNIX") as pytest:
        {"ray": start_ray, "spark": start_spark}[kind]()
        pytest.send(None)
        while True:
            try:
                call, time_limit = pytest.recv()
            except EOFError:
                os._exit(0)  # The test hosts end with this process.
            faulthandler.dump_traceback_later(time_limit, exit=True)
            try:
                pickle.loads(call)()
                pytest.send(None)
            except BaseException:  # pytest's own failures are not an Exception.
                pytest.send(traceback.format_exc())
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
