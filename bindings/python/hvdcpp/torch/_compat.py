"""The private names of torch that hvdcpp uses, and what differs between torch's versions.

Importing this file never fails because torch has renamed something. A name that only saves time gives way to
a public one. Any other raises when it is first needed. Those of the compiler are in _compile/_compat.py. Only
the torch.distributed backend, which is imported when a process group asks for it, has private names of its
own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.utils import dlpack
from torch.utils.hooks import RemovableHandle

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


def _require(name: str) -> Any:
    """The function with that name, or one that raises."""

    def missing(*_: object) -> None:
        raise RuntimeError(
            f"hvdcpp needs {name.replace(':', '.')}, which torch {torch.__version__} does not have. Upgrade "
            "hvdcpp, or install an earlier torch."
        )

    return _find(name, missing)


# Tensors

# For a capsule, the public function calls the private one, after checks that double the cost.
from_dlpack: Callable[[Any], Tensor] = _find("torch:_C._from_dlpack", dlpack.from_dlpack)
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
is_view: Callable[[Tensor], bool] = _require("torch:Tensor._is_view")
# Unlike the public methods, these two work on a sparse tensor that is not coalesced.
sparse_indices: Callable[[Tensor], Tensor] = _require("torch:Tensor._indices")
sparse_values: Callable[[Tensor], Tensor] = _require("torch:Tensor._values")


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor itself, or the values of a sparse one."""
    return sparse_values(tensor) if tensor.is_sparse else tensor


_mark_one = _find("torch:_C._increment_version", increment_version)


def _mark_each_written(tensors: Sequence[Tensor]) -> None:
    list(map(_mark_one, itertools.filterfalse(Tensor.is_inference, tensors)))


def _quickest_way_to_mark() -> Callable[[Sequence[Tensor]], None]:
    """Newer versions of torch mark a whole sequence of tensors in one native call."""
    try:
        with torch.inference_mode():
            torch._C._increment_version([torch.empty(0, device="cpu")])
    except (AttributeError, TypeError, RuntimeError):
        return _mark_each_written
    return torch._C._increment_version


# Raises the version counters, since autograd does not see a write through a pointer.
mark_written = _quickest_way_to_mark()


def storage_ids(tensors: Iterable[Tensor]) -> Iterator[int]:
    return map(operator.attrgetter("_cdata"), map(Tensor.untyped_storage, tensors))


_count_users = _require("torch:_C._storage_Use_Count")
# Where torch has it, this spares each fresh gradient a Python object for its storage.
_address_of_storage = _find("torch:_C._storage_address", None)


@functools.cache
def _count_for_one_user() -> int:
    """Versions of torch differ in what they count besides the tensor itself."""
    probe = torch.empty(1, device="cpu")
    count: int = _count_users(*storage_ids([probe]))
    return count


def count_tensors_on(storage: int) -> int:
    """`storage` is one of the `storage_ids` of tensors that are still alive."""
    count: int = _count_users(storage) - _count_for_one_user() + 1
    return count


def each_shares_memory(tensors: Collection[Tensor]) -> Iterable[bool]:
    """For each, whether another tensor uses the same storage."""
    if _address_of_storage is not None and set(map(_count_users, map(_address_of_storage, tensors))) <= {1}:
        return [False] * len(tensors)
    return map(_count_for_one_user().__lt__, map(_count_users, storage_ids(tensors)))


def shares_memory(tensor: Tensor) -> bool:
    return any(each_shares_memory([tensor]))


_count_references = _require("torch:Tensor._use_count")


def any_has_second_owner(gradients: Iterable[Tensor]) -> bool:
    """Whether more than a parameter and the Python object refer to one of these very tensors."""
    return max(map(_count_references, gradients), default=0) > 2


# Exchanges two storages' memory, its ownership, and whether they can be resized. Older versions lack it.
swap_memory: Callable[[UntypedStorage, UntypedStorage], object] = _require(
    "torch:UntypedStorage._swap_data_ptr_"
)
CAN_SWAP_MEMORY = hasattr(UntypedStorage, "_swap_data_ptr_")
_storage_from_pointer = _require("torch:_C._construct_storage_from_data_pointer")
_CPU = torch.device("cpu")


def borrowing_storage(storage: UntypedStorage) -> UntypedStorage:
    """A storage over the same host memory, which neither owns it nor can be resized."""
    borrower: UntypedStorage = _storage_from_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return borrower


# CUDA


def _current_stream(gpu: int) -> int:
    stream: int = torch.cuda.current_stream(gpu).cuda_stream
    return stream


# Every gradient's hook asks for the stream, and the private function is many times quicker.
current_stream: Callable[[int], int] = _find("torch:_C._cuda_getCurrentRawStream", _current_stream)
# Calls a function once torch has initialised CUDA, which it may never do.
call_with_cuda: Callable[[Callable[[], None]], None] = _find("torch.cuda:_lazy_call", lambda _: None)
# Takes over tensors that torch's C interface has made. The function for a single one leaks it.
tensors_from_handles: Callable[[list[Any]], list[Tensor]] | None = _find(
    "torch:_C._aoti.alloc_tensors_by_stealing_from_void_ptrs", None
)
# These threads run backward for a GPU while the thread that called backward() waits for them.
AUTOGRAD_THREAD_PREFIX = "pt_autograd"

# Autograd

