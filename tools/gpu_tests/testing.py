"""Runs one stage under pytest, and reports each result as it comes."""

from __future__ import annotations

import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_tests import ROOT
from gpu_tests.commands import Commands, Finished, GrowingFile
from gpu_tests.machine import OFFLINE
from gpu_tests.report import Report
from gpu_tests.stages import Stage

_PYTEST = [
    *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary", "--continue-on-collection-errors"),
    *("-p", "gpu_tests.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
]
_SOME_FAILED, _NONE_SELECTED = 1, 5


def _cause(details: str) -> str:
    """The line of a failure that says the most."""
    error = re.search(r"^(?:E +)?([\w.]*(?:Error|Exception)(?::.*|$)|assert .*)", details, re.MULTILINE)
    return error[1] if error else details.strip().partition("\n")[0]


class _Results:
    def __init__(self, report: Report, events: GrowingFile) -> None:
        self._report = report
        self._events = events
        self.counts: Counter[str] = Counter()
        # In the order in which they would have run.
        self.unfinished: dict[str, None] = {}
        self.running: str | None = None

    def read(self) -> None:
        for line in self._events.new_lines():
            self._take(**json.loads(line))

    def _take(self, event: str, test: str = "", **fields: Any) -> None:
        if event == "collected":
            self.unfinished = dict.fromkeys(fields["tests"])
        elif event == "started":
            self.running = test
        elif event == "table":
            self._report.say(fields["text"])
        elif event == "figure":
            self._report.figure(fields["text"])
        elif test:
            self.counts[event] += 1
            self.unfinished.pop(test, None)
            self.running = None
            if event == "failed":
                self._report.failure(test, _cause(fields["details"]), fields["details"])
            else:
                self._report.passed += event == "passed"
                self._report.log(f"{event} in {fields['seconds']:.2f} s: {test}\n{fields['output']}".rstrip())

    def __str__(self) -> str:
        parts = [f"{count} {outcome}" for outcome, count in self.counts.items()]
        if self.unfinished:
            parts.append(f"{len(self.unfinished)} not finished")
        if self.running:
            parts.append(f"ended during {self.running}")
        return ", ".join(parts) or "no test ran"


class Tester:
    def __init__(
        self, source: Path, commands: Commands, report: Report, keyword: str | None, flags: Sequence[str]
    ) -> None:
        """`keyword` and `flags` are the user's, for pytest."""
        self._with_emulation = source / "tests" / "cuda" / "with-emulation"
        self._commands = commands
        self._report = report
        self._keyword = keyword
        self._flags = flags

    def run(self, stage: Stage, limit: float, device: str, note: str) -> None:
        """`device` is for HVDCPP_TEST_DEVICE. `note` is added to the stage's line in the summary."""
        keyword = " and ".join(f"({each})" for each in (stage.keyword, self._keyword) if each)
        tests = [ROOT / "tests" / "python" / name for name in stage.tests]
        prefix = [OFFLINE] if stage.framework else [self._with_emulation] if device == "emulated" else []
        command = [*prefix, *_PYTEST, "-k", keyword, *tests, *self._flags]
        with tempfile.TemporaryDirectory(prefix="gpu-") as folder:
            events = GrowingFile(Path(folder, "events"))
            results = _Results(self._report, events)
            variables = {"HVDCPP_TEST_DEVICE": device, "HVDCPP_TEST_EVENTS": str(events.path)}
            ending = ""
            try:
                finished = self._commands.run(command, limit, variables, results.read)
                ending = self._judge(stage, finished, results, limit)
            finally:
                self._report.outcomes[stage.name] = f"{results}{ending}{note}"
                for test in results.unfinished:
                    self._report.log(f"not finished: {test}")

    def _judge(self, stage: Stage, finished: Finished, results: _Results, limit: float) -> str:
        """Reports what has gone wrong beside the tests' own failures, and returns words for the summary."""
        if finished.exit_code is None:
            self._report.has_gaps |= not stage.is_optional
            return f", stopped at its share of the time ({limit:.0f} s)"
        is_explained = {_SOME_FAILED: results.counts["failed"], _NONE_SELECTED: self._keyword or self._flags}
        if finished.exit_code != 0 and not is_explained.get(finished.exit_code):
            cause = f"pytest ended with the code {finished.exit_code}"
            self._report.failure(results.running or stage.name, cause, f"{cause}\n{finished.tail(30)}")
        return ""
