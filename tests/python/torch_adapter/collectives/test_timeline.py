"""The trace that rank 0 writes for all ranks."""

import json
import time
from collections import defaultdict

import pytest
import torch

import hvdcpp.torch as hvd
from support.job import on_ranks
from support.training import network

pytestmark = pytest.mark.every_backend


def read_rows(path):
    """The slices of each (rank, row name), by their names."""
    events = json.loads(path.read_text())
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    rows = defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            rows[event["pid"], names[event["pid"], event["tid"]]][event["name"]] = event
    return dict(rows)


def trace(path, work, **options):
    hvd.start_timeline(path, **options)
    work()
    hvd.barrier()
    hvd.stop_timeline()
    hvd.barrier()
    return read_rows(path)


@on_ranks
def test_all_ranks_are_on_one_clock_and_the_late_one_is_named(tmp_path):
    late = hvd.size() - 1

    def work():
        if hvd.rank() == late:
            hvd.barrier()  # The others reach theirs only after they have submitted.
            time.sleep(0.2)
        handle = hvd.allreduce_async(torch.ones(100), name="loss")
        if hvd.rank() != late:
            hvd.barrier()
        hvd.synchronize(handle)

    rows = trace(tmp_path / "trace.json", work)
    slices = [rows[rank, "allreduce.loss"] for rank in range(hvd.size())]
    last_submitted = max(row["NEGOTIATE_ALLREDUCE"]["ts"] for row in slices)
    assert last_submitted == slices[late]["NEGOTIATE_ALLREDUCE"]["ts"]
    for row in slices:
        wait, transfer = row["NEGOTIATE_ALLREDUCE"], row["ALLREDUCE"]
        assert wait["args"]["last_rank"] == late
        assert wait["ts"] + wait["dur"] == pytest.approx(transfer["ts"], abs=0.01)
        assert transfer["ts"] >= last_submitted - 10
        assert transfer["args"]["bytes"] == 400


@on_ranks
def test_any_name_stays_text(tmp_path):
    names = ['"}],', "back\\slash", "line\nbreak\0", "größe 😀", "%s{}"]
    rows = trace(
        tmp_path / "a 'trace'.json", lambda: [hvd.broadcast(torch.ones(1), 0, name) for name in names]
    )
    assert all("BROADCAST" in rows[hvd.rank(), f"broadcast.{name}"] for name in names)


@on_ranks
def test_each_gradient_has_a_row_that_shows_its_fusion_group(tmp_path):
    model = network()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())

    def work():
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()

    rows = trace(tmp_path / "trace.json", work)
    transfers = [
        rows[hvd.rank(), f"allreduce.{name}"]["ALLREDUCE"]["args"] for name, _ in model.named_parameters()
    ]
    assert [args["bytes"] for args in transfers] == [parameter.nbytes for parameter in model.parameters()]
    assert {(args["fusion_group"], args["tensors_in_group"]) for args in transfers} == {
        (transfers[0]["fusion_group"], len(transfers))
    }


@on_ranks
def test_the_file_fills_while_the_job_is_idle_and_rank_zero_alone_can_start_it(tmp_path):
    path = tmp_path / "trace.json"
    if hvd.rank() == 0:
        hvd.start_timeline(path, mark_cycles=True)
    hvd.allgather(torch.ones(1))
    wanted = {(rank, "allgather.noname.0") for rank in range(hvd.size())}
    while hvd.rank() == 0 and not wanted <= read_rows(path).keys():
        time.sleep(0.02)
    hvd.barrier()
    assert "ALLGATHER" in read_rows(path)[hvd.rank(), "allgather.noname.0"]
    assert "CYCLE_START" in path.read_text()
    assert "start_time_since_epoch_in_micros" in path.read_text()


@on_ranks
def test_a_second_start_switches_files_and_a_stop_ends_the_trace(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    hvd.start_timeline(first)
    hvd.allreduce(torch.ones(1), name="one")
    hvd.barrier()
    trace(second, lambda: hvd.allreduce(torch.ones(1), name="two"))
    hvd.allreduce(torch.ones(1), name="three")
    hvd.stop_timeline()
    for path, name in ((first, "one"), (second, "two")):
        found = {row for row in read_rows(path) if row[1].startswith("allreduce")}
        assert found == {(rank, f"allreduce.{name}") for rank in range(hvd.size())}
    assert "CYCLE_START" not in second.read_text()


@on_ranks
def test_a_file_that_cannot_be_written_is_refused_by_name(tmp_path):
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match=r"nowhere/trace\.json.*No such file"):
            hvd.start_timeline(tmp_path / "nowhere" / "trace.json")
    assert hvd.allreduce(torch.ones(1)) == 1
