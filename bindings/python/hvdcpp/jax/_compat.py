"""Every private name of JAX that the adapter uses. They all serve to keep collectives in program order.

JAX threads a token through the operations that have an ordered effect, within a program and from one program
to the next. It has no public way to declare such an effect.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hvdcpp.jax._errors import translate


@contextlib.contextmanager
def _using_internals() -> Iterator[None]:
    """Says what to do when a later JAX has moved or changed what this file relies on."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"hvdcpp.jax does not work with jax {jax.__version__}, whose internals have changed ({error}). "
            "Upgrade hvdcpp, or run: pip install 'jax<=0.12.2'"
        ) from error


with _using_internals():
    from jax._src import core, dispatch, effects
    from jax._src.effects import Effect
    from jax._src.interpreters import mlir, partial_eval, pxla
    from jax._src.lax.control_flow import loops


class _Communication(Effect):
    def __repr__(self) -> str:
        return "hvdcpp"

    def __reduce__(self) -> str:
        """A program that is loaded from a pickle must take its place in the same order."""
        return "COMMUNICATION"


COMMUNICATION = _Communication()


def _declare_effect() -> None:
    for name in (
        "ordered",
        "lowerable",
        "control_flow_allowed",
        "custom_derivatives_allowed",
        "remat_allowed",
    ):
        getattr(effects, f"{name}_effects").add_type(_Communication)
    # Differentiation must keep a call whose result this rank does not use, since another may use its own.
    effects.partial_eval_kept_effects.add_type(_Communication)


@_using_internals()
def ordered_custom_call(
    ctx: Any, target: str, operands: Sequence[Any], attributes: dict[str, Any], in_place: bool = False
) -> Sequence[Any]:
    """Lowers to a custom call that runs after all earlier ones. `in_place` lets it overwrite its operands."""
    aliases = {i + 1: i + 1 for i in range(len(operands))} if in_place else {}
    lower = jax.ffi.ffi_lowering(target, has_side_effect=True, operand_output_aliases=aliases)
    with_token = ctx.replace(
        avals_in=[core.abstract_token, *ctx.avals_in], avals_out=[core.abstract_token, *ctx.avals_out]
    )
    # With one call open at a time, it is safe to block, and quicker than to complete a future.
    attributes = {**attributes, "blocking": np.int64(1)}
    token, *results = lower(with_token, ctx.tokens_in.get(COMMUNICATION), *operands, **attributes)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({COMMUNICATION: token})))
    return list(results)


def _wait_for_programs() -> None:
    """Makes a call of a program with collectives return only once it has run, on a CPU.

    Otherwise a later `join()` or `shutdown()` would overtake it. And a failed program's token would fail all
    later programs, or, if it were replaced, as many as each rank happened to have dispatched by then.
    On a GPU the collectives have been negotiated by the time that the program is queued.
    """
    # Read here, a name that is gone fails the import and not the programs of others.
    execute, _ = pxla.ExecuteReplicated.__call__, pxla.ExecuteReplicated.ordered_effects

    @functools.wraps(execute)
    def execute_and_wait(program: Any, *args: Any, **kwargs: Any) -> Any:
        if COMMUNICATION not in program.ordered_effects:
            return execute(program, *args, **kwargs)
        tokens = dispatch.runtime_tokens
        try:
            results = execute(program, *args, **kwargs)
            if program.backend.platform == "cpu":
                tokens.current_tokens.pop(COMMUNICATION).block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            tokens.clear()
            if (ours := translate(error)) is None:
                raise
            raise ours from None
        return results

    pxla.ExecuteReplicated.__call__ = execute_and_wait


def _keep_collectives_in_loops() -> None:
    """The gradient of a `scan` moves what is the same in each iteration out of the loop, even an effect.

    A collective whose operand changes on one rank alone would then run once on the others.
    """
    hoist = loops._scan_known_hoisting

    @functools.wraps(hoist)
    def hoist_unless_collective(body: Any, *args: Any, **kwargs: Any) -> Any:
        if COMMUNICATION not in body.effects:
            return hoist(body, *args, **kwargs)
        constants, residuals = args
        return body, constants, [False] * residuals, []

    loops._scan_known_hoisting = hoist_unless_collective


def _keep_collectives_in_checkpointed_loops() -> None:
    """Under `jax.checkpoint` another rule does the moving, in its one call of `partial_eval_jaxpr_nounits`.

    Loops with collectives get a copy of that rule, in which the part before the loop only passes values on.
    """

    def hoist_nothing(body: Any, varies: Sequence[bool], _: Any) -> tuple[Any, Any, list[bool], list[Any]]:
        fixed = [var for var, is_varying in zip(body.jaxpr.invars, varies) if not is_varying]
        identity = core.Jaxpr((), fixed, fixed, (), debug_info=body.jaxpr.debug_info.with_unknown_names())
        loop = partial_eval.move_binders_to_front(body, [not is_varying for is_varying in varies])
        return core.ClosedJaxpr(identity, ()), loop, [True] * len(body.out_avals), [var.aval for var in fixed]

    rules = partial_eval.partial_eval_jaxpr_custom_rules
    rule = rules[loops.scan_p]
    module = types.SimpleNamespace(**{**vars(partial_eval), "partial_eval_jaxpr_nounits": hoist_nothing})
    copy = types.FunctionType(rule.__code__, {**rule.__globals__, "pe": module})
    # The last argument is the loop's equation.
    rules[loops.scan_p] = lambda *args: (copy if COMMUNICATION in args[-1].effects else rule)(*args)


with _using_internals():
    _declare_effect()
    _wait_for_programs()
    if hasattr(loops, "_scan_known_hoisting"):  # Later versions move nothing.
        _keep_collectives_in_loops()
        _keep_collectives_in_checkpointed_loops()
