"""What hvdrun and an agent say to each other.

They share one connection for messages and another for the rank's standard streams. So a pager that holds up
the output delays neither the news of a failure nor a signal. Rank 0's agent has a third, for commits.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, Union

from hvdcpp import _ipc

STDOUT, STDERR = 1, 2
CHUNK_BYTES = 1 << 16


class StartRank(NamedTuple):
    """The first message to the agent: the rank to run."""

    command: list[str]
    directory: str
    variables: dict[str, str]
    stdin: Literal["inherit", "relay", "empty"]
    carries_commits: bool = False
    is_elastic: bool = False
    store_port: int | None = None  # To keep free until the rank serves torch's store there.
    python_patience: float | None = None  # If given, a `PythonWatch` runs with it.
    cpus: Sequence[int] = ()  # If given, the rank is bound to them.


class Signal(NamedTuple):
    """To the agent: pass this signal on."""

    number: int


class StartFailed(NamedTuple):
    """To hvdrun: the rank's command could not be run."""

    reason: str
    exit_code: int


class Reported(NamedTuple):
    """To hvdrun: the rank's runtime has reported an event. The module `reports` lists the events."""

    event: str
    numbers: list[int]


class Exited(NamedTuple):
    """To hvdrun: the rank has ended. `returncode` is negative for a signal.

    `ended_by` is "others" if the agent got SIGTERM or SIGINT too, as when mpirun aborts the job.
    """

    returncode: int
    ended_by: Literal["itself", "hvdrun", "others"] = "itself"


Message = Union[StartRank, Signal, StartFailed, Reported, Exited]

_MESSAGE_TYPES: tuple[type[Message], ...] = (StartRank, Signal, StartFailed, Reported, Exited)


class Channel(_ipc.Channel):
    """A channel whose frames may be messages."""

    def send(self, message: Message) -> None:
        self.send_frame(_MESSAGE_TYPES.index(type(message)), json.dumps(message).encode())

    def receive(self) -> Message | None:
        frame = self.receive_frame()
        return None if frame is None else _MESSAGE_TYPES[frame[0]](*json.loads(frame[1]))


class Link(NamedTuple):
    """The connections between hvdrun and one agent.

    `control` carries messages, and closing it tells the agent to exit. `streams` carries the rank's output
    one way, in frames of kind STDOUT or STDERR, and its input the other way. `commits` carries the commits of
    elastic training.
    """

    control: Channel
    streams: Channel
    commits: Channel | None = None

    def channels(self) -> list[Channel]:
        return [channel for channel in self if channel is not None]


def channel_count(rank: int) -> int:
    """How many connections this rank's link has."""
    return 3 if rank == 0 else 2
