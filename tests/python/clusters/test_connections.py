"""How tasks and ranks connect. These tests use loopback alone, and neither Ray nor Spark."""

import contextlib
import ctypes
import json
import os
import queue
import socket
import struct
import subprocess
import sys

import pytest

from hvdcpp._ipc import Channel
from hvdcpp._launcher.base import handshake, server
from hvdcpp._launcher.base.errors import LaunchError
from hvdcpp._launcher.call.invitation import listen
from hvdcpp._launcher.call.meeting import Site, job_variables
from hvdcpp._launcher.call.task import Offer
from hvdcpp._launcher.call.task_supervisor import Request
from hvdcpp._machine import LOOPBACK

PATIENCE = 90
SITE = Site({"lo": LOOPBACK, "eth0": "10.77.0.1"}, 1, 2)
SO_ATTACH_FILTER = 26


def test_ranks_on_several_hosts_never_meet_on_loopback():
    def address(interfaces, spans_hosts):
        return job_variables("host1", "10.77.0.9", SITE, interfaces, spans_hosts)["MASTER_ADDR"]

    assert address(["lo", "eth0"], spans_hosts=False) == LOOPBACK
    assert address(["lo", "eth0"], spans_hosts=True) == "10.77.0.1"
    with pytest.raises(LaunchError, match="name an interface besides loopback"):
        address(["lo"], spans_hosts=True)


def test_silent_connections_and_rubbish_make_way_for_one_that_knows_the_secret(monkeypatch):
    monkeypatch.setattr(server, "_MOST_HANDSHAKES", 4)
    monkeypatch.setattr(server, "_LEAST_HANDSHAKE_SECONDS", 0.1)
    monkeypatch.setattr(handshake, "TIMEOUT_SECONDS", 2 * PATIENCE)
    listener, invitation = listen(spans_hosts=False)
    admitted = queue.SimpleQueue()
    with (
        contextlib.closing(server.Server(listener, invitation.secret)) as serving,
        contextlib.ExitStack() as opened,
    ):
        serving.start(lambda *arguments: admitted.put(arguments))
        address = LOOPBACK, invitation.port
        strangers = [opened.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(10)]
        strangers[-1].sendall(os.urandom(1000))
        assert [stranger.recv(1) for stranger in strangers[:6]] == [b""] * 6
        with invitation.accept("the server", rank=7, purpose=handshake.STREAMS):
            peer, *identity = admitted.get(timeout=PATIENCE)
            peer.close()
        assert identity == [7, handshake.STREAMS]
        assert admitted.empty()


def drop_incoming_packets(connection):
    """Its peer then hears no acknowledgement, as from a host that has lost power."""
    return_zero = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    connection.setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(return_zero))
    )


def test_a_task_that_falls_silent_as_its_rank_starts_is_named_despite_a_late_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_SECONDS", PATIENCE)
    script = """if True:
        import signal, sys
        from hvdcpp._elastic import protocol
        from hvdcpp._launcher.call import task_supervisor
        from hvdcpp._launcher.elastic import supervisor

        def interrupt_and_print(*arguments, print_ending=supervisor.print_ending):
            signal.raise_signal(signal.SIGINT)
            print_ending(*arguments)

        supervisor.print_ending = interrupt_and_print
        protocol.SILENCE_SECONDS = 3
        task_supervisor.main(*sys.argv[1:])
    """
    listener, invitation = listen(spans_hosts=False)
    request = Request(
        invitation.secret,
        is_elastic=False,
        start_size=1,
        min_size=1,
        max_size=1,
        reset_limit=None,
        start_seconds=2 * PATIENCE,
        elastic_seconds=0,
        interfaces=[],
        python=None,
        as_horovod=False,
        shows_time=False,
    )
    (tmp_path / "request").write_text(json.dumps(request))
    with listener, (tmp_path / "request").open() as file:
        fds = file.fileno(), listener.fileno()
        command = [sys.executable, "-c", script, *map(str, (os.getpid(), *fds))]
        hvdrun = subprocess.Popen(command, pass_fds=fds, stderr=subprocess.PIPE, text=True)
    with hvdrun, contextlib.ExitStack() as cleanup:
        cleanup.callback(hvdrun.kill)
        task = cleanup.enter_context(invitation.accept("hvdrun"))
        drop_incoming_packets(task)
        Channel(task).send_frame(0, json.dumps([Offer("host2", LOOPBACK, "python", "/"), SITE]).encode())
        stderr = hvdrun.communicate(timeout=PATIENCE)[1]
    assert "rank 0 on host2 is gone: its task was killed, or its host went down" in stderr
    assert hvdrun.returncode == 1
