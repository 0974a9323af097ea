"""An object that is too large, or cannot be pickled, is an error on all ranks, which then go on."""

import threading
from unittest import mock

import numpy as np
import pytest

import hvdcpp.torch as hvd
from hvdcpp._core import objects as _objects
from support.job import on_ranks

LIMIT = 1 << 20


class Endless:
    def __reduce__(self):
        return list, (), None, iter(lambda: "x" * np.random.randint(100, 200), None)


@pytest.mark.parametrize("collective", ["broadcast", "allgather"])
@on_ranks
def test_a_refusal_reaches_every_rank(collective):
    def send(obj):
        own = obj if hvd.rank() == 1 else None
        return hvd.broadcast_object(own, 1) if collective == "broadcast" else hvd.allgather_object(own)[1]

    with mock.patch.object(_objects, "MAX_PICKLED_BYTES", LIMIT):
        for large in (bytes(LIMIT), np.zeros(LIMIT // 8), Endless()):
            with pytest.raises(
                ValueError if hvd.rank() == 1 else hvd.HorovodInternalError, match="the limit of"
            ):
                send(large)
        error, fragment = (
            (TypeError, "lock") if hvd.rank() == 1 else (hvd.HorovodInternalError, "rank 1 could not")
        )
        with pytest.raises(error, match=fragment):
            send(threading.Lock())
        just_fits = np.asfortranarray(np.arange(LIMIT // 8 - 200).reshape(2, -1))
        assert (send(just_fits) == just_fits).all()
