"""Runs a job for a Python caller, and turns its end into results or an exception."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from hvdcpp._helpers import helper_command
from hvdcpp._launcher.agent.protocol import CHUNK_BYTES
from hvdcpp._launcher.base.loop import start_thread
from hvdcpp._launcher.call.exchange import Exchange

WORKER_ARGUMENTS = ("-m", f"{__package__}.worker")  # For the Python of a rank.

_USAGE_EXIT_CODE = 2
_STOP_SECONDS = 5
_TAIL_CHARACTERS = 1 << 17
_OWN_LINE = "hvdrun: "
_WATCH_SECONDS = 0.5


def call_on_ranks(call: bytes, flags: Sequence[str], python: str, spans_hosts: bool) -> list[Any]:
    """`call` is a pickled function with its args and kwargs. Returns its results in rank order."""
    command = helper_command("call.caller", str(os.getpid()), *flags, "--", python, *WORKER_ARGUMENTS)
    with (
        contextlib.closing(Exchange([pickle.dumps(sys.path), call], spans_hosts)) as exchange,
        child_hvdrun(command, exchange.variables()) as hvdrun,
    ):
        stderr = copy_output(hvdrun, sys.stdout, sys.stderr)
        exit_code = hvdrun.wait()
    if exit_code == _USAGE_EXIT_CODE and not exchange.results:
        raise ValueError(f"run: {_cause(stderr)}")
    return results_of(exchange, exit_code, stderr)


def results_of(exchange: Exchange, exit_code: int, stderr: str) -> list[Any]:
    """The results of a job that has ended. Raises RuntimeError if it has failed."""
    if exit_code != 0:
        raise RuntimeError(f"run: the job failed with exit code {exit_code}: {_cause(stderr)}")
    results = [result for result in exchange.results if result is not None]
    if not results or len(results) < len(exchange.results):
        silent = exchange.results.index(None) if exchange.results else 0
        raise RuntimeError(
            f"run: rank {silent} exited before the function had returned. Do not call exit() in it."
        )
    return [pickle.loads(result) for result in results]


@contextlib.contextmanager
def child_hvdrun(
    command: Sequence[str], variables: Mapping[str, str], fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Start hvdrun, and stop it if it still runs when the block ends."""
    with subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=fds,
        start_new_session=True,  # Ctrl-C reaches the job once, through the caller.
    ) as hvdrun:
        try:
            yield hvdrun
        finally:
            if hvdrun.poll() is None:
                _stop(hvdrun)


def _stop(hvdrun: subprocess.Popen[bytes]) -> None:
    try:
        hvdrun.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            hvdrun.communicate(timeout=_STOP_SECONDS)
    finally:
        hvdrun.kill()


def copy_output(hvdrun: subprocess.Popen[bytes], stdout: TextIO, stderr: TextIO) -> str:
    """Copy to Python's streams, which a notebook replaces. Returns the end of stderr."""
    assert hvdrun.stdout
    assert hvdrun.stderr
    tail = ""
    with selectors.DefaultSelector() as selector:
        for pipe, sink in ((hvdrun.stdout, stdout), (hvdrun.stderr, stderr)):
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            selector.register(pipe, selectors.EVENT_READ, (decoder, sink))
        while selector.get_map():
            for key, _ in selector.select():
                decoder, sink = key.data
                chunk = os.read(key.fd, CHUNK_BYTES)
                text = decoder.decode(chunk, final=not chunk)
                encoding = getattr(sink, "encoding", None) or "utf-8"
                print(text.encode(encoding, "replace").decode(encoding), end="", file=sink, flush=True)
                if key.fileobj is hvdrun.stderr:
                    tail = (tail + text)[-_TAIL_CHARACTERS:]
                if not chunk:
                    selector.unregister(key.fileobj)
    return tail


def _cause(stderr: str) -> str:
    """hvdrun's last line, and then what it had quoted before that."""
    *earlier, verdict = stderr.splitlines() or ["hvdrun said nothing"]
    own = [number for number, line in enumerate(earlier) if line.startswith(_OWN_LINE)]
    has_quote = own and earlier[own[-1]].startswith(f"{_OWN_LINE}the end of")
    return "\n".join([verdict.removeprefix(_OWN_LINE), *(earlier[own[-1] + 1 :] if has_quote else [])])


def main(caller_pid: str, *arguments: str) -> None:
    """The child process: hvdrun, which ends the job if the caller dies, as a notebook's kernel may."""
    from hvdcpp._launcher import cli  # The caller does not need it.

    start_thread(end_with, int(caller_pid))
    sys.exit(cli.main(arguments))


def end_with(caller: int) -> None:
    """Wait until that parent has died, and then interrupt this process."""
    while os.getppid() == caller:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)
