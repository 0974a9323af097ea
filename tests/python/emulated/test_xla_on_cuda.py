"""The XLA handlers' entries for CUDA, on the host emulation. No GPU runs them, and no XLA calls them."""

import ctypes

import torch

import hvdcpp.torch as hvd
from hvdcpp import _native
from support.emulation import stalled_stream
from support.job import on_ranks

_EXECUTE, _SCALAR, _STRING, _INT64, _FLOAT32, _TOKEN = 3, 3, 4, 5, 11, 17


class FakeXla:
    """Lays out a call frame as native/graph/xla_ffi.h does, in which every field has a word of its own."""

    def __init__(self, stream):
        self._kept, self.errors = [], []

        def record_error(arguments):
            self.errors.append(ctypes.string_at(arguments[2]).decode())
            return 1

        table = [0] * 24
        table[0] = 8 * len(table)
        table[6] = self._function(record_error)
        table[10] = self._function(lambda arguments: arguments.__setitem__(3, stream))
        table[23] = self._function(lambda arguments: arguments.__setitem__(3, hvd.rank()))
        self._api = self._words(*table)

    def _keep(self, memory):
        self._kept.append(memory)
        return ctypes.cast(memory, ctypes.c_void_p).value

    def _function(self, body):
        return self._keep(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))(body))

    def _words(self, *values):
        return self._keep((ctypes.c_uint64 * len(values))(*values))

    def _text(self, text):
        return self._words(self._keep(ctypes.create_string_buffer(text.encode())), len(text))

    def _buffers(self, arrays):
        token = self._words(0, 0, _TOKEN, 0, 0, 0)
        others = [self._words(0, 0, _FLOAT32, a.data_ptr(), a.ndim, self._words(*a.shape)) for a in arrays]
        return [0, 0, 1 + len(others), 0, self._words(token, *others)]

    def _attributes(self, attributes):
        types = [_STRING if isinstance(value, str) else _SCALAR for value in attributes.values()]
        values = [
            self._text(value) if isinstance(value, str) else self._words(_INT64, self._words(value))
            for value in attributes.values()
        ]
        packed_types = self._keep((ctypes.c_int * len(types))(*types))
        return [
            0,
            0,
            len(types),
            packed_types,
            self._words(*map(self._text, attributes)),
            self._words(*values),
        ]

    def call(self, target, operands, results, **attributes):
        """Whether the handler has succeeded."""
        [capsule] = [each for *key, each in _native.xla_handlers() if key == [target, "CUDA"]]
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(pointer_of(capsule, None))
        fields = [*self._buffers(operands), *self._buffers(results), *self._attributes(attributes)]
        return handler(self._words(0, 0, self._api, 0, _EXECUTE, *fields, 0)) is None


@on_ranks
def test_the_collectives_are_queued_on_xlas_stream():
    rank, size = hvd.rank(), hvd.size()
    everyone = torch.arange(size * size, dtype=torch.float32).reshape(size, size)
    expected = {
        _native.ALLREDUCE: everyone.sum(0),
        _native.ALLGATHER: everyone.ravel(),
        _native.BROADCAST: everyone[1],
        _native.ALLTOALL: everyone[:, rank],
        _native.REDUCESCATTER: everyone.sum(0)[rank : rank + 1],
    }
    operands = [torch.zeros(size) for _ in range(2)]
    values = [everyone[rank], -everyone[rank]]
    results = {kind: [result.new_zeros(result.shape) for _ in operands] for kind, result in expected.items()}
    with stalled_stream() as stream:
        xla = FakeXla(stream.cuda_stream)
        for operand, value in zip(operands, values):
            operand.copy_(value)
        for kind, pair in results.items():
            assert xla.call("hvdcpp_collective", operands, pair, kind=kind, root=1), xla.errors
    for kind, (first, second) in results.items():
        assert first.tolist() == (-second).tolist() == expected[kind].tolist()


@on_ranks
def test_the_replica_check_reads_weights_from_the_gpu():
    weights = [torch.ones(3), torch.full([3], float(hvd.rank()))]
    xla = FakeXla(torch.cuda.Stream().cuda_stream)
    passed = [xla.call("hvdcpp_check_replicas", weights, [], name="m", labels="same\nown") for _ in range(2)]
    assert passed == [True, False]
    assert "weights differ before step 2, in 'own'" in xla.errors[0]
