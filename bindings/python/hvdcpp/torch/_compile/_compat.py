"""The private names of torch's compiler and of torch.func, under the rules of `hvdcpp.torch._compat`."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from hvdcpp.torch._compat import _find, _require

_Function = TypeVar("_Function", bound=Callable[..., Any])
Backend = Callable[[GraphModule, Sequence[Any]], Any]

# Operators

# Whether the caller runs under a transform of torch.func.
is_transforming: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", bool)
# A kernel for this key runs before any transform has seen the call.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
below_autograd = _require("torch:_C._AutoDispatchBelowAutograd")
# Older compilers cannot keep operators in order, least of all in backward.
CAN_ORDER_OPERATORS = hasattr(torch.library, "_register_effectful_op")


def keep_in_order(library: Any, name: str) -> None:
    """The compiler then neither drops, merges, repeats nor reorders the calls of such operators."""
    if CAN_ORDER_OPERATORS:
        library._register_effectful_op(name, _find("torch._library.effects:EffectType", None).ORDERED)


# Frames. Dynamo traces all Python that runs below a compiled function, even if C++ has called it.

_eval_frame = _find("torch:_C._dynamo.eval_frame", None)
# Sets what this thread calls for each new frame, where None turns Dynamo off, and returns the last setting.
set_frame_callback: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)
CAN_SKIP_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")
# The oldest Dynamo crashes on a property of a pybind11 class, which `rank()` and its like read.
CAN_TRACE_NATIVE_PROPERTIES = torch.__version__ >= "2.5"


def skip_code(code: CodeType, with_callees: bool) -> None:
    """Dynamo then runs this code, and the functions defined in it, as written. Old versions trace callees."""
    if CAN_SKIP_CALLEES:
        action = _eval_frame._FrameAction
        strategy = _eval_frame._FrameExecStrategy(
            action.SKIP, action.SKIP if with_callees else action.DEFAULT
        )
        _eval_frame.set_code_exec_strategy(code, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            skip_code(constant, with_callees)


def skip_function(function: _Function, with_callees: bool = False) -> _Function:
    """A decorator. A compiled caller breaks its graph at this function, which runs as written."""
    vars(function)["_torchdynamo_disable"] = True
    skip_code(function.__code__, with_callees)
    return function


def without_dynamo(function: _Function) -> _Function:
    """A decorator like `torch.compiler.disable`, which never imports Dynamo and costs less for each call."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        callback = set_frame_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_frame_callback(callback)

    return skip_function(cast(_Function, call))


# Graphs. These may be called only once Dynamo has been imported.


def wrap_backends(wrap: Callable[[Backend, Sequence[Any]], Backend]) -> bool:
    """From now on Dynamo compiles each graph with `wrap(backend, sources)`. False if this torch cannot.

    `sources` say where the graph's inputs come from, for `guard_on`.
    """
    output_graph = _find("torch._dynamo.output_graph:OutputGraph", None)
    call = getattr(output_graph, "call_user_compiler", None)
    if call is None:
        return False

    @functools.wraps(call)
    def call_user_compiler(self: Any, *args: Any, **kwargs: Any) -> Any:
        backend = self.compiler_fn
        # A graph that is exported or saved must stay in one piece.
        if not self.export and getattr(self, "package", None) is None and _may_split():
            self.compiler_fn = wrap(backend, [argument.source for argument in self.graphargs])
            # Dynamo's errors name the backend.
            vars(self.compiler_fn)["__name__"] = getattr(backend, "__name__", repr(backend))
        try:
            return call(self, *args, **kwargs)
        finally:
            self.compiler_fn = backend

    output_graph.call_user_compiler = call_user_compiler
    return True


def _may_split() -> bool:
    return _find("torch._dynamo.config:optimize_ddp", True) not in (False, "no_optimization")


