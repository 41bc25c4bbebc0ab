"""Wraps a tensor so that Python's operators and NumPy-style methods add nodes, by tracing.

Derivatives, decompositions and ONNX converters are written with `Value`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.dims import divide_exactly, is_static, product
from roundel.ops.core.checks import INDEX_CODES, resolve_axis
from roundel.ops.core.declaration import (
    require_static,
)
from roundel.ops.core.shapes import broadcast

if TYPE_CHECKING:
    from roundel.ops.core.builder import GraphBuilder

#: An array becomes a constant. So does a plain number, in the type of the value that it meets.
Operand: TypeAlias = "Value | Array | float"
#: The gradients of an operator's first inputs, in order. None is zero.
Gradients: TypeAlias = "Sequence[Value | None]"


def int32s(numbers: Any) -> Array:
    return np.array(numbers, np.int32)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor whose operators and methods add nodes to its builder. No-ops add none."""

    builder: GraphBuilder
    tensor: Tensor

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape as numbers. Raises ShapeUndecidedError if a dimension is symbolic."""
        return tuple(map(require_static, self.shape))

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> Dim:
        return self.tensor.size

    @property
    def array(self) -> Array | None:
        """The elements of a constant, or None."""
        return self.tensor.value

    @property
    def number(self) -> float | None:
        """The element of a constant that has just one, or None."""
        return self.array.item() if self.array is not None and self.size == 1 else None

    def resolve_axis(self, axis: int) -> int:
        return resolve_axis(axis, self.tensor)

    def coerce(self, operand: Tensor | Operand) -> Value:
        """Returns an operand as a value of the same builder. A number takes this value's type."""
        return self.builder.value(operand, self.dtype)

    def apply(self, op: str, *others: Operand | None, **options: Any) -> Value:
        """Adds a node with this value as its first input. See `GraphBuilder.add` for options."""
        return self.builder.apply(op, self, *others, **options)

    def astype(self, dtype: DType) -> Value:
        if dtype is self.dtype:
            return self
        # CAST takes float64 only to and from float32.
        if self.array is not None and DType.FLOAT64 in (dtype, self.dtype):
            return self.coerce(self.array.astype(dtype.numpy))
        return self.apply("CAST", dtype=dtype)

    def runtime_shape(self) -> Value:
        return self.apply("SHAPE", dtype=DType.INT32, out_type=INDEX_CODES[DType.INT32])

    # Elementwise arithmetic.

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
        return self.coerce(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.coerce(other) / self

    def __neg__(self) -> Value:
        return self.apply("NEG")

    def __abs__(self) -> Value:
        # ABS does not take int64.
        return self.maximum(-self) if self.dtype is DType.INT64 else self.apply("ABS")

    def __lt__(self, other: Value | float) -> Value:
        return self.apply("LESS", other, dtype=DType.BOOL)

    def __gt__(self, other: Value | float) -> Value:
        return self.apply("GREATER", other, dtype=DType.BOOL)

    def equal(self, other: Operand) -> Value:
        return self.apply("EQUAL", other, dtype=DType.BOOL)

    def __and__(self, other: Value) -> Value:
        return self.apply("LOGICAL_AND", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("LOGICAL_OR", other)

    def __invert__(self) -> Value:
        return self.apply("LOGICAL_NOT")

    def maximum(self, other: Operand) -> Value:
        return self.apply("MAXIMUM", other)

    def minimum(self, other: Operand) -> Value:
        return self.apply("MINIMUM", other)

    def clip(self, low: Operand, high: Operand) -> Value:
        raised = self if _is_number(low, -inf) else self.maximum(low)
        return raised if _is_number(high, inf) else raised.minimum(high)

    # Products and reductions.

    def matmul(self, other: Operand, transpose_a: bool = False, transpose_b: bool = False) -> Value:
        return self.apply("BATCH_MATMUL", other, adjoint_lhs=transpose_a, adjoint_rhs=transpose_b)

    def reduce(self, op: str, axes: int | Iterable[int], *, keepdims: bool = False) -> Value:
        listed = [axes] if isinstance(axes, int) else list(axes)
        if not listed:
            return self
        return self.apply(op, int32s(listed), keep_dims=keepdims)

    def sum(self, axes: int | Iterable[int], *, keepdims: bool = False) -> Value:
        listed = [axes] if isinstance(axes, int) else axes
        if keepdims:
            listed = [axis for axis in listed if self.shape[axis] != 1]
        return self.reduce("SUM", listed, keepdims=keepdims)

    def mean(self, axes: int | Iterable[int], *, keepdims: bool = False) -> Value:
        return self.reduce("MEAN", axes, keepdims=keepdims)

    def sum_to(self, shape: Sequence[Dim]) -> Value:
        """Sums over the axes along which `shape` broadcasts to this value's shape."""
        aligned = (1,) * (self.rank - len(shape)) + tuple(shape)
        axes = [axis for axis, dim in enumerate(aligned) if dim == 1]
        return self.sum(axes, keepdims=True).reshape(shape)

    # Data movement.

    def reshape(self, shape: Sequence[Dim]) -> Value:
        """Any dimensions may be symbolic, and one may be -1."""
        if -1 in shape and not is_static(shape):
            rest = divide_exactly(self.size, product(dim for dim in shape if dim != -1))
            shape = [rest if dim == -1 and rest is not None else dim for dim in shape]
        if tuple(shape) == self.shape:
            return self
        if self.array is not None and is_static(shape):
            is_plain = not self.builder.folds_constants and not self.tensor.is_quantized
            if is_plain or self.size == 0:
                return self.coerce(self.array.reshape(int32s(shape)))
        known = [None if dim == -1 else dim for dim in shape]
        return self.apply("RESHAPE", self.builder.reshape_operand(shape), shape=known)

    def ravel(self) -> Value:
        return self if self.rank == 1 else self.reshape([-1])

    def expand_dims(self, axis: int) -> Value:
        if sum(not isinstance(dim, int) for dim in self.shape) > 1:
            return self.apply("EXPAND_DIMS", int32s(axis))
        axis %= self.rank + 1
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, *axes: int) -> Value:
        if not axes:
            return self
        return self.apply("SQUEEZE", squeeze_dims=[self.resolve_axis(axis) for axis in axes])

    def broadcast_to(self, shape: Sequence[Dim]) -> Value:
        if tuple(shape) == (1,) * (len(shape) - self.rank) + self.shape:
            return self.reshape(shape)
        return self.apply("BROADCAST_TO", self.builder.shape_value(shape), shape=shape)

    def transpose(self, order: Iterable[int]) -> Value:
        axes = list(order)
        return self if axes == list(range(self.rank)) else self.apply("TRANSPOSE", int32s(axes))

    def moveaxis(self, source: int, destination: int) -> Value:
        source = self.resolve_axis(source)
        order = [axis for axis in range(self.rank) if axis != source]
        order.insert(self.resolve_axis(destination), source)
        return self.transpose(order)

    def flip(self, *axes: int) -> Value:
        long_axes = [axis for axis in axes if self.shape[axis] != 1]
        return self.apply("REVERSE_V2", int32s(long_axes)) if long_axes else self

    def take(self, indices: Value | Array | int, axis: int = 0) -> Value:
        operand = int32s(indices) if isinstance(indices, int) else indices
        return self.apply("GATHER", operand, axis=self.resolve_axis(axis))

    def slice(self, starts: Sequence[Dim], sizes: Sequence[Dim]) -> Value:
        """Returns the box with a corner at `starts`, like `jax.lax.dynamic_slice`."""
        if tuple(sizes) == self.shape:
            return self
        written = [
            -1 if not isinstance(size, int) and start + size == dim else size
            for start, size, dim in zip(starts, sizes, self.shape, strict=True)
        ]
        operands = map(self.builder.shape_value, (starts, written))
        return self.apply("SLICE", *operands, shape=sizes)

    def narrow(self, axis: int, start: Dim, size: Dim) -> Value:
        """Slices one axis, like `torch.narrow`."""
        starts: list[Dim] = [0] * self.rank
        sizes = list(self.shape)
        starts[axis], sizes[axis] = start, size
        return self.slice(starts, sizes)

    def split(self, sections: int, axis: int) -> list[Value]:
        if sections == 1:
            return [self]
        return self._apply_multiple("SPLIT", [int32s(axis), self.tensor], sections, "num_splits")

    def unstack(self, axis: int) -> list[Value]:
        parts = require_static(self.shape[axis])
        return self._apply_multiple("UNPACK", [self.tensor], parts, "num", axis=axis)

    def _apply_multiple(
        self, op: str, inputs: list[Tensor | Array], parts: int, count_option: str, **options: Any
    ) -> list[Value]:
        builder, name = self.builder, self.builder.fresh_name(op)
        quantization = self.tensor.quantization if builder.inherits_quantization else None
        outputs = [Tensor(f"{name}/{n}", self.dtype, (), quantization) for n in range(parts)]
        options[count_option] = parts
        return [Value(builder, part) for part in builder.add_all(op, inputs, outputs, **options)]

    def pad_to(self, starts: Sequence[int], shape: Sequence[Dim], fill: float = 0.0) -> Value:
        """Places the value at `starts` in a tensor of `shape`, cropping what falls outside.

        An axis may be symbolic if the padding at its end is a number.
        """
        crop_starts, sizes, pads = [], [], []
        for start, dim, total in zip(starts, self.shape, shape, strict=True):
            after = require_static(total - start - dim)
            crop_starts.append(max(-start, 0))
            sizes.append(dim + min(start, 0) + min(after, 0))
            pads.append((max(start, 0), max(after, 0)))
        if any(isinstance(size, int) and size <= 0 for size in sizes):
            return self.coerce(fill).broadcast_to(shape)
        cropped = self.slice(crop_starts, sizes)
        if not np.any(pads):
            return cropped
        if fill:
            return cropped.apply("PADV2", int32s(pads), fill, shape=shape)
        return cropped.apply("PAD", int32s(pads), shape=shape)

    def dilate(self, factors: Sequence[int]) -> Value:
        """Follows each entry of an axis with `factor - 1` zeros."""
        result = self
        for axis, factor in enumerate(factors):
            shape = result.shape
            if factor > 1 and shape[axis] not in (0, 1):
                outer, inner = product(shape[: axis + 1]), product(shape[axis + 1 :])
                padded = result.reshape([outer, inner]).pad_to([0, 0], [outer, factor * inner])
                result = padded.reshape([*shape[:axis], shape[axis] * factor, *shape[axis + 1 :]])
        return result


def _is_number(operand: Operand, number: float) -> bool:
    return isinstance(operand, int | float) and operand == number


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Like `numpy.where`. Two plain numbers give float32."""
    dtype = next((side.dtype for side in (a, b) if isinstance(side, Value)), DType.FLOAT32)
    first, second = condition.builder.value(a, dtype), condition.builder.value(b, dtype)
    shape = broadcast(first.shape, second.shape, condition.shape)
    return condition.apply("SELECT_V2", first, second, dtype=dtype, shape=shape)


def concatenate(values: Sequence[Value], axis: int) -> Value:
    first, *others = values
    return first.apply("CONCATENATION", *others, axis=axis) if others else first


def stack(values: Sequence[Value], axis: int) -> Value:
    first, *others = values
    return first.apply("PACK", *others, axis=axis % (first.rank + 1), values_count=len(values))


def clip_vjp(g: Value, y: Value, low: float, high: float) -> Value:
    """Returns the gradient `g`, with zeros where the clipped result `y` lies on a bound."""
    if low > -inf:
        g = where(y > low, g, 0.0)
    return where(y < high, g, 0.0) if high < inf else g
