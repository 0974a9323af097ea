"""Elastic state on several ranks, in scripts that cannot import torch."""

import subprocess
import sys

import pytest

from hvdcpp.common.elastic import ObjectState
from launcher.harness import sorted_lines

# Rank 1 is killed after the second commit. Each rank starts with other weights and draws its own numbers.
SCRIPT = """
    import random
    sys.modules.update(dict.fromkeys({missing!r}))
    {imports}

    @elastic.run
    def train(state):
        while state.step < 4:
            state.step += 1
            state.weights[-1] += state.step
            random.random()
            state.commit()
            if state.step == 2 and os.environ["HVDCPP_RESTARTS"] == "0":
                os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else time.sleep(100)

    hvd.init()
    random.seed(rank)
    state = elastic.ObjectState(step=0, weights={weights})
    train(state)
    undisturbed = random.Random(rank)
    is_own_generator = random.random() == [undisturbed.random() for _ in range(5)][-1]
    print(os.environ["HVDCPP_RESTARTS"], state.step, state.weights[0], state.weights[-1], is_own_generator)
"""


@pytest.mark.parametrize(
    ("missing", "imports", "weights"),
    [
        (
            ["torch", "numpy"],
            "from hvdcpp import _core as hvd; from hvdcpp._elastic import state as elastic",
            "[rank + 7, 0]",
        ),
        (
            ["torch"],
            "import numpy, hvdcpp.numpy as hvd; elastic = hvd.elastic",
            "numpy.pad([rank + 7], (0, 2**17))",
        ),
    ],
    ids=["plain", "numpy"],
)
def test_a_job_resumes_after_a_kill(workspace, missing, imports, weights):
    name = workspace.script(SCRIPT.format(missing=missing, imports=imports, weights=weights))
    done = workspace.run("-np", "3", "--min-np", "3", "--reset-limit", "1", name)
    assert sorted_lines(done) == [f"[{rank}] 1 4 7 10 True" for rank in range(3)]


def test_a_rank_imports_neither_a_framework_nor_the_launcher():
    program = "import sys, hvdcpp.common.elastic; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "hvdcpp._elastic.commits" in imported
    assert not imported & {"torch", "numpy", "hvdcpp._launcher"}


def test_a_state_syncs_through_the_function_that_it_is_given():
    state = ObjectState(lambda values: {"step": values["step"] + 1}, lambda: 0, step=1)
    state.sync()
    assert state.step == 2


def test_a_value_without_a_keyword_is_refused():
    with pytest.raises(TypeError, match=r"first argument is list.*ObjectState\(step=0\)"):
        ObjectState([1, 2])
