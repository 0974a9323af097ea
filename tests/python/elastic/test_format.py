"""The samples in format-*/ and release-0.1.0/ must open in every release. Add new ones, but rewrite none."""

import io
import json
import pickle
import pickletools
import random
import re
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from launcher.harness import sorted_lines

HERE = Path(__file__).parent
SAMPLE = HERE / "format-1" / "commit-000000000001.hvd"
RELEASE = HERE / "release-0.1.0"


def items_of(sequence):
    """Written from docs/elastic.md, with no help from the package."""
    (count,) = struct.unpack_from("<Q", sequence)
    end, items = 8 * (count + 1), []
    for length in struct.unpack_from(f"<{count}Q", sequence, 8):
        start = end + -end % 64
        end = start + length
        items.append(sequence[start:end])
    return items


def parts_of(path, version):
    content = path.read_bytes()
    body = content[24:]
    assert struct.unpack_from("<8sIIQ", content) == (b"HVDCOMIT", version, zlib.crc32(body), len(body))
    index, *parts = items_of(body)
    return {name: part for (_, name), part in zip(json.loads(index), parts)}


def check_against_the_manual(path, version):
    parts = parts_of(path, version)
    assert set(parts) == {"values", "object/model", "object/optimizer", "object/sampler", "ranks"}
    ranks = items_of(parts.pop("ranks"))
    assert len(ranks) == 2
    for packed in [*parts.values(), *ranks]:
        assert not any(
            "hvdcpp" in str(argument) for _, argument, _ in pickletools.genops(items_of(packed)[0])
        )

    items = items_of(parts["object/model"])
    unpickler = type("Reader", (pickle.Unpickler,), {"persistent_load": lambda _, pid: pid})(
        io.BytesIO(items[0])
    )
    kind, item, *description = unpickler.load()["0.weight"]
    assert (kind, description) == ("tensor", ["float32", (2, 2), (2, 1), "cpu", False])
    assert struct.unpack("<4f", items[item]) == (0.5, 1.5, 2.5, 3.5)


def test_the_sample_is_as_the_manual_says():
    check_against_the_manual(SAMPLE, version=1)


def test_a_job_resumes_from_the_sample_and_writes_its_like(workspace):
    state = shutil.copytree(SAMPLE.parent, workspace.directory / "state")
    done = workspace.run("-np", "2", "--state-dir", "state", HERE / "sample_job.py")
    assert [json.loads(line.partition(" ")[2]) for line in sorted_lines(done)] == [
        {
            "weight": [[0.5, 1.5], [2.5, 3.5]],
            "momentum": [[1, 1], [1, 1]],
            "mean": [10 + rank] * 2,
            "samples": [[0, 1], [3, 5]][rank],
            "note": ["naïve", "torch.bfloat16", 0.5],
            "random": random.Random(rank).random(),
        }
        for rank in range(2)
    ]
    check_against_the_manual(state / "commit-000000000002.hvd", version=2)


def train_changing_loops(workspace, ranks, *arguments):
    process = workspace.start("-np", str(ranks), "--state-dir", "state", HERE / "changing_job.py", *arguments)
    output, errors = process.communicate(timeout=150)
    assert process.returncode == 0, errors.decode()
    return [int(line.split()[-1]) for line in output.splitlines()]


@pytest.mark.slow
def test_optimizers_that_format_1_stored_as_copies_in_a_list_come_back_in_place(workspace):
    shutil.copytree(HERE / "format-1-containers", workspace.directory / "state")
    assert train_changing_loops(workspace, 1, "5", "in_a_list") == [3]


@pytest.mark.slow
def test_loops_that_change_their_state_resume_from_format_2_and_from_their_own_commits(workspace):
    state = shutil.copytree(HERE / "format-2", workspace.directory / "state")
    assert train_changing_loops(workspace, 2, "5") == [3] * 7
    assert train_changing_loops(workspace, 1, "7") == [5] * 7
    assert not re.findall(rb"hvdcpp[\w.]*\._\w+", max(state.glob("*.hvd")).read_bytes())


@pytest.mark.slow
def test_loops_resume_with_what_lies_outside_their_state_dicts(workspace):
    loops = ["with_data_outside_a_state_dict", "with_another_formula"]
    assert train_changing_loops(workspace, 2, "2", *loops) == [0, 0]
    assert train_changing_loops(workspace, 2, "4", *loops) == [2, 2]


def test_what_the_release_stored_opens_and_is_committed_again_under_public_names(workspace):
    state = shutil.copytree(RELEASE / "state", workspace.directory / "state")
    process = workspace.start("-np", "2", "--state-dir", "state", HERE / "read_release.py", RELEASE)
    output, errors = process.communicate(timeout=150)
    assert sorted(output.decode().splitlines()) == ["[0] all is there", "[1] all is there"], errors.decode()

    written = max(state.glob("*.hvd")).read_bytes()
    assert b"hvdcpp.torch:allreduce" in written
    assert re.findall(rb"hvdcpp[\w.]*\._\w+", written) == []


def test_a_pickled_process_set_opens_without_a_framework():
    program = """if True:
        import pickle, sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        pair, everyone, rank = pickle.load(sys.stdin.buffer)
        from hvdcpp.common.process_sets import ProcessSet, global_process_set
        print(type(pair) is ProcessSet, pair.ranks, everyone is global_process_set, rank.__name__)
    """
    stored = (RELEASE / "process_sets.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", program], input=stored) == b"True [1] True rank\n"
