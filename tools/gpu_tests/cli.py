"""The flags of tools/test-gpu, and the order of a run."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_tests import ROOT
from gpu_tests.build import build
from gpu_tests.commands import Commands, StoppedError
from gpu_tests.machine import Machine, is_installed
from gpu_tests.report import CannotRunError, Report
from gpu_tests.stages import STAGES, Stage
from gpu_tests.testing import Tester

_DEFAULTS = {
    "NCCL_DEBUG": "WARN",
    # Another package's plug-in could import a framework outside the network namespace.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Ranks may share a GPU, so none may take all its memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # The tests' tolerances are those of float32, and these two frameworks would multiply in TF32.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "NVIDIA_TF32_OVERRIDE": "0",
}


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _parser(stages: Sequence[Stage]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/test-gpu",
        description="Builds hvdcpp and tests it on this machine's GPUs, with the Python that PYTHON names.",
        epilog="Other flags go to pytest.",
        allow_abbrev=False,
    )
    names = [stage.name for stage in stages]
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names, metavar="STAGE", help=f"of {', '.join(names)}")
    add("-k", dest="keyword", metavar="EXPRESSION", help="selects tests, as for pytest")
    add("--log-dir", type=Path, metavar="FOLDER", help="where test-gpu.log goes (build/gpu)")
    add("--limit", type=_seconds, default=540, metavar="SECONDS", help="for all, with the build (540)")
    add("--build-limit", type=_seconds, default=240, metavar="SECONDS", help="for the build (240)")
    add(
        "--emulated",
        nargs="?",
        type=int,
        choices=range(1, 9),
        const=1,
        metavar="GPUS",
        help="uses no GPU, but a host emulation of so many (1)",
    )
    return parser


def _environment() -> dict[str, str]:
    environment = {**_DEFAULTS, **os.environ, "PYTHON": sys.executable}
    # pip puts cmake and ninja beside Python, whose environment may not be active.
    environment["PATH"] = os.pathsep.join(
        [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    )
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Every rank imports torch.
    return environment


def _possible(stages: Sequence[Stage], machine: Machine, report: Report) -> list[Stage]:
    possible = []
    for stage in stages:
        modules = filter(None, [*stage.other_modules, stage.framework])
        missing = [module for module in modules if not is_installed(module)]
        missing += [header for header in stage.headers if not machine.has_header(header)]
        if missing:
            report.outcomes[stage.name] = f"not run: it needs {' and '.join(missing)}"
        else:
            possible.append(stage)
    return possible


def _choose_device(stage: Stage, machine: Machine) -> tuple[str, str]:
    """HVDCPP_TEST_DEVICE for a stage, and a note for the summary."""
    if stage.framework is None:
        return "emulated" if machine.is_emulated else "cuda", ""
    machine.check_namespaces()
    if machine.is_emulated and stage.framework == "torch":
        return "cpu", " (on the CPU)"
    framework = machine.framework(stage.framework)
    name = f"{stage.framework} {framework.version}"
    if machine.is_emulated:
        return "cpu", f" ({name}, on the CPU)"
    if not framework.gpus:
        raise CannotRunError(f"{name} sees no GPU")
    return "cuda", f" ({name})"


def _run_stages(
    stages: Sequence[Stage], machine: Machine, commands: Commands, tester: Tester, report: Report
) -> None:
    for number, stage in enumerate(stages, 1):
        report.progress(f"{stage.name} ...")
        try:
            device, note = _choose_device(stage, machine)
        except CannotRunError as reason:
            report.outcomes[stage.name] = f"not run: {reason}"
        else:
            # A stage in which many tests hang must leave time for the others. The last leaves a second, so
            # that it ends at its own limit, which for an optional stage is no failure.
            is_followed = any(not later.is_optional for later in stages[number:])
            limit = commands.seconds_left() / 2 if is_followed else commands.seconds_left() - 1
            tester.run(stage, limit, device, note)
        report.progress(f"{stage.name}: {report.outcomes[stage.name]}")


def main(stages: Sequence[Stage] = STAGES, source: Path = ROOT) -> int:
    parser = _parser(stages)
    options, pytest_flags = parser.parse_known_args()
    folder = (options.log_dir or source / "build" / "gpu").resolve()
    try:
        report = Report(folder, options.emulated is not None, [stage.name for stage in stages])
    except OSError as error:
        parser.error(f"the log cannot be written ({error}). Name another folder with --log-dir")
    report.outcomes.update(
        {stage.name: "not run: left out by --only" for stage in stages if stage.name not in options.only}
    )
    commands = Commands(report, options.limit, _environment())
    machine = Machine(commands, options.emulated)
    reason_to_stop, exit_code = None, 1
    try:
        machine.check()
        report.machine = machine.describe()
        report.say(report.machine)
        chosen = _possible([stage for stage in stages if stage.name in options.only], machine, report)
        commands.environment |= machine.variables()
        report.progress("build ...")
        site = build(source, machine, commands, options.build_limit)
        commands.environment["PYTHONPATH"] = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
        _run_stages(
            chosen, machine, commands, Tester(source, commands, report, options.keyword, pytest_flags), report
        )
    except CannotRunError as error:
        reason_to_stop = str(error)
    except StoppedError as stop:
        reason_to_stop, exit_code = str(stop), stop.exit_code
    return 0 if report.summarize(reason_to_stop) else exit_code