def guard_on(source: Any, condition: Callable[[Any], bool], text: str) -> None:
    """The graph that is being compiled is used only while `condition` holds for that input."""

    def hvdcpp_guard(builder: Any, guard: Any) -> None:
        add = builder.get_guard_manager(guard).add_lambda_guard
        try:
            add(condition, [text], None)
        except TypeError:  # Older versions take no stack.
            add(condition, [text])

    if source is not None and _find("torch._dynamo.config:enable_cpp_guard_manager", True):
        _require("torch._dynamo.guards:install_guard")(source.make_guard(hvdcpp_guard))


def compiled_code() -> Iterator[tuple[CodeType, str]]:
    """The code for which Dynamo has cached graphs, each with the text of their guards."""
    entries_of = _find("torch._dynamo.eval_frame:_debug_get_cache_entry_list", lambda _: ())
    for reference in list(_find("torch._dynamo.convert_frame:input_codes.seen", ())):
        if (code := reference()) is not None:
            guards = (
                getattr(e, "guard_manager", None) or getattr(e, "check_fn", "") for e in entries_of(code)
            )
            yield code, "".join(map(str, guards))


def guard_text_of(parameter: Tensor) -> str:
    """What the guards of a graph say about a trainable input of this shape."""
    return f"requires_grad=True, size={list(parameter.shape)}"


forget_graphs_of: Callable[[CodeType], object] = getattr(_eval_frame, "reset_code", lambda _: None)


def is_meant_for_dynamo(error: Exception) -> bool:
    """A backend raises these to have the frame traced again, or not at all."""
    return isinstance(error, _find("torch._dynamo.exc:TorchDynamoException", ()))


ENTER_AUTOCAST = _find("torch.amp:_enter_autocast", None)
EXIT_AUTOCAST = _find("torch.amp:_exit_autocast", None)
SET_GRAD_ENABLED = _find("torch:_C._set_grad_enabled", None)
LOG_API_USAGE = _find("torch:_C._log_api_usage_once", None)


def is_plain_fake(value: object) -> bool:
    """Whether it stands for an ordinary tensor, and not for a subclass or one inside a transform."""
    return isinstance(value, _find("torch._subclasses.fake_tensor:FakeTensor", ()))


def depends_on_data(value: object) -> bool:
    """Whether a size of this fake value is known only once the graph runs."""
    return bool(_require("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols")(value))


def compile_pieces(whole: GraphModule, split: GraphModule, backend: Backend, inputs: Sequence[Any]) -> None:
    """Replaces each piece of `split` by what `backend` makes of it, as Dynamo does for DDP."""
    ddp = importlib.import_module("torch._dynamo.backends.distributed")
    for name in ("propagate_dynamo_source", "propagate_metadata"):
        getattr(ddp, name, lambda *_: None)(whole, split)
    outer = torch._guards.TracingContext.get()

    class Compiler(ddp.SubmodCompiler):  # type: ignore[name-defined, misc]
        def run_node(self, node: Any) -> Any:
            # A backward graph is compiled later, from what its forward graph has left in the context. With
            # one context for all, torch would rely on every piece being reached, and in reverse order.
            context = copy.copy(outer)
            if hasattr(ddp, "DDPOptimizerContext"):
                context.ddp_optimizer_ctx = ddp.DDPOptimizerContext()
            with torch._guards.tracing(context):
                return super().run_node(node)

    hooks_off = _find(
        "torch._dynamo.utils:_disable_saved_tensors_hooks_during_tracing", contextlib.nullcontext
    )
    # The tokens that keep operators in order must stay inside a piece, as Inductor has them. With other
    # backends, torch would take them for the piece's first results when it compiles the next.
    tokens_inside = _require("torch._functorch.config:patch")(unlift_effect_tokens=True)
    with torch._guards.tracing(copy.copy(outer)), hooks_off(), tokens_inside:
        Compiler(split, backend, outer.fake_mode).run(*inputs)
    split.recompile()


# Compiled autograd


def is_autograd_compiled() -> bool:
    """Whether a backward pass that begins now runs under compiled autograd."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
