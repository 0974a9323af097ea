"""Ranks that disagree, deadlock or die, and installations that cannot work."""

import os
import signal
import subprocess
import sys

import pytest

from support import script
from support.job import on_ranks

pytestmark = pytest.mark.oldest


@on_ranks
def test_bad_calls_get_an_mxnet_error_and_the_job_goes_on():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    with pytest.raises(mx.MXNetError, match="'loss': ranks disagree on the shape") as caught:
        hvd.allreduce_(mx.nd.ones(1 + hvd.rank()), name="loss")
    assert isinstance(caught.value, hvd.HorovodInternalError)
    with pytest.raises(mx.MXNetError, match="splits"):
        hvd.alltoall(mx.nd.ones(2), [3, 3])
    with pytest.raises(ValueError, match="takes an NDArray, not a list"):
        hvd.allreduce([1.0])
    with pytest.raises(ValueError, match="takes a list of arrays"):
        hvd.grouped_allreduce(mx.nd.ones(2))
    assert hvd.allreduce(mx.nd.ones(1)).asscalar() == 1


@on_ranks
def test_a_deadlock_names_the_calls():
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    with pytest.raises(mx.MXNetError, match=r"(?s)deadlock.*'loss' at \S*test_failures.py.*'accuracy'"):
        hvd.allreduce(mx.nd.ones(1), name=["loss", "accuracy"][hvd.rank()])
    hvd.shutdown()
    hvd.init()


def outlive_rank_1(report):
    import mxnet as mx

    import hvdcpp.mxnet as hvd

    hvd.init()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # hvdrun ends the survivors.
    hvd.allreduce(mx.nd.ones(1))
    if hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        while True:
            hvd.allreduce(mx.nd.ones(1))
    except mx.MXNetError as error:
        report.write_text(str(error))


def test_a_death_is_an_mxnet_error_that_names_the_rank(tmp_path):
    assert script.run_script(script.hvdrun(2), outlive_rank_1, tmp_path / "report").exit_code == 137
    assert "rank 1 has died" in (tmp_path / "report").read_text()


@pytest.mark.parametrize(
    ("preparation", "cause"),
    [
        ("sys.modules['mxnet'] = None", "needs mxnet 1.9.1 or later"),
        ("sys.modules['mxnet'] = types.SimpleNamespace(__version__='1.8.0')", "not 1.8.0"),
        ("import numpy; del numpy.__deprecated_attrs__['bool']", "cannot be imported beside this NumPy"),
    ],
    ids=["missing", "old", "new-numpy"],
)
def test_a_bad_installation_gets_one_line_that_says_what_to_install(preparation, cause):
    program = f"import sys, types; {preparation}; import hvdcpp.mxnet"
    errors = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=90
    ).stderr
    assert errors.count("Traceback") == 1
    assert cause in errors.splitlines()[-1]
    assert errors.endswith("mxnet==1.9.1 'numpy<1.24'\n")
