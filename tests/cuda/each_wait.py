"""Shows that the emulated tests need every wait of the CUDA path, by taking each out in turn.

`guard FOLDER` writes copies of the sources that hold a wait, with a switch before each, and lists them.
`check PROGRAM` runs the tests, linked with those copies, once for each switch, and demands a failure.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Everything that makes a stream or the host wait, from the driver's calls up to the reducer's.
WAITS = (
    "wait_event synchronize_stream poll_until drain hold_back wait_on hand_over release_to "
    r"streams_\.(follow|note|gather|release)"
)
CALL = re.compile(rf"^ +(?!.*\bvoid )(?!//).*\b({'|'.join(WAITS.split())})\(")
TESTS = "GpuStreams.*:GpuReducer.*:GpuFallback.*:GpuFailure.AnAsynchronous*:GpuNccl.*Correct*"
# A missing wait is a race, which a busy machine may now and then get right.
ATTEMPTS = 3


def sources() -> Iterator[Path]:
    for folder in ("core", "ops/cuda", "ops/nccl"):
        yield from sorted(path for path in (ROOT / folder).rglob("*") if path.suffix in (".cpp", ".h"))


def waits_in(path: Path) -> dict[int, str]:
    """The name of each wait, by the index of its line."""
    lines = path.read_text().splitlines()
    return {i: f"{path.relative_to(ROOT)}:{i + 1}" for i, line in enumerate(lines) if CALL.match(line)}


def guard(folder: Path) -> None:
    for path in sources():
        if not (waits := waits_in(path)):
            continue
        lines = path.read_text().splitlines(keepends=True)
        for index, name in waits.items():
            lines[index] = f'if (hvd::environment("SKIPPED_WAIT") != "{name}") {lines[index].lstrip()}'
        copy, text = folder / path.relative_to(ROOT), "".join(lines)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists() or copy.read_text() != text:
            copy.write_text(text)
        print(path.relative_to(ROOT), end=";")


def first_failure(program: str, wait: str) -> str | None:
    command = [program, f"--gtest_filter={TESTS}", "--gtest_fail_fast"]
    run = subprocess.run(
        command, env={**os.environ, "SKIPPED_WAIT": wait}, capture_output=True, text=True, timeout=60
    )
    if run.returncode == 0:
        return None
    failed = (
        re.findall(r"\[  FAILED  \] (\S+)", run.stdout) or re.findall(r"\[ RUN +\] (\S+)", run.stdout)[-1:]
    )
    return str(failed[0])


def check(program: str) -> None:
    if failure := first_failure(program, wait="none"):
        sys.exit(f"{failure} fails with every wait in place")

    def catcher(wait: str) -> str | None:
        return next(filter(None, (first_failure(program, wait) for _ in range(ATTEMPTS))), None)

    waits = [wait for path in sources() for wait in waits_in(path).values()]
    with ThreadPoolExecutor(4) as pool:
        catchers = list(pool.map(catcher, waits))
    for wait, test in zip(waits, catchers):
        print(f"{wait}: {test or 'NO TEST FAILS WITHOUT IT'}")
    sys.exit(0 if waits and all(catchers) else 1)


if __name__ == "__main__":
    verb, argument = sys.argv[1:]
    guard(Path(argument)) if verb == "guard" else check(argument)
