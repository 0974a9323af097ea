"""The small helpers that Horovod's programs import beside the API."""

import contextlib
import os
import threading
from types import SimpleNamespace

import pytest

import hvdcpp
from hvdcpp import _core
from hvdcpp.common import util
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


def test_only_frameworks_with_an_adapter_are_available(capsys):
    assert [name for name in [*util.EXTENSIONS, "no.such", ""] if util.extension_available(name)] == ["torch"]
    assert not util.gloo_built(verbose=True)
    assert capsys.readouterr().out == "Gloo is not available.\n"
    util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", hvdcpp.__file__, "mpi_lib_v2")
    with pytest.raises(ImportError, match=r"horovod\.mxnet has not been built"):
        util.check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", hvdcpp.__file__, "mpi_lib")


@pytest.mark.parametrize(("has_driver", "torch_has_cuda"), [(True, True), (True, False), (False, True)])
def test_a_gpu_needs_a_driver_and_a_cuda_build(monkeypatch, has_driver, torch_has_cuda):
    monkeypatch.setattr(_core, "cuda_built", lambda: has_driver)
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: torch_has_cuda)
    assert util.gpu_available("torch") is (has_driver and torch_has_cuda)
    assert util.gpu_available("mxnet") is False


def test_a_compiled_module_is_found_beside_a_package():
    path = util.get_extension_full_path(hvdcpp.__file__, "_native")
    assert os.path.samefile(path, hvdcpp._native.__file__)
    util.check_extension("of a library", "WITH_IT", hvdcpp.__file__, "_native")
    assert util.get_extension_full_path("/a/b.py", "c", "d") == f"/a/c/d{util.get_ext_suffix()}"


def test_average_and_op_choose_among_the_callers_ops():
    choose = util.get_average_backwards_compatibility_fun(SimpleNamespace(Average="mean", Sum="sum"))
    assert [choose(None, None), choose("max", None)] == ["mean", "max"]
    with pytest.warns(DeprecationWarning, match="average"):
        assert [choose(None, True), choose(None, False)] == ["mean", "sum"]
    with pytest.raises(ValueError, match="supersedes"):
        choose("max", True)


def test_the_helpers_on_numbers_lists_and_versions():
    assert list(filter(util.num_rank_is_power_2, range(-2, 10))) == [1, 2, 4, 8]
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert util.split_list([1], 3) == [[1], [], []]
    assert list(map(util.is_iterable, ["a", [], 3, None])) == [True, True, False, False]
    versions = ["2.10.0+cpu", "2.4", "2.4.0rc1", "1.13.1"]
    assert [util.is_version_greater_equal_than(v, "2.4.0") for v in versions] == [True, True, False, False]
    for arguments in [("2.4.0", "2.4"), (2, "2.4.0")]:
        with pytest.raises(ValueError, match=r"major\.minor\.patch"):
            util.is_version_greater_equal_than(*arguments)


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
