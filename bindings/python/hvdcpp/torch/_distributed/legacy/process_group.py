"""The backend as a subclass of ProcessGroup, which takes the place of torch's own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ProcessGroup, distributed_c10d

from hvdcpp.torch._distributed import DEVICES, NAME
from hvdcpp.torch._distributed.collectives import Collectives
from hvdcpp.torch._distributed.communicator import Communicator
from hvdcpp.torch._distributed.legacy import operators
from hvdcpp.torch._distributed.work import Work

_C10D_GLOBALS = vars(distributed_c10d)
# This function came with the version in which C++ keeps a Python Work alive.
_CPP_HOLDS_WORK = hasattr(c10d, "_get_work_registry_size")

# C++ may hold a group after Python has dropped it, and would then find none of its methods.
_all_groups: list[HvdcppProcessGroup] = []


def _method(name: str, target: str, arguments: int, options_class: Any, takes_lists: bool = True) -> Any:
    """ProcessGroup's method `name`, which calls the method `target` of Collectives if it can.

    It leaves other overloads, tensor subclasses and the devices of other backends to ProcessGroup's own.
    """
    call = getattr(Collectives, target)
    option_types = [] if options_class is None else [options_class]

    def method(self: HvdcppProcessGroup, *args: Any, **kwargs: Any) -> Any:
        options = [*args[arguments:], *kwargs.values()]
        if not options:
            options = [kind() for kind in option_types]
        is_usual = (
            len(args) >= arguments
            and list(map(type, options)) == option_types
            and not (takes_lists and any(isinstance(arg, Tensor) for arg in args))
        )
        if is_usual and self._can_take(args[:arguments], options):
            caller = sys._getframe().f_back
            if caller is not None and caller.f_globals is _C10D_GLOBALS:
                if options:
                    options = [_with_async_flag(options[0], caller.f_locals.get("async_op"))]
                return call(self.collectives, *args[:arguments], *options)
            work = call(self.collectives, *args[:arguments], *options)
            if isinstance(work, Work) and not _CPP_HOLDS_WORK:
                work.hold_for_cpp(waits=len(args[0]) if name.endswith("coalesced") else 1)
            return work
        if any(
            tensor.device.type in self.hvdcpp_devices for tensor in _tensors_in([*args, *kwargs.values()])
        ):
            operators.install()
        with operators.reducing_as_in(options):
            return getattr(ProcessGroup, name)(self, *args, **kwargs)

    # pybind11 calls the base class, and not the override again, only from a function of the same name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    return method


def _with_async_flag(options: Any, async_op: object) -> Any:
    """The oldest torch leaves the flag of most calls unset, so it comes from the calling function."""
    if not isinstance(async_op, bool) or getattr(options, "asyncOp", None) is async_op:
        return options
    return SimpleNamespace(
        asyncOp=async_op,
        timeout=options.timeout,
        reduceOp=getattr(options, "reduceOp", None),
        rootRank=getattr(options, "rootRank", None),
    )


def _is_plain(tensor: Tensor) -> bool:
    """Whether the dispatcher would pass it on as it is."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_conj() or tensor.is_neg())


def _tensors_in(items: Iterable[Any]) -> Iterable[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (list, tuple)):
            yield from _tensors_in(item)


class HvdcppProcessGroup(ProcessGroup):
    # `_get_backend` gives the group itself, so torch asks it what it would ask a Backend.
    supports_splitting = supports_coalescing = False

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.collectives = Collectives(communicator)
        self.hvdcpp_devices = set(DEVICES)
        self._name = self._description = ""
        _all_groups.append(self)
        # The kernels see the calls of all groups, so where NCCL may run they wait until they are needed.
        if not torch.cuda.device_count():
            operators.install()

    allreduce = _method("allreduce", "allreduce", 1, c10d.AllreduceOptions)
    allreduce_coalesced = _method(
        "allreduce_coalesced", "allreduce_coalesced", 1, c10d.AllreduceCoalescedOptions
    )
    reduce = _method("reduce", "reduce", 1, c10d.ReduceOptions)
    broadcast = _method("broadcast", "broadcast", 1, c10d.BroadcastOptions)
    allgather = _method("allgather", "allgather", 2, c10d.AllgatherOptions)
    allgather_coalesced = _method("allgather_coalesced", "allgather_coalesced", 2, c10d.AllgatherOptions)
    reduce_scatter = _method("reduce_scatter", "reduce_scatter", 2, c10d.ReduceScatterOptions)
    gather = _method("gather", "gather", 2, c10d.GatherOptions)
    scatter = _method("scatter", "scatter", 2, c10d.ScatterOptions)
    alltoall = _method("alltoall", "alltoall", 2, c10d.AllToAllOptions)
    send = _method("send", "send", 3, None)
    recv = _method("recv", "recv", 3, None)
    recv_anysource = _method("recv_anysource", "recv_anysource", 2, None)
    barrier = _method("barrier", "barrier", 0, c10d.BarrierOptions)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        if "cpu" not in self.hvdcpp_devices:
            super().monitored_barrier(timeout, wait_all_ranks)  # type: ignore[misc]
            return
        options = c10d.BarrierOptions()
        if timeout is not None:
            options.timeout = timeout
        self.collectives.monitored_barrier(options, wait_all_ranks)

    def _can_take(self, args: Iterable[Any], options: list[Any]) -> bool:
        if options and isinstance(options[0], c10d.BarrierOptions):
            device = options[0].device
            return device is None or device.type in self.hvdcpp_devices
        return all(
            _is_plain(tensor) and ("cpu" if tensor.is_cpu else tensor.device.type) in self.hvdcpp_devices
            for tensor in _tensors_in(args)
        )

    def set_timeout(self, timeout: timedelta) -> None:
        self.collectives.set_timeout(timeout)
        self._on_other_backends("set_timeout", timeout)

    def shutdown(self) -> None:
        self.collectives.shutdown()
        self._on_other_backends("shutdown")

    def abort(self) -> None:
        self.collectives.abort()
        self._on_other_backends("abort")

    def _on_other_backends(self, name: str, *args: object) -> None:
        for device in super()._device_types:
            method: Callable[..., None] | None = getattr(super()._get_backend(device), name, None)
            if method is not None:
                method(*args)

    # ProcessGroup keeps the following in its backends, and this group may have none.

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type in self.hvdcpp_devices else super()._get_backend(device)

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, sorted(self.hvdcpp_devices)), *super()._device_types]

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives._get_sequence_number_for_group()

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> Any:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


# These methods have had two names. Each torch gets those that it knows.
for _target, _old_name, _arguments, _options_class in [
    ("all_gather_single", "_allgather_base", 2, c10d.AllgatherOptions),
    ("all_gather_single_coalesced", "allgather_into_tensor_coalesced", 2, c10d.AllgatherOptions),
    ("reduce_scatter_single", "_reduce_scatter_base", 2, c10d.ReduceScatterOptions),
    ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", 2, c10d.ReduceScatterOptions),
    ("all_to_all_single", "alltoall_base", 4, c10d.AllToAllOptions),
    ("gather_single", "gather_into_tensor", 2, c10d.GatherOptions),
]:
    for _name in filter(lambda name: hasattr(ProcessGroup, name), (_target, _old_name)):
        setattr(HvdcppProcessGroup, _name, _method(_name, _target, _arguments, _options_class, False))
