"""hvdcpp.ray on a Ray cluster of two test hosts, with two slots each. The bodies run on its driver."""

import contextlib
import functools
import io
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import hvdcpp.numpy as hvd
from clusters import ranks
from clusters.cluster import CALL_SECONDS, START_SECONDS, Cluster, on_driver
from clusters.driver import ADDRESSES, RAY_HEAD, listens
from clusters.waiting import wait_until
from hvdcpp.ray import BaseHorovodWorker, ElasticRayExecutor, RayExecutor, ray_logger
from hvdcpp.ray.elastic_v2 import RayHostDiscovery
from hvdcpp.ray.strategy import create_placement_group
from hvdcpp.runner.elastic.discovery import FixedHosts

pytestmark = [pytest.mark.root, pytest.mark.timeout(START_SECONDS + CALL_SECONDS + 60)]

ONE_EACH = dict.fromkeys(ADDRESSES.values(), 1)


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster("ray")
    yield cluster
    cluster.stop()


def await_free_cpus():
    wait_until(lambda: ray.available_resources().get("CPU", 0) == ray.cluster_resources()["CPU"])


@contextlib.contextmanager
def started(*start_arguments, hosts=None, nics=None, **options):
    """An executor that has started. Afterwards all its resources must come back."""
    settings = RayExecutor.create_settings(timeout_s=180, placement_group_timeout_s=180, nics=nics)
    settings.discovery = hosts
    executor = RayExecutor(settings, override_discovery=hosts is None, **options)
    executor.start(*start_arguments)
    try:
        yield executor
    finally:
        executor.shutdown()
    await_free_cpus()


@on_driver
def test_torch_trains_on_two_hosts():
    with started(num_hosts=2) as executor:
        results = executor.run(ranks.train_with_torch)
    assert sorted(host for host, *_ in results) == ["host1", "host2"]
    for _, with_ddp, with_horovod in results:
        ranks.assert_trained(with_ddp)
        ranks.assert_trained(with_horovod)


@on_driver
def test_the_actors_are_the_ranks_and_keep_their_state():
    class Counter:
        def __init__(self, start, *, step):
            hvd.init()
            self.value, self.step = start, step

        def advance(self):
            self.value += int(hvd.allreduce(np.array(self.step), op=hvd.Sum))
            ray_logger.log(hvd.rank())
            return self.value

    def again():
        hvd.shutdown()
        return ranks.place()

    arguments = Counter, [100], {"step": 2}, {"COLOUR": 7}
    with started(*arguments, num_workers=4, use_gpu=True, nics={"eth0"}) as executor:
        ranks.assert_two_by_two(executor.run(ranks.place))
        logged = []
        assert executor.execute(Counter.advance) == [108] * 4
        assert executor.execute(Counter.advance, callbacks=[logged.append]) == [116] * 4
        assert sorted(logged) == [0, 1, 2, 3]
        assert executor.execute_single(lambda counter: (hvd.rank(), counter.value)) == (0, 116)
        calls = executor.run_remote(lambda base, *, factor: base + factor * hvd.rank(), [1], {"factor": 10})
        assert ray.get(calls) == [1, 11, 21, 31]
        for variables, own in executor.run(lambda: (dict(os.environ), ray.get_gpu_ids())):
            visible = variables["CUDA_VISIBLE_DEVICES"].split(",")
            assert sorted(visible) == ["0", "1"]
            assert [visible[int(variables["LOCAL_RANK"])]] == list(map(str, own))
            assert (variables["COLOUR"], variables["NCCL_SOCKET_IFNAME"]) == ("7", "eth0")
        ranks.assert_two_by_two(executor.run(again))
        with pytest.raises(ZeroDivisionError):
            executor.run(ray_logger.log, [0], callbacks=[lambda value: 1 / value])
        blocked = []
        executor.run(
            ray_logger.log,
            [0],
            callbacks=[lambda _: blocked.append(signal.pthread_sigmask(signal.SIG_BLOCK, []))],
        )
        assert blocked == [signal.pthread_sigmask(signal.SIG_BLOCK, [])] * 4


@on_driver
def test_a_killed_rank_is_named_on_the_driver_and_on_the_other_rank():
    with started(num_hosts=2) as executor:
        hosts = executor.run(socket.gethostname)
        survivor, _ = executor.run_remote(ranks.lose_a_rank, [1, ranks.die])
        with pytest.raises(hvd.HorovodInternalError, match="rank 1 has died"):
            ray.get(survivor)
        with pytest.raises(ray.exceptions.RayActorError, match=f"rank 1 on {hosts[1]} is gone"):
            executor.run(socket.gethostname)


@on_driver
def test_an_exception_comes_back_and_a_later_call_does_not_hang():
    with started(num_workers=2) as executor:
        with pytest.raises(ZeroDivisionError, match="no samples"):
            executor.run(ranks.lose_a_rank, [1, ranks.fail])
        with pytest.raises(RuntimeError, match=r"ranks \[0\] are still in a call that has failed"):
            executor.run(hvd.rank)
        executor.start()
        assert [rank for _, rank, *_ in executor.run(ranks.place)] == [0, 1]
        for fn in (ranks.return_unloadable, ranks.raise_unloadable):
            with pytest.raises(ray.exceptions.RayError, match="Unloadable") as caught:
                executor.execute_single(fn)
            assert not isinstance(caught.value, ray.exceptions.RayActorError)


@on_driver
def test_workers_that_do_not_fit_time_out_and_reserve_nothing():
    settings = RayExecutor.create_settings(placement_group_timeout_s=0.5)
    for size in [{"num_workers": 5}, {"num_hosts": 3}, {"num_hosts": 1, "num_workers_per_host": 3}]:
        with pytest.raises(TimeoutError, match="raise placement_group_timeout_s"):
            RayExecutor(settings, **size).start()
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"})
    with pytest.raises(TimeoutError, match=r"5 slots, of which 4 are there.* elastic_timeout"):
        RayExecutor(settings, min_workers=5, elastic_timeout=0.5).start()


