"""Every private name of JAX that the adapter uses. They all serve to keep collectives in program order.

JAX threads a token through the operations that have an ordered effect, within a program and from one program
to the next. It has no public way to declare such an effect.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, dispatch, effects
from jax._src.interpreters import mlir, pxla
from jax._src.lax.control_flow import loops

from hvdcpp.jax._errors import translate


class _Communication(effects.Effect):
    def __repr__(self) -> str:
        return "hvdcpp"


COMMUNICATION = _Communication()

for _name in ("ordered", "lowerable", "control_flow_allowed", "custom_derivatives_allowed", "remat_allowed"):
    getattr(effects, f"{_name}_effects").add_type(_Communication)
# Differentiation must keep a call whose result this rank does not use, since another rank may use its own.
effects.partial_eval_kept_effects.add_type(_Communication)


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
    execute = pxla.ExecuteReplicated.__call__

    @functools.wraps(execute)
    def execute_and_wait(program: Any, *arguments: Any) -> Any:
        if COMMUNICATION not in program.ordered_effects:
            return execute(program, *arguments)
        tokens = dispatch.runtime_tokens
        try:
            results = execute(program, *arguments)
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
    def hoist_unless_collective(body: Any, constants: Any, residuals: int) -> Any:
        if COMMUNICATION in body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals)

    loops._scan_known_hoisting = hoist_unless_collective


_wait_for_programs()
if hasattr(loops, "_scan_known_hoisting"):  # Later versions move nothing.
    _keep_collectives_in_loops()
