"""The methods of a c10d backend, under the newest torch's names.

Version counters change as on Gloo, which raises them wherever it writes a result with `copy_` or `div_`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hvdcpp._native import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    ANY_SOURCE,
    BARRIER,
    BROADCAST,
    GATHER,
    RECEIVE,
    REDUCE,
    REDUCESCATTER,
    SCATTER,
    SEND,
)
from hvdcpp.torch._compat import mark_written
from hvdcpp.torch._distributed.communicator import Communicator
from hvdcpp.torch._distributed.errors import InvalidCallError
from hvdcpp.torch._distributed.monitored_barrier import monitored_barrier
from hvdcpp.torch._distributed.reductions import AVERAGE, read_reduction
from hvdcpp.torch._distributed.sparse import allreduce_sparse

Tensors = Sequence[Tensor]

_C10D_GLOBALS = vars(dist.distributed_c10d)


def _is_called_by(name: str) -> bool:
    """Whether a method was reached through this function of torch's, directly or by way of two others.

    No flag tells a backend that a send or a receive is blocking.
    """
    frame = sys._getframe(1).f_back
    for _ in range(3):
        if frame is None:
            break
        if frame.f_globals is _C10D_GLOBALS and frame.f_code.co_name == name:
            return True
        frame = frame.f_back
    return False


def _only(call: str, items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidCallError(
            f"{call} takes one tensor for each process, not {len(items)}. Make a call for each tensor, or "
            "use a coalesced form."
        )
    return items[0]


def _element_counts(which: str, tensor: Tensor, rows: Sequence[int], size: int) -> list[int] | None:
    """The splits of an all-to-all in elements, or None if they are equal."""
    length = len(tensor) if tensor.dim() else 1
    if not rows and length % size == 0:
        return None
    if len(rows) != size or min(rows) < 0 or sum(rows) != length:
        raise InvalidCallError(
            f"all_to_all_single: the {which}'s {length} rows cannot be split {list(rows) or 'equally'} among "
            f"{size} ranks. Pass {which}_split_sizes with a count for each rank, which add up to the rows."
        )
    width = math.prod(tensor.shape[1:])
    return [count * width for count in rows]


class Collectives:
    """Each call returns a Work, which is already finished if the options ask for a blocking call."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def _one_for_each_rank(self, call: str, parts: Tensors) -> Tensors:
        if len(parts) != self._communicator.size:
            raise InvalidCallError(
                f"{call}: the list has {len(parts)} tensors. Pass one for each of the group's "
                f"{self._communicator.size} ranks."
            )
        return parts

    def allreduce(self, tensors: Tensors, options: Any) -> Any:
        if _only("all_reduce", tensors).is_sparse:
            return allreduce_sparse(self._communicator, tensors[0], options)
        op, inputs = read_reduction(options.reduceOp, tensors)
        if op == AVERAGE:
            mark_written(tensors)
        return self._communicator.collective(
            ALLREDUCE, inputs, () if inputs is tensors else tensors, options, op
        )

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Any:
        op, inputs = read_reduction(options.reduceOp, tensors)
        mark_written(tensors)
        return self._communicator.collective(
            ALLREDUCE, inputs, () if inputs is tensors else tensors, options, op
        )

    def reduce(self, tensors: Tensors, options: Any) -> Any:
        op, inputs = read_reduction(options.reduceOp, [_only("reduce", tensors)])
        if op == AVERAGE and options.rootRank == self._communicator.rank:
            mark_written(tensors)
        outputs = () if inputs[0] is tensors[0] else tensors
        return self._communicator.collective(REDUCE, inputs, outputs, options, op, options.rootRank)

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        _only("broadcast", tensors)
        return self._communicator.collective(BROADCAST, tensors, (), options, root=options.rootRank)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        parts = self._one_for_each_rank("all_gather", _only("all_gather", outputs))
        mark_written(parts)
        return self._communicator.collective(ALLGATHER, [_only("all_gather", inputs)], parts, options)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        """`outputs[rank][i]` receives that rank's `inputs[i]`."""
        if [len(parts) for parts in outputs] != [len(inputs)] * self._communicator.size:
            raise InvalidCallError(
                f"all_gather_coalesced: pass a list of {len(inputs)} outputs, one for each input, for each "
                f"of the group's {self._communicator.size} ranks."
            )
        parts = [part for same_input in zip(*outputs) for part in same_input]
        mark_written(parts)
        return self._communicator.collective(ALLGATHER, inputs, parts, options, results=list(outputs))

    def all_gather_single(self, output: Tensor, tensor: Tensor, options: Any) -> Any:
        return self.all_gather_single_coalesced([output], [tensor], options)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        _check_pairs("all_gather_into_tensor", outputs, inputs)
        mark_written(list(outputs) * self._communicator.size)
        return self._communicator.collective(ALLGATHER, inputs, outputs, options)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        _check_pairs("reduce_scatter", outputs, inputs)
        parts = [part for parts in inputs for part in self._one_for_each_rank("reduce_scatter", parts)]
        return self._reduce_scatter(outputs, parts, options)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, options: Any) -> Any:
        return self._reduce_scatter([output], [tensor], options)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        _check_pairs("reduce_scatter_tensor", outputs, inputs)
        return self._reduce_scatter(outputs, inputs, options)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        op, inputs = read_reduction(options.reduceOp, inputs)
        mark_written(outputs)
        return self._communicator.collective(REDUCESCATTER, inputs, outputs, options, op)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        is_root = options.rootRank == self._communicator.rank
        parts = self._one_for_each_rank("gather", _only("gather", outputs)) if is_root else []
        return self._gather(parts, _only("gather", inputs), options)

    def gather_single(self, output: Tensor, tensor: Tensor, options: Any) -> Any:
        return self._gather([output] if options.rootRank == self._communicator.rank else [], tensor, options)

    def _gather(self, outputs: Tensors, tensor: Tensor, options: Any) -> Any:
        mark_written(outputs)
        return self._communicator.collective(
            GATHER, [tensor], outputs, options, root=options.rootRank, results=list(outputs)
        )

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        root = options.rootRank
        is_root = root == self._communicator.rank
        parts = self._one_for_each_rank("scatter", _only("scatter", inputs)) if is_root else []
        return self._communicator.collective(SCATTER, parts, [_only("scatter", outputs)], options, root=root)

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        for parts in (outputs, inputs):
            self._one_for_each_rank("all_to_all", parts)
        mark_written(outputs)
        return self._communicator.collective(ALLTOALL, inputs, outputs, options)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], options: Any
    ) -> Any:
        size = self._communicator.size
        return self._communicator.collective(
            ALLTOALL,
            [tensor],
            [output],
            options,
            splits=_element_counts("input", tensor, input_rows, size),
            received_splits=_element_counts("output", output, output_rows, size),
        )

    def barrier(self, options: Any) -> Any:
        return self._communicator.collective(BARRIER, (), (), options)

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        monitored_barrier(self._communicator, options.timeout, wait_all_ranks)

    def send(self, tensors: Tensors, destination: int, tag: int) -> Any:
        blocks = _is_called_by("send")
        return self._communicator.send_or_receive(SEND, _only("send", tensors), destination, tag, blocks)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Any:
        if source < 0:
            raise InvalidCallError(f"recv: there is no rank {source}. Leave out src to receive from any.")
        blocks = _is_called_by("recv")
        return self._communicator.send_or_receive(RECEIVE, _only("recv", tensors), source, tag, blocks)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._communicator.send_or_receive(RECEIVE, _only("recv", tensors), ANY_SOURCE, tag, False)

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it among the ranks, so sends and receives do not count."""
        return self._communicator.collectives_called

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(timeout)

    def shutdown(self) -> None:
        self._communicator.drain()
        self._communicator.close()

    def abort(self) -> None:
        self._communicator.close()


def _check_pairs(call: str, outputs: Sequence[object], inputs: Sequence[object]) -> None:
    if len(outputs) != len(inputs):
        raise InvalidCallError(f"{call}: there are {len(inputs)} inputs but {len(outputs)} outputs.")
