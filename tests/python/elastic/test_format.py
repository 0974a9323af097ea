"""The sample in format-1/ must open in every release. Never write it anew: add one for each new version."""

import io
import json
import pickle
import pickletools
import random
import shutil
import struct
import zlib
from pathlib import Path

from launcher.harness import sorted_lines

HERE = Path(__file__).parent
SAMPLE = HERE / "format-1" / "commit-000000000001.hvd"


def items_of(sequence):
    """Written from docs/elastic.md, with no help from the package."""
    (count,) = struct.unpack_from("<Q", sequence)
    end, items = 8 * (count + 1), []
    for length in struct.unpack_from(f"<{count}Q", sequence, 8):
        start = end + -end % 64
        end = start + length
        items.append(sequence[start:end])
    return items


def parts_of(path):
    content = path.read_bytes()
    body = content[24:]
    assert struct.unpack_from("<8sIIQ", content) == (b"HVDCOMIT", 1, zlib.crc32(body), len(body))
    index, *parts = items_of(body)
    return {name: part for (_, name), part in zip(json.loads(index), parts)}


def check_against_the_manual(path):
    parts = parts_of(path)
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
    check_against_the_manual(SAMPLE)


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
    check_against_the_manual(state / "commit-000000000002.hvd")
