"""MPI holds some ranks up at their exit, and aborts others. hvdrun may hear of that in any order."""

import pytest

from hvdcpp._launcher.agent.protocol import Exited, Reported
from hvdcpp._launcher.supervision.verdict import History

ABORTED = Exited(14)
LOST_1 = Reported("lost", [1])


def exiting(code):
    return Reported("exiting", [code])


@pytest.mark.parametrize(
    ("events", "exit_code", "words"),
    [
        ([(0, Reported("arrived", [])), (1, Exited(0)), (0, LOST_1), (0, Exited(1))], 1, "not reach init()"),
        ([(0, ABORTED), (1, Exited(-9))], 137, "rank 1 on b was killed by SIGKILL"),
        ([(0, exiting(0)), (0, ABORTED), (1, Exited(3))], 3, "rank 1 on b exited with code 3"),
        ([(0, LOST_1), (0, Exited(1)), (1, exiting(3)), (1, ABORTED)], 3, "rank 1 on b exited with code 3"),
        ([(0, LOST_1), (0, Exited(1)), (1, ABORTED)], 1, "rank 1 on b left the job"),
        ([(1, exiting(0)), (0, LOST_1), (0, Exited(1)), (1, Exited(-9, "hvdrun"))], 1, "call hvd.join()"),
        ([(0, LOST_1), (0, Exited(1)), (1, exiting(14)), (1, Exited(14))], 14, "b exited with code 14"),
        ([(0, Exited(0)), (1, exiting(0)), (1, Exited(-11))], 139, "rank 1 on b was killed by SIGSEGV"),
    ],
)
def test_the_first_cause_is_blamed(events, exit_code, words):
    history = History(["a", "b"])
    for rank, event in [(0, Reported("mpi", [])), (1, Reported("mpi", [])), *events]:
        (history.note_report if isinstance(event, Reported) else history.note_ending)(rank, event)
    verdict = history.judge([[], []])
    assert verdict.exit_code == exit_code
    assert words in verdict.summary
