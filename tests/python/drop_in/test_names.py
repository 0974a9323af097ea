"""Every name that a Horovod script may import is there, with Horovod's parameters in Horovod's order."""

import importlib
import inspect
import operator
import os
import sys
from unittest import mock

import pytest

import hvdcpp.numpy
import hvdcpp.torch as hvd
from drop_in.surface import MODULES

ROWS = [
    pytest.param(module, name, parameters, id=f"{module}.{name}")
    for module, table in MODULES.items()
    for names, parameters in table.items()
    for name in names.split()
]


@pytest.fixture(scope="module")
def import_as_horovod():
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(sys, "meta_path", list(sys.meta_path)),
    ):
        hvdcpp.as_horovod()
        yield importlib.import_module
    for name in [name for name in sys.modules if name.partition(".")[0] == "horovod"]:
        del sys.modules[name]


def outline(parameter):
    return parameter.name, parameter.kind, parameter.default, type(parameter.default)


@pytest.mark.parametrize(("module", "name", "parameters"), ROWS)
def test_name_and_signature(import_as_horovod, module, name, parameters):
    found = operator.attrgetter(name)(import_as_horovod(module))
    assert found == operator.attrgetter(name)(importlib.import_module(module.replace("horovod", "hvdcpp")))
    if parameters is not None:
        wanted = inspect.signature(eval(f"lambda {parameters}: None", dict(vars(hvd)))).parameters.values()
        actual = list(inspect.signature(found).parameters.values())
        for own, horovods in zip(actual, wanted):
            # A default where Horovod has none breaks no call.
            relaxed = own.replace(default=own.empty) if horovods.default is own.empty else own
            assert outline(relaxed) == outline(horovods)
        assert len(actual) >= len(wanted)
        assert all(extra.default is not extra.empty for extra in actual[len(wanted) :])


def test_constants(import_as_horovod):
    assert import_as_horovod("horovod").__version__ == "0.28.1"
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == list(range(6))
    exceptions = import_as_horovod("horovod.common.exceptions")
    assert issubclass(exceptions.HorovodInternalError, RuntimeError)
    assert issubclass(exceptions.HostsUpdatedInterrupt, RuntimeError)


@pytest.mark.parametrize("adapter", ["tensorflow", "tensorflow.keras", "keras", "jax", "mxnet"])
def test_an_adapter_without_its_framework_says_what_to_install(import_as_horovod, adapter):
    with pytest.raises(
        ModuleNotFoundError, match=rf"^[^\n]*pip install [^\n]*{adapter.split('.')[0]}[^\n]*$"
    ):
        import_as_horovod(f"horovod.{adapter}")


def test_what_horovod_lacks_too_is_absent(import_as_horovod):
    assert importlib.util.find_spec("horovod.caffe") is None
