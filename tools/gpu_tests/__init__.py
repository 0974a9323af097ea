"""The program behind tools/test-gpu. It imports no framework itself, so a crash or a hang cannot silence it.

cli       the flags, and the order of a run
stages    which tests run, and in what order
machine   what the machine has; `probe` asks the frameworks, in a process of its own
build     builds and installs hvdcpp
testing   runs a stage under pytest, whose `plugin` passes on each result as it comes
commands  runs a command under a time limit, and ends all that it started
report    the output, the log and the summary
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
