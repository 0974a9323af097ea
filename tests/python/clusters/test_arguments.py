"""What hvdcpp.ray and hvdcpp.spark do before they need a cluster. Nothing here may start one."""

import importlib
import subprocess
import sys

import pytest

import hvdcpp.spark
from hvdcpp.ray import ElasticRayExecutor, RayExecutor
from hvdcpp.ray.runner import Coordinator, MiniSettings


@pytest.mark.parametrize(("module", "package"), [("ray", "ray"), ("spark", "pyspark")])
def test_a_missing_package_gets_one_line_with_the_way_to_get_it(module, package):
    script = f"import sys; sys.modules[{package!r}] = None; import hvdcpp.{module}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stderr.splitlines()[-1].endswith(f"Install it with: pip install {package}")
    assert done.stderr.count("Traceback") == 1


@pytest.mark.parametrize("name", ["keras", "torch", "lightning", "common.store"])
def test_importing_an_estimator_says_that_it_is_left_out(name):
    with pytest.raises(ImportError, match="leaves out Horovod's Spark estimators"):
        importlib.import_module(f"hvdcpp.spark.{name}")


@pytest.mark.parametrize("run", [hvdcpp.spark.run, hvdcpp.spark.run_elastic])
def test_spark_needs_a_function_and_a_context(run):
    with pytest.raises(ValueError, match="Pass the function itself"):
        run(3)
    with pytest.raises(RuntimeError, match="could not find an active SparkContext"):
        run(print)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"num_workers": 2, "num_hosts": 1}, "exactly one of"),
        ({"num_workers": 2, "min_workers": 1}, "exactly one of"),
        ({"max_workers": 2}, "Pass min_workers too"),
        ({"num_workers": 0}, "num_workers is 0"),
        ({"num_hosts": 1, "num_workers_per_host": "2"}, "num_workers_per_host is '2'"),
        ({"min_workers": 3, "max_workers": 2}, "max_workers is 2. Pass an integer of at least 3"),
        ({"min_workers": 1, "cooldown_range": [5, 2]}, "cooldown_range: expected seconds"),
        ({"min_workers": 1, "elastic_timeout": 0}, "elastic_timeout is 0"),
        ({"min_workers": 1, "override_discovery": False}, "set settings.discovery"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "Pass use_gpu=True"),
        ({"num_workers": 1, "cpus_per_worker": 0}, "0 CPUs for each worker"),
    ],
)
def test_an_executor_refuses_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        RayExecutor(RayExecutor.create_settings(), **options)


def test_an_executor_needs_a_start():
    executor = RayExecutor(RayExecutor.create_settings(), num_workers=1)
    with pytest.raises(RuntimeError, match=r"Call start\(\) first"):
        executor.run(print)
    executor.shutdown()


def test_the_older_settings_take_the_older_names():
    with pytest.warns(DeprecationWarning, match="Pass min_num_proc"):
        settings = ElasticRayExecutor.create_settings(min_np=2, max_np=3)
    assert (settings.min_num_proc, settings.max_num_proc) == (2, 3)


def test_the_coordinator_goes_by_nodes_and_not_by_host_names():
    coordinator = Coordinator(MiniSettings())
    for rank, node in enumerate("ababa"):
        coordinator.register("same", node, rank)
    assert (coordinator.world_size, coordinator.node_id_string) == (5, "a:3,b:2")
    places = coordinator.finalize_registration()
    names = ("LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    assert [[places[rank][f"HOROVOD_{name}"] for name in names] for rank in range(5)] == [
        [0, 3, 0, 2],
        [0, 2, 1, 2],
        [1, 3, 0, 2],
        [1, 2, 1, 2],
        [2, 3, 0, 1],
    ]
