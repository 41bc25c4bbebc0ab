"""Tensors whose Python operators add nodes, so that a converter reads like its formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from roundel.errors import ModelError, UnsupportedError
from roundel.formats.onnx.builder import Builder
from roundel.formats.onnx.lengths import is_short
from roundel.ir import Array, Dim, DType, Node, Shape, Tensor
from roundel.ir.dims import surely_differ
from roundel.ops.core.checks import resolve_axis
from roundel.ops.core.declaration import InferredShape

#: A plain number takes the type of the value that it meets.
Operand: TypeAlias = "Value | Array | float"


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    tensor: Tensor

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> Dim:
        return self.tensor.size

    @property
    def array(self) -> Array | None:
        """The elements, if it is a constant."""
        return self.tensor.value

    @property
    def number(self) -> float | None:
        """The element of a constant that has just one."""
        return self.array.item() if self.array is not None and self.size == 1 else None

    @property
    def lengths(self) -> list[Dim | None]:
        """What is known of each element of a list of lengths or axes."""
        if require_static(self.size) and not is_short(self.tensor):
            raise ModelError(f"tensor {self.tensor} should hold a few integers")
        return list(self.builder.lengths.of(self.tensor).flat)

    @property
    def maker(self) -> Node | None:
        """The operator that it stands for, if that had to be spelled out, or else its own."""
        return self.builder.meanings.get(self.tensor) or self.builder.producers.get(self.tensor)

    def integers(self, role: str) -> list[int]:
        """The elements of an input that has to be a constant."""
        if self.array is None:
            raise UnsupportedError(f"with `{role}` given at run time")
        return [int(number) for number in self.array.flat]

    def axis(self, axis: int) -> int:
        return resolve_axis(axis, self.tensor)

    def of(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        is_array = isinstance(operand, np.ndarray)
        return constant(self.builder, np.asarray(operand, None if is_array else self.dtype.numpy))

    def apply(
        self,
        op: str,
        *others: Operand | None,
        dtype: DType | None = None,
        shape: InferredShape | None = None,
        **options: Any,
    ) -> Value:
        """An operator with this as its first input, and by default with this one's type."""
        inputs = [self.tensor, *(None if o is None else self.of(o).tensor for o in others)]
        shapes = None if shape is None else [shape]
        (output,) = self.builder.add(op, inputs, [(dtype or self.dtype, None)], shapes, **options)
        return Value(self.builder, output)

    def cast(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        if self.array is not None and DType.FLOAT64 in (dtype, self.dtype):
            return self.of(self.array.astype(dtype.numpy))
        return self.apply("CAST", dtype=dtype)

    def __add__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.apply("ADD", other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.apply("SUB", other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.apply("MUL", other)

    def __truediv__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.apply("DIV", other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply("FLOOR_MOD", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.of(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.of(other) / self

    def __neg__(self) -> Value:
        return self.apply("NEG")

    def __abs__(self) -> Value:
        return self.apply("ABS") if self.dtype is not DType.INT64 else self.at_least(-self)

    def __lt__(self, other: Value | float) -> Value:
        return self.apply("LESS", other, dtype=DType.BOOL)

    def __gt__(self, other: Value | float) -> Value:
        return self.apply("GREATER", other, dtype=DType.BOOL)

    def equals(self, other: Operand) -> Value:
        return self.apply("EQUAL", other, dtype=DType.BOOL)

    def __and__(self, other: Value) -> Value:
        return self.apply("LOGICAL_AND", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("LOGICAL_OR", other)

    def __invert__(self) -> Value:
        return self.apply("LOGICAL_NOT")

    def at_least(self, other: Operand) -> Value:
        return self.apply("MAXIMUM", other)

    def at_most(self, other: Operand) -> Value:
        return self.apply("MINIMUM", other)

    def clip(self, least: Operand, greatest: Operand) -> Value:
        return self.at_least(least).at_most(greatest)


def _is_number(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


def constant(builder: Builder, array: Array) -> Value:
    return Value(builder, Tensor.constant(builder.name("constant"), array))


def require_static(dim: Dim) -> int:
    """For a length that has to be a number."""
    if not isinstance(dim, int):
        raise UnsupportedError("with a dynamic length where it needs a fixed one")
    return dim


def broadcast_shape(shapes: Sequence[InferredShape]) -> InferredShape:
    result: list[Dim | None] = []
    for axis in range(-max(map(len, shapes)), 0):
        dims = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1} or {1}
        numbers = [dim for dim in dims if isinstance(dim, int)]
        if any(surely_differ(numbers[0], other) for other in numbers):
            raise ModelError(f"the lengths {sorted(numbers)} do not broadcast")
        result.append(numbers[0] if numbers else dims.pop() if len(dims) == 1 else None)
    return result


def where(condition: Value, a: Operand, b: Operand) -> Value:
    typed = next(side for side in (a, b) if isinstance(side, Value))
    first, second = typed.of(a), typed.of(b)
    shape = broadcast_shape([condition.shape, first.shape, second.shape])
    return condition.apply("SELECT_V2", first, second, dtype=typed.dtype, shape=shape)
