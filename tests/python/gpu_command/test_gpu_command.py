"""How tools/test-gpu behaves. It builds an empty project here, and runs sample tests on the CPU."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import processes

ROOT = Path(__file__).resolve().parents[3]
PATIENCE = 120
EMPTY_PROJECT = "cmake_minimum_required(VERSION 3.22)\nproject(empty NONE)\n"

SAMPLES = """
import os, sys, time, uuid
from pathlib import Path

import pytest

from support.job import Job
from support.setups import FRAMEWORK_SETUPS

FOLDER = Path(__file__).parent


@pytest.fixture(scope="session")
def job():
    with Job(FRAMEWORK_SETUPS[0]) as job:
        yield job


def hang():
    (FOLDER / f"pid-{uuid.uuid4()}").symlink_to(str(os.getpid()))
    time.sleep(600)
"""


class Command:
    """tools/test-gpu --emulated, with stages that the test gives it, on a PATH that has no make."""

    def __init__(self, folder):
        self.folder, self.process, self._stages = folder, None, []
        (folder / "bindings/python/hvdcpp").mkdir(parents=True)
        (folder / "tests/cuda/emulator").mkdir(parents=True)
        (folder / "tests/cuda/emulator/CMakeLists.txt").write_text(EMPTY_PROJECT)
        (folder / "tests/cuda/with-emulation").symlink_to("/usr/bin/env")
        self.builds_with("-E true")

    def builds_with(self, words):
        target = f"add_custom_target(work ALL COMMAND ${{CMAKE_COMMAND}} {words})"
        (self.folder / "CMakeLists.txt").write_text(f"{EMPTY_PROJECT}{target}\n")

    def add_stage(self, name, tests, **options):
        path = self.folder / f"test_{name}.py"
        path.write_text(SAMPLES + textwrap.dedent(tests))
        self._stages.append(f"Stage({name!r}, [{str(path)!r}], **{options})")

    def start(self, *flags):
        program = (
            "import pathlib, sys; from gpu_tests.cli import Stage, main;"
            f"sys.exit(main([{', '.join(self._stages)}], pathlib.Path({str(self.folder)!r})))"
        )
        words = [sys.executable, "-c", program, "--emulated", "--log-dir", self.folder / "my logs", *flags]
        paths = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
        (self.folder / "bin").mkdir()
        (self.folder / "bin/env").symlink_to("/usr/bin/env")
        variables = {"PATH": str(self.folder / "bin"), "PYTHONPATH": paths}
        self.process = processes.start(list(map(str, words)), self.folder / "output", variables)
        return self

    def output(self):
        return (self.folder / "output").read_text()

    def log(self):
        return (self.folder / "my logs/test-gpu.log").read_text()

    def hanging(self):
        return [path.readlink() for path in self.folder.glob("pid-*")]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None, self.output()
            assert time.monotonic() < deadline, self.output()
            time.sleep(0.05)

    def finish(self):
        """The exit code, and the summary."""
        exit_code = self.process.wait(PATIENCE)
        summary = self.output().partition("Summary after")[2]
        assert summary, self.output()
        assert self.log().endswith(summary)
        assert all(line.startswith("[emulated]") for line in (self.output() + self.log()).splitlines())
        assert summary.endswith("nothing ran on a GPU.\n")
        assert [pid for pid in self.hanging() if Path("/proc", pid).exists()] == []
        return exit_code, summary


@pytest.fixture
def command(tmp_path):
    command = Command(tmp_path)
    yield command
    if command.process is not None:
        processes.end(command.process)


def test_a_run_that_passes_names_its_figures_and_what_it_left_out(command):
    command.add_stage("first", 'def test_one(record_property): record_property("figure", "3 ms a step")')
    command.add_stage("absent", "def test_two(): assert False", other_modules=["no_such_framework"])
    command.add_stage("unwanted", "def test_three(): assert False")
    exit_code, summary = command.start("--only", "absent", "first").finish()
    assert exit_code == 0, command.output()
    for text in ["3 ms a step", "it needs no_such_framework", "left out by --only", "PASSED: 1 passed"]:
        assert text in summary
    assert "test_first.py::test_one" in command.log()


def test_a_failure_or_a_crash_is_printed_at_once_and_the_stages_go_on_in_order(command):
    tests = """
        def test_wrong():
            raise ValueError("the first cause")

        def test_crash():
            while not (FOLDER / "go on").exists():
                time.sleep(0.05)
            os._exit(7)
    """
    command.add_stage("zebra", tests)
    command.add_stage("broken", "import no_such_module")
    command.add_stage("aardvark", "def test_last(): assert (FOLDER / 'go on').exists()")
    command.start().wait_until(lambda: "the first cause" in command.output())
    assert "the first cause" in command.log()
    (command.folder / "go on").touch()
    exit_code, summary = command.finish()
    assert exit_code == 1
    causes = ["ValueError: the first cause", "::test_crash", "the code 7", "No module named 'no_such_module'"]
    places = [summary.rindex(text) for text in [*causes, "FAILED: 1 passed, 3 failed"]]
    assert places == sorted(places)


def test_tests_share_a_runtime_until_one_fails_or_hangs_or_needs_other_settings(command):
    tests = """
        def runtime():
            from hvdcpp._core.session import session

            seen = sys.__dict__.setdefault("runtimes", [])
            if session() not in seen:
                seen.append(session())
            return os.getpid(), seen.index(session())

        def restart():
            import hvdcpp.numpy as hvd

            hvd.shutdown()
            hvd.init()
            return runtime()

        def test_sharing(job):
            [(pid, first), _], second = job.run(runtime), job.run(runtime)[0]
            assert (first, second) == (0, (pid, 0))
            assert job.run(restart)[0] == (pid, 1)
            assert job.run(runtime)[0] == (pid, 2)
            assert job.run(runtime, environment={"HOROVOD_FUSION_THRESHOLD": "64"})[0] == (pid, 3)
            for call, limit in [(lambda: 1 / 0, 60), (hang, 1)]:
                with pytest.raises(pytest.fail.Exception):
                    job.run(call, time_limit=limit)
                last, (pid, number) = pid, job.run(runtime)[0]
                assert (pid != last, number) == (True, 0)
    """
    command.add_stage("sharing", tests)
    exit_code, _ = command.start().finish()
    assert exit_code == 0, command.output()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_ranks_and_the_run_still_reports(command, number):
    command.add_stage("first", "def test_fine(): assert FOLDER.exists()\ndef test_stuck(job): job.run(hang)")
    command.add_stage("later", "def test_never(): assert False")
    command.start().wait_until(lambda: len(command.hanging()) == 2)
    command.process.send_signal(number)
    exit_code, summary = command.finish()
    assert exit_code == 128 + number
    for text in ["1 passed, 1 not finished, ended during", "::test_stuck", f"by {number.name}", "INCOMPLETE"]:
        assert text in summary
    assert "later not run" in " ".join(summary.split())


def test_a_stage_that_hangs_gets_only_its_share_of_the_time(command):
    command.add_stage("stuck", "def test_stuck(): hang()")
    command.add_stage("later", "def test_stuck_too(): hang()")
    exit_code, summary = command.start("--limit", 8).finish()
    assert (exit_code, "INCOMPLETE" in summary) == (1, True)
    # On a busy machine, the time can be up at any point.
    assert "its share of the time" in summary or "the limit of 8 s" in summary


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [
        ("-E sleep 600", ["--build-limit", 1], "build was stopped at its limit of 1 s"),
        ("-E sleep 600", ["--limit", 1], "Stopped at the limit of 1 s"),
        ("-E cat no_such_source", [], "no_such_source"),
    ],
    ids=["build-limit", "limit", "error"],
)
def test_a_build_that_hangs_or_fails_is_reported(command, words, flags, message):
    command.builds_with(words)
    command.add_stage("first", "def test_never(): assert False")
    exit_code, summary = command.start(*flags).finish()
    assert (exit_code, message in summary, "nothing was tested" in summary) == (1, True, True), summary


def test_with_no_gpu_it_says_so_and_builds_nothing(tmp_path):
    variables = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    words = [ROOT / "tools/test-gpu", "--log-dir", "."]
    run = subprocess.run(words, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 1
    assert "There is no GPU that torch" in run.stdout
    assert run.stdout.endswith("nothing was tested.\n")
    assert "cmake" not in (tmp_path / "test-gpu.log").read_text()


def test_the_stages_name_tests_that_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from gpu_tests.stages import STAGES

    for test in (test for stage in STAGES for test in stage.tests):
        path, _, function = test.partition("::")
        assert f"def {function.partition('[')[0] or 'test_'}" in (ROOT / "tests/python" / path).read_text(), (
            test
        )
