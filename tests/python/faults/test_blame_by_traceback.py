"""The last lines of a failed job show the exception that came first."""

import pytest

from hvdcpp._launcher.agent.protocol import Exited
from hvdcpp._launcher.supervision.verdict import History, quote

OWN = b"ValueError: a bad shard"
DEADLOCK = b"hvdcpp._native.HorovodInternalError: barrier: deadlock: these ranks wait for each other."


def chain(*errors):
    link = [b"", b"During handling of the above exception, another exception occurred:", b""]
    lines = [line for error in errors for line in [*link, b"Traceback (most recent call last):", error]]
    return lines[len(link) :]


def test_a_traceback_is_quoted_with_its_causes_but_without_earlier_ones():
    last = chain(OWN, b"RuntimeError: in a handler")
    assert quote("it", [*chain(b"OSError: retried"), b"epoch 2", *last])[1:] == last


@pytest.mark.parametrize(
    ("tails", "culprit"),
    [
        ([chain(DEADLOCK), chain(OWN, DEADLOCK)], 1),
        ([chain(DEADLOCK, DEADLOCK), chain(OWN, DEADLOCK)], 1),
        ([chain(DEADLOCK), chain(DEADLOCK, OWN)], 0),
        ([chain(DEADLOCK), chain(OWN)], 0),
        ([chain(OWN, DEADLOCK), chain(OWN, DEADLOCK)], 0),
    ],
)
def test_a_rank_that_raised_before_a_collective_in_a_finally_block_is_blamed(tails, culprit):
    history = History(["a", "b"])
    history.note_ending(0, Exited(1))
    history.note_ending(1, Exited(2))
    verdict = history.judge(tails)
    assert verdict.summary.startswith(f"rank {culprit} ")
    assert (verdict.exit_code, verdict.evidence[1:]) == (1 + culprit, tails[culprit])
