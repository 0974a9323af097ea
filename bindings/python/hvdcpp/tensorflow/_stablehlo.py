"""Writes the StableHLO text of a module that makes one custom call."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

_OTHER_TYPES = {"bool": "i1", "bfloat16": "bf16", "complex64": "complex<f32>", "complex128": "complex<f64>"}
_SCALAR = "tensor<i32>"


class Rows(NamedTuple):
    """A result has `(rows * times + plus) // over` rows, where its input has `rows`."""

    times: int = 1
    plus: int = 0
    over: int = 1


def _type_of(dtype: Any, shape: Sequence[int | None]) -> str:
    name = dtype.base_dtype.name
    element = _OTHER_TYPES.get(name) or name.replace("uint", "ui").replace("int", "i").replace("float", "f")
    return f"tensor<{''.join('?x' if size is None else f'{size}x' for size in shape)}{element}>"


def _attribute(value: object) -> str:
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:02X}" for byte in value.encode()) + '"'
    if isinstance(value, list):
        return f"array<i64: {', '.join(map(str, value))}>"
    if isinstance(value, float):
        return f"0x{struct.pack('>d', value).hex()} : f64"
    return f"{value} : i64"


class Module:
    """Its arguments are like `tensors`. XLA fills in unknown dimensions when it compiles.

    The last one is a scalar of no meaning, and so is the last result. They order the calls.
    """

    def __init__(self, tensors: list[Any]) -> None:
        if any(tensor.shape.rank is None for tensor in tensors):
            raise ValueError(
                "under jit_compile, hvdcpp must know how many dimensions a tensor has. Say so with "
                "tf.ensure_shape(tensor, [None, ...])."
            )
        self._tensors = tensors
        self._types = [_type_of(tensor.dtype, tensor.shape) for tensor in tensors]
        self._lines: list[str] = []
        self.result_dtypes: list[Any] = []
        self.result_shapes: list[list[int | None]] = []

    def _add(self, operation: str) -> str:
        value = f"%v{len(self._lines)}"
        self._lines.append(f"{value} = stablehlo.{operation}")
        return value

    def _shape_at_run_time(self, index: int, rows: Rows) -> str:
        sizes = []
        for axis in range(self._tensors[index].shape.rank):
            size = self._add(
                f"get_dimension_size %a{index}, dim = {axis} : ({self._types[index]}) -> {_SCALAR}"
            )
            for operation, number in zip(("multiply", "add", "divide"), rows if axis == 0 else ()):
                operand = self._add(f"constant dense<{number}> : {_SCALAR}")
                size = self._add(f"{operation} {size}, {operand} : {_SCALAR}")
            sizes.append(self._add(f"reshape {size} : ({_SCALAR}) -> tensor<1xi32>"))
        types = ", ".join(["tensor<1xi32>"] * len(sizes))
        if not sizes:
            return self._add("constant dense<> : tensor<0xi32>")
        return self._add(f"concatenate {', '.join(sizes)}, dim = 0 : ({types}) -> tensor<{len(sizes)}xi32>")

    def call(self, target: str, rows: Rows | None, **attributes: object) -> None:
        """Each argument gets a result with `rows`. With None, only the last one does."""
        operands = [f"%a{index}" for index in range(len(self._tensors))]
        types = list(self._types)
        attributes["ignored"] = 1
        settings = ", ".join(f"{name} = {_attribute(value)}" for name, value in attributes.items())
        settings = f"api_version = 1 : i32, has_side_effect = true, mhlo.backend_config = {{{settings}}}"
        if rows is None:
            self.result_dtypes, self.result_shapes = [self._tensors[-1].dtype], [[]]
        else:
            self.result_dtypes = [tensor.dtype.base_dtype for tensor in self._tensors]
            self.result_shapes = [tensor.shape.as_list() for tensor in self._tensors]
            for shape in self.result_shapes:
                if shape and shape[0] is not None:
                    shape[0] = (shape[0] * rows.times + rows.plus) // rows.over
            if any(None in shape for shape in self.result_shapes):
                count = len(operands)
                operands += [self._shape_at_run_time(index, rows) for index in range(count)]
                types += [f"tensor<{len(shape)}xi32>" for shape in self.result_shapes]
                places = list(range(count, 2 * count))
                settings += f", indices_of_shape_operands = dense<{places}> : tensor<{count}xi64>"
        self._lines.append(
            f"%r:{len(self.result_dtypes)} = stablehlo.custom_call @{target}({', '.join(operands)}) "
            f"{{{settings}}} : ({', '.join(types)}) -> ({self._result_types()})"
        )

    def _result_types(self) -> str:
        return ", ".join(map(_type_of, self.result_dtypes, self.result_shapes))

    def text(self) -> str:
        # A module for several platforms gets the index of the present one first.
        arguments = [f"%platform: {_SCALAR}", *(f"%a{i}: {kind}" for i, kind in enumerate(self._types))]
        results = ", ".join(f"%r#{index}" for index in range(len(self.result_dtypes)))
        return "\n".join(
            [
                "module attributes {jax.uses_shape_polymorphism = true} {",
                f"func.func public @main({', '.join(arguments)}) -> ({self._result_types()}) {{",
                *self._lines,
                f"return {results} : {self._result_types()}",
                "}}",
            ]
        )
