"""The small helpers that Horovod's programs import beside the API."""

import contextlib
import os
import threading

import pytest

from hvdcpp.common.util import env
from hvdcpp.runner.util.threads import in_thread


def test_env_holds_for_the_block_alone_however_it_ends(monkeypatch):
    monkeypatch.setenv("OLD", "before")
    monkeypatch.setenv("KEPT", "kept")
    before = dict(os.environ)
    with contextlib.suppress(ZeroDivisionError), env(OLD="inside", A_NEW_ONE="1", KEPT=None):
        assert os.environ == {**before, "OLD": "inside", "A_NEW_ONE": "1"}
        raise ZeroDivisionError
    assert os.environ == before
    with pytest.raises(TypeError), env(OLD="inside", A_NUMBER=1):
        pass
    assert os.environ == before


def test_in_thread_calls_in_a_daemon_thread():
    calls = []
    thread = in_thread(lambda word: calls.append((word, threading.current_thread())), ("hello",), "greeter")
    thread.join()
    assert calls == [("hello", thread)]
    assert (thread.name, thread.daemon) == ("greeter", True)
    with pytest.raises(ValueError, match="Pass a tuple"):
        in_thread(print, "hello")


@pytest.mark.parametrize(("silent", "shown"), [(False, [ValueError]), (True, [])])
def test_in_thread_shows_an_exception_unless_silent(monkeypatch, silent, shown):
    raised = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: raised.append(failure.exc_type))
    in_thread(int, ("no number",), silent=silent).join()
    assert raised == shown
