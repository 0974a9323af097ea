import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from frameworks.keras_adapter import kinds
from support.job import with_log

EXAMPLE = str(Path(__file__).parents[4] / "examples" / "keras_digits.py")


def run_example():
    with mock.patch.object(sys, "argv", [EXAMPLE, "--epochs", "6"]), mock.patch("sys.stdout", sys.stderr):
        return with_log(lambda: bool(runpy.run_path(EXAMPLE, run_name="__main__")))[1]


@kinds.only("torch")
def test_example_learns_the_digits(job):
    output = job.run(run_example, time_limit=180)[0]
    assert float(re.search(r"test accuracy ([\d.]+)% on 2 ranks", output)[1]) > 90
