"""Takes a pytree apart into arrays that the runtime can send, and puts the results together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = frozenset(map(jnp.dtype, _FLOATS + _INTEGERS))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def can_send(leaf: Any) -> bool:
    """A model may keep a class such as `jnp.float32` among its leaves, and that has a dtype too."""
    return not isinstance(leaf, type) and getattr(leaf, "dtype", None) in _DTYPES


def _holds_nothing(leaf: Any) -> bool:
    """JAX gives an integer a gradient of the dtype float0, which has no bytes."""
    return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)


class Leaves:
    """The arrays of a pytree, for the collective that errors call `title`.

    Random keys travel as their bits, unless the collective `reduces`.
    """

    def __init__(self, tree: Any, title: str, reduces: bool = False) -> None:
        with_paths, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._given = [leaf for _, leaf in with_paths]
        self._sent = [i for i, leaf in enumerate(self._given) if not _holds_nothing(leaf)]
        self._title = title
        self.paths = [jax.tree_util.keystr(with_paths[i][0]) or "the array" for i in self._sent]
        self.arrays = [self._array(self._given[i], path, reduces) for i, path in zip(self._sent, self.paths)]

    def _array(self, leaf: Any, path: str, reduces: bool) -> Any:
        if is_key(leaf) and not reduces:
            return jax.random.key_data(leaf)
        try:
            array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise ValueError(
                f"{self._title}: {path} is of type {type(leaf).__name__}, which JAX cannot make an array of. "
                "Leave it out of the pytree, or send it with broadcast_object() or allgather_object()."
            ) from None
        if not can_send(array):
            raise ValueError(
                f"{self._title}: {path} has the dtype {array.dtype}. Cast it to bool, an integer of 8 bits "
                "or more, or a float of 16 bits or more."
            )
        return array

    def ranks(self) -> list[int]:
        """How many dimensions each array has, without the one that a key's bits add."""
        return [jnp.ndim(self._given[i]) for i in self._sent]

    def require_rows(self) -> None:
        for path, rank in zip(self.paths, self.ranks()):
            if rank == 0:
                raise ValueError(
                    f"{self._title}: {path} is a scalar, which has no first dimension to work along. "
                    "Reshape it to [1]."
                )

    def rebuild(self, results: Sequence[Any]) -> Any:
        leaves = list(self._given)
        for i, result in zip(self._sent, results):
            given = leaves[i]
            leaves[i] = (
                jax.random.wrap_key_data(result, impl=jax.random.key_impl(given)) if is_key(given) else result
            )
        return self._structure.unflatten(leaves)