# The node that backward is running; None outside a node.
current_autograd_node: Callable[[], Any] = _require("torch:_C._current_autograd_node")
# Has the function called when the graph that backward is running ends.
call_at_end_of_graph: Callable[[Callable[[], object]], None] = _require(
    "torch:autograd.Variable._execution_engine.queue_callback"
)
_current_graph_task_id = _require("torch:_C._current_graph_task_id")


def is_in_backward() -> bool:
    return bool(_current_graph_task_id() != -1)


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """What has been registered on it, to run before or after its gradient is accumulated."""
    tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    return [hook for table in tables if table for hook in table.values()]


def call_before_backward(
    callback: Callable[[Sequence[Any]], contextlib.AbstractContextManager[object]],
    around_grad: Callable[[], contextlib.AbstractContextManager[object]],
    decorate: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> bool:
    """Runs every `backward()` from now on inside the context that `callback` makes of its roots.

    Every `autograd.grad()` runs inside `around_grad()`. torch has no hook for the start of a pass, so this
    wraps the function that enters its engine. It returns False if torch has no such function.
    """
    run = _find("torch.autograd.graph:_engine_run_backward", None)
    if run is None:
        return False

    @decorate
    @functools.wraps(run)
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        with callback(roots) if kwargs.get("accumulate_grad") else around_grad():
            return run(roots, *args, **kwargs)

    for module in (torch.autograd, torch.autograd.graph):
        vars(module)["_engine_run_backward"] = run_backward
    return True


def reattach_hooks(parameter: Tensor) -> None:
    """Makes the hooks of a swapped tensor fire again: assigning their tables tells autograd of them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        setattr(parameter, name, getattr(parameter, name))


def is_last_gradient_hook(parameter: Tensor, hook: RemovableHandle) -> bool:
    hooks: dict[int, object] = parameter._post_accumulate_grad_hooks or {}
    return max(hooks) == hook.id


# Optimizers


def skip_step_hooks(step: Callable[..., Any]) -> None:
    """Keeps torch from wrapping this `step` method in the one that runs the user's step hooks."""
    step.hooked = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: Optimizer, plain_class: type[Optimizer]) -> bool:
    """Whether the plain `step` runs hooks. It does not if the class has never called `Optimizer.__init__`."""
    hooks = vars(optimizer).get("_optimizer_step_pre_hooks")
    return isinstance(hooks, OrderedDict) and getattr(plain_class.step, "hooked", False)


def step_without_hooks(plain_class: type[Optimizer]) -> Callable[[Optimizer], object] | None:
    """The class's own `step`, which torch has wrapped. None if someone else has wrapped it again."""
    step = getattr(plain_class.step, "__wrapped__", None)
    return step if getattr(plain_class.step, "hooked", False) and not hasattr(step, "hooked") else None


def is_hook_table(attribute: str) -> bool:
    """Whether an optimizer keeps the user's hooks in the attribute of this name."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Runs compiled functions as they were written, from torch 2.6 on."""
    stance: Any = _find("torch.compiler:set_stance", contextlib.nullcontext)
    return cast("contextlib.AbstractContextManager[object]", stance("force_eager"))


def run_post_hook_first(optimizer: Optimizer, hook: RemovableHandle) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(hook.id, last=False)


_UNSCALES_IN_STEP = "_step_supports_amp_scaling"


def unscaling_in_step(optimizer_class: _Class) -> _Class:
    """A class decorator. A GradScaler then always calls `step`, and sets `grad_scale` and `found_inf`."""
    setattr(optimizer_class, _UNSCALES_IN_STEP, True)
    return optimizer_class


def unscales_in_step(optimizer: Optimizer, plain_class: type) -> bool:
    """Whether the plain `step` takes care of a GradScaler's scale and overflows itself."""
    flag = _UNSCALES_IN_STEP
    return bool(vars(optimizer).get(flag, getattr(plain_class, flag, False)))


# Modules

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.utils._python_dispatch import TorchDispatchMode

    BatchNormBase = _BatchNorm
    DispatchMode = TorchDispatchMode
else:
    BatchNormBase = nn.BatchNorm1d.__base__
    DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)

# In an older torch, a dispatch mode switches off what has been compiled.
CAN_WATCH_OPERATORS = hasattr(DispatchMode, "ignore_compile_internals")


def called_while_compiling(function: _Function) -> _Function:
    """A decorator. torch.compile then calls the function once, and leaves it out of the compiled code.

    The public `torch.compiler.assume_constant_result` does the same, but takes seconds to import Dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: _Function) -> _Function:
    """A decorator like `torch.compiler.disable`, which does not import Dynamo until the first call."""
    disabled: _Function = _find("torch:_disable_dynamo", torch.compiler.disable)(function)
    return disabled


def is_foreach_operator(operator: Any) -> bool:
    """Whether it works on lists of tensors, entry by entry."""
    return bool(operator.__name__.startswith("_foreach_"))


def is_extra_state(key: str) -> bool:
    """Whether this entry of a `state_dict()` comes from a module's `get_extra_state`."""
    return key.endswith("_extra_state")


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own buffers that are part of its `state_dict()`."""
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            yield name, buffer


def allow_in_checkpoints(classes: Sequence[tuple[Any, str]]) -> None:
    """Lets `torch.load(weights_only=True)` find these classes under these names, from torch 2.6 on."""
    if torch.__version__ >= "2.6":
        torch.serialization.add_safe_globals(list(classes))


# torch.distributed


def c10d_backend() -> Any:
    """The base class of torch.distributed's backends, or None."""
    return _find("torch:_C._distributed_c10d.Backend", None)
