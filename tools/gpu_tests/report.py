"""The output, the log, and the summary with which every run ends."""

from __future__ import annotations

import contextlib
import os
import sys
import textwrap
import time
from collections.abc import Iterable
from pathlib import Path

_MOST_FAILURES_IN_SUMMARY = 12


class CannotRunError(Exception):
    """Says why the run or a stage cannot go on, and what to do about it."""


class Report:
    def __init__(self, folder: Path, is_emulated: bool, stages: Iterable[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "test-gpu.log"
        self._path.write_text("")
        self._is_emulated = is_emulated
        self._start = time.monotonic()
        self._figures: list[str] = []
        self._failures: list[str] = []
        self.machine = ""
        # What became of each stage.
        self.outcomes = dict.fromkeys(stages, "not run")
        self.passed = 0
        # Whether a stage that this machine could have run is unfinished.
        self.has_gaps = False

    def log(self, text: str) -> str:
        """Returns the lines as written. In an emulated run each says so, since it may be quoted alone."""
        mark = "[emulated] " * self._is_emulated
        lines = "".join(f"{mark}{line}".rstrip() + "\n" for line in text.split("\n"))
        with self._path.open("a", encoding="utf-8", errors="replace") as log:
            log.write(lines)
        return lines

    def say(self, text: str) -> None:
        remaining = self.log(text).encode(errors="replace")
        # Ctrl-C also ends a `tee` that reads the output. The log must still get the summary.
        with contextlib.suppress(OSError):
            while remaining:
                remaining = remaining[os.write(sys.stdout.fileno(), remaining) :]

    def progress(self, text: str) -> None:
        self.say(f"{time.monotonic() - self._start:4.0f} s  {text}")

    def figure(self, line: str) -> None:
        """Keeps a measurement for the summary."""
        self._figures.append(line)

    def failure(self, what: str, cause: str, details: str) -> None:
        self._failures.append(f"FAILED {what}\n    {textwrap.shorten(cause, 200)}")
        self.say(f"\nFAILED {what}\n{details.rstrip()}\n")

    def summarize(self, reason_to_stop: str | None) -> bool:
        """Returns whether the run has passed. It is short, for those who see only the end of the output."""
        failed = len(self._failures)
        has_passed = self.passed > 0 and not (failed or self.has_gaps or reason_to_stop)
        self.say(f"\nSummary after {time.monotonic() - self._start:.0f} s. The log is {self._path}")
        stages = [f"  {name:<17} {outcome}" for name, outcome in self.outcomes.items()]
        failures = self._failures[:_MOST_FAILURES_IN_SUMMARY]
        if failed > len(failures):
            failures.append(f"The log has {failed - len(failures)} more failures.")
        for line in filter(None, [self.machine, *stages, *self._figures, *failures, reason_to_stop]):
            self.say(line)
        verdict = "PASSED" if has_passed else "FAILED" if failed else "INCOMPLETE"
        counts = f"{self.passed} passed, {failed} failed" if self.passed or failed else "nothing was tested"
        note = " This was the host emulation: nothing ran on a GPU." * self._is_emulated
        self.say(f"test-gpu {verdict}: {counts}.{note}")
        return has_passed