@on_driver
def test_an_enclosing_placement_group_is_used_and_kept():
    group, _ = create_placement_group({"CPU": 2}, 2, 180, "SPREAD")

    def train():
        executor = RayExecutor(RayExecutor.create_settings(180, placement_group_timeout_s=180), num_workers=2)
        executor.start()
        groups = executor.run(lambda: ray.util.get_current_placement_group().id)
        executor.shutdown()
        return groups

    inside = ray.remote(train).options(
        num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group)
    )
    assert ray.get(inside.remote()) == [group.id] * 2
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)
    await_free_cpus()


@on_driver
def test_the_worker_class_and_discovery_work_alone():
    actor = ray.remote(BaseHorovodWorker).remote(world_rank=3, world_size=5)
    actor.update_env_vars.remote({"COLOUR": 7})
    variables = ray.get(actor.env_vars.remote())
    assert [variables[name] for name in ("HOROVOD_RANK", "HOROVOD_SIZE", "COLOUR")] == ["3", "5", "7"]
    ray.kill(actor)
    assert RayHostDiscovery(use_gpu=True, gpus_per_worker=2).find_available_hosts_and_slots() == ONE_EACH
    assert RayHostDiscovery(cpus_per_slot=3).find_available_hosts_and_slots() == {}


@on_driver
def test_an_elastic_job_survives_the_death_of_rank_zero():
    messages = io.StringIO()
    with started(min_workers=2, cpus_per_worker=2) as executor, contextlib.redirect_stderr(messages):
        ranks.assert_resumed(executor.run(ranks.train_elastic, [0]), 2, 2)
    assert "hvdcpp.ray: rank 0 on host" in messages.getvalue()


@on_driver
def test_the_older_executor_leaves_out_a_host_that_has_failed():
    settings = ElasticRayExecutor.create_settings(min_num_proc=1, timeout_s=180)
    executor = ElasticRayExecutor(settings, cpus_per_slot=2, env_vars={"VICTIM": "host2"})
    executor.start()

    def train():
        ray_logger.log(socket.gethostname())
        return ranks.train_elastic(os.environ["VICTIM"], ranks.fail)

    logged = []
    ranks.assert_resumed(executor.run(train, callbacks=[logged.append]), 2, 1)
    assert sorted(logged) == ["host1", "host1", "host2"]
    await_free_cpus()


@on_driver
def test_an_elastic_job_takes_a_new_host_without_losing_a_step():
    on_step = functools.partial(ranks.grow_at_third_commit, lambda: ray_logger.log(ONE_EACH))
    hosts = FixedHosts({ADDRESSES["host2"]: 1})
    with started(min_workers=1, hosts=hosts) as executor:
        results = executor.run(ranks.train_elastic, kwargs={"on_step": on_step}, callbacks=[hosts.set])
    ranks.assert_resumed(results, 1, 2)


@on_driver
def test_an_elastic_job_makes_do_with_the_room_that_other_work_leaves():
    other_work, _ = create_placement_group({"CPU": 2, f"node:{ADDRESSES['host2']}": 0.1}, 1, 180, "PACK")
    executor = RayExecutor(RayExecutor.create_settings(timeout_s=3), min_workers=1, cpus_per_worker=2)
    executor.start()
    assert executor.run(socket.gethostname) == ["host1"]
    ray.util.remove_placement_group(other_work)
    await_free_cpus()


@on_driver
def test_an_elastic_job_gives_up_at_its_reset_limit():
    expected = r"given up: rank 0 on host\d raised ZeroDivisionError: no samples(?s:.*)in fail"
    with started(min_workers=1, max_workers=1, reset_limit=1) as executor:
        with pytest.raises(RuntimeError, match=expected):
            executor.run(ranks.fail)
        with pytest.raises(NotImplementedError, match="Use run or execute"):
            executor.run_remote(ranks.fail)


@on_driver
def test_a_script_for_horovod_runs_through_the_client_under_hvdrun():
    script = """if True:
        import ray
        from horovod.ray import RayExecutor

        def total():
            import horovod.numpy as hvd
            import numpy as np
            hvd.init()
            return int(hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum))

        ray.init("ray://127.0.0.1:10000")
        for size in [dict(num_hosts=2), dict(min_workers=2, cpus_per_worker=2)]:
            executor = RayExecutor(RayExecutor.create_settings(timeout_s=180), **size)
            executor.start()
            print(f"totals {executor.run(total, callbacks=[print])}")
            executor.shutdown()
    """
    hvdrun = [sys.executable, "-m", "hvdcpp._launcher", "--as-horovod", "-np", "1"]
    # The head's own server forks another for each client, which now and then fails on a busy machine.
    server = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy", f"--address={RAY_HEAD}"]
    with subprocess.Popen([*server, "--host=127.0.0.1", "--port=10000"]) as serving:
        try:
            wait_until(lambda: listens("127.0.0.1", 10000))
            output = subprocess.check_output([*hvdrun, sys.executable, "-c", script], text=True)
            await_free_cpus()
        finally:
            serving.kill()
    assert output.count("totals [3, 3]") == 2, output


@on_driver
def test_an_elastic_job_goes_on_when_rank_zeros_host_is_powered_off():
    with started(min_workers=1, hosts=FixedHosts(dict(reversed(ONE_EACH.items())))) as executor:
        ranks.assert_resumed(executor.run(ranks.train_elastic, ["host2", ranks.power_off]), 2, 1)
