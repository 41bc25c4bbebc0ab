"""Declares reductions over any set of axes, and the cumulative sum along one."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import ClassVar

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import product, shape_hint, size_hint
from roundel.ir.guards import must_equal
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    INDEX_TYPES,
    NUMBER_TYPES,
    QUANTIZED_TYPES,
    expect,
    expect_quantized,
    known_list,
    resolve_axes,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.fused_activation import Activation, activate, without_zero_point
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import AxisOrder, Changes, Forms, ScaleRule, Support, Versions
from roundel.ops.core.value import Gradients, Value, int32s, where
from roundel.ops.math.conversion import needs_rescaling, rescale
from roundel.ops.nn.weighted import Int64Requantization
from roundel.ops.numerics.fixed_point import INT32_MAX, Multiplier, rounding_shift
from roundel.ops.numerics.float_fallback import FLOAT_MAX


class Reduction(Operator):
    """The base of operators that reduce x over `axes`."""

    x: Tensor
    axes: Tensor
    keep_dims: bool = False

    signatures = tuple((dtype, INDEX_TYPES, dtype) for dtype in NUMBER_TYPES)
    shape_inputs = ("axes",)

    @cached_property
    def reduced_axes(self) -> tuple[int, ...]:
        """The reduced axes, counted from 0. A scalar has none, whatever `axes` holds."""
        return resolve_axes(known_list(self.axes), self.x) if self.x.rank else ()

    @property
    def count(self) -> Dim:
        """The number of input elements that are reduced into each output."""
        return product(self.x.shape[axis] for axis in self.reduced_axes)

    def infer(self) -> InferredShape:
        dropped = self.reduced_axes
        if self.keep_dims:
            return [1 if axis in dropped else dim for axis, dim in enumerate(self.x.shape)]
        return [dim for axis, dim in enumerate(self.x.shape) if axis not in dropped]

    def reduced(self, function: np.ufunc, x: Array, initial: float) -> Array:
        return np.asarray(
            function.reduce(x, self.reduced_axes, keepdims=self.keep_dims, initial=initial)
        )

    def aligned(self, result: Value) -> Value:
        """With the reduced axes in their places."""
        lengths = enumerate(self.x.shape)
        return result.reshape([1 if axis in self.reduced_axes else n for axis, n in lengths])

    def _x_unless_channels_are_reduced(self) -> Sequence[Tensor]:
        axes = self.axes.decoded.value
        return [] if axes is None or np.isin(axes, (-1, self.x.rank - 1)).any() else [self.x]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]

    def permuted(self, order: AxisOrder) -> Changes:
        axes = resolve_axes(known_list(self.axes), self.x)
        return {"axes": int32s(sorted(map(order.index, axes)))}

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return () if self.keep_dims else self.reduced_axes

    def vmap(self, batch: Batch) -> BatchResults:
        new_axis = 0 in self.reduced_axes
        axes = [axis + 1 for axis in self.reduced_axes] if new_axis else self.reduced_axes
        return batch.apply(self, x=batch.operand(self.x, new_axis), axes=batch.indices(axes))


@operator("REDUCE_ANY", options="ReducerOptions")
class ReduceAny(Reduction):
    """True where any element along the axes is true; false over an empty axis."""

    signatures = ((DType.BOOL, INDEX_TYPES, DType.BOOL),)
    litert = Support()

    def evaluate(self, x: Array, axes: Array) -> Array:
        return self.reduced(np.logical_or, x, False)


@operator("REDUCE_ALL", options="ReducerOptions")
class ReduceAll(Reduction):
    """True where every element along the axes is true, and over an empty axis."""

    signatures = ReduceAny.signatures
    litert = Support()
    tflite_micro = Support()

    def evaluate(self, x: Array, axes: Array) -> Array:
        return self.reduced(np.logical_and, x, True)


@custom_operator("All")
class All(ReduceAll):
    """REDUCE_ALL under TensorFlow's name."""


class ReduceMinMax(Reduction):
    keeps_range = True
    quantized_forms = Forms.INT8 | Forms.ONE
    tflite_scale = ScaleRule.SHARED

    def check(self) -> None:
        needs_rescaling(self.x, self.output)

    @property
    def limits(self) -> tuple[float, float]:
        return (-FLOAT_MAX, FLOAT_MAX) if self.x.dtype is DType.FLOAT32 else self.x.dtype.limits

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        """Elements that tie share the gradient."""
        hits = x.equal(self.aligned(y)).astype(DType.FLOAT32)
        return [hits * (self.aligned(g) / hits.sum(self.reduced_axes, keepdims=True))]


@operator("REDUCE_MAX", options="ReducerOptions")
class ReduceMax(ReduceMinMax):
    """The greatest along the axes, or NaN; never less than the type's least finite value."""

    litert = Support("numbers", ranks=(1, 8))
    tflite_micro = Support("float32 8")
    tflite_versions = Versions(int8=2, int16=3)

    def evaluate(self, x: Array, axes: Array) -> Array:
        return rescale(self.reduced(np.maximum, x, self.limits[0]), self.x, self.output)

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return self._x_unless_channels_are_reduced()


@operator("REDUCE_MIN", options="ReducerOptions")
class ReduceMin(ReduceMinMax):
    """The least along the axes, or NaN; never more than the type's greatest finite value."""

    litert = Support("numbers", ranks=(1, 8))
    tflite_micro = Support("float32 8")
    tflite_versions = Versions(int8=2, int16=3)

    def evaluate(self, x: Array, axes: Array) -> Array:
        return rescale(self.reduced(np.minimum, x, self.limits[1]), self.x, self.output)


@operator("SUM", options="ReducerOptions")
class Sum(Reduction):
    """The sum along the axes. Plain integers wrap, and quantized ones saturate."""

    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 quint8 qint16 int32 int64", ranks=(1, 8))
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2)

    def check(self) -> None:
        if self.x.dtype in QUANTIZED_TYPES:
            expect_quantized(self.x, self.output)
            self.multiplier(count=1)

    def multiplier(self, count: int) -> Multiplier:
        """Returns the requantization multiplier for a sum of `count` quantized values."""
        return Multiplier.of(self.x.scale / self.output.scale)

    def from_sums(self, sums: Array, count: int) -> Array:
        """Turns sums into results, for the types that are not quantized."""
        return sums

    def evaluate(self, x: Array, axes: Array) -> Array:
        count = max(size_hint(self.count), 1)
        if self.x.dtype in QUANTIZED_TYPES:
            sums = self.reduced(np.add, without_zero_point(x, self.x), 0)
            steps = self.multiplier(count).apply_wide(sums)
            return activate(steps + self.output.zero_point, Activation.NONE, self.output)
        sums = self.reduced(np.add, _widened(x), 0)
        return np.asarray(self.from_sums(sums, count)).astype(x.dtype)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [self.aligned(g).broadcast_to(x.shape)]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return self._x_unless_channels_are_reduced()


@operator("MEAN", options="ReducerOptions")
class Mean(Sum):
    """The mean along the axes, toward zero in int32 and int64; zero over an empty axis."""

    keeps_range = True
    litert = Support("float32 qint8 quint8 qint16 int32 int64", ranks=(1, 8))
    tflite_micro = Support("float32 qint8 qint16")
    tflite_versions = Versions(int8=2, int16=3)

    def multiplier(self, count: int) -> Multiplier:
        """Returns the ratio of the scales with a truncating division by `count` folded in."""
        mantissa, exponent = super().multiplier(count)
        gained = np.minimum(min(count.bit_length() - 1, 32), 31 + exponent)
        return Multiplier((mantissa << gained) // count, exponent - gained)

    def from_sums(self, sums: Array, count: int) -> Array:
        if self.x.dtype is DType.FLOAT32:
            return np.asarray(sums / count)
        return np.asarray((sums - np.fmod(sums, count)) // count)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        count = prod(require_static(x.shape[axis]) for axis in self.reduced_axes)
        return [self.aligned(g * (1 / count)).broadcast_to(x.shape)]


@operator("REDUCE_PROD", options="ReducerOptions")
class ReduceProd(Reduction):
    """The product along the axes. Integers wrap; quantized ones are rescaled at each factor."""

    quantized_forms = Forms.ALL_INTEGER
    litert = Support("float32 qint8 qint16 int32 int64")
    tflite_versions = Versions(int16=2, int8=2)

    def check(self) -> None:
        if self.x.dtype in QUANTIZED_TYPES:
            expect_quantized(self.x, self.output)

    def step(self, count: int) -> tuple[int, int, int]:
        """Returns a mantissa and a right shift that, applied `count` times, give the output.

        The third number is the largest product that the mantissa can multiply in 64 bits.
        """
        factors = Int64Requantization.of(
            Multiplier.of(self.x.scale / self.output.scale ** (1 / count))
        )
        return (
            int(factors.mantissa[0]),
            int(factors.shift[0]),
            2**62 // max(int(factors.mantissa[0]), 1),
        )

    @property
    def stored_one(self) -> int:
        """The quantized value of an empty product."""
        steps = round(1 / self.output.scale) + self.output.zero_point
        return min(steps, self.output.dtype.limits[1])

    def evaluate(self, x: Array, axes: Array) -> Array:
        if self.x.dtype not in QUANTIZED_TYPES:
            return self.reduced(np.multiply, _widened(x), 1).astype(x.dtype)
        shape, count = shape_hint(self.output.shape), size_hint(self.count)
        if not x.size:
            return np.full(shape, self.stored_one, x.dtype)
        dropped = self.reduced_axes
        factors = np.moveaxis(without_zero_point(x, self.x), dropped, range(len(dropped))).reshape(
            count, -1
        )
        mantissa, shift, limit = self.step(count)
        running = factors[0]
        for factor in (*factors[1:], 1):
            product = np.clip(running * factor, -limit, limit)
            scaled = (product * mantissa + (1 << shift - 1)) >> shift
            running = np.clip(scaled, -INT32_MAX, INT32_MAX)
        stored = activate(running + self.output.zero_point, Activation.NONE, self.output)
        return stored.reshape(shape)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        """The product of the other elements, which dividing cannot give where one is zero."""
        is_zero, axes = x.equal(0), self.reduced_axes
        factors, zeros = where(is_zero, 1, x), is_zero.astype(DType.FLOAT32)
        others = factors.reduce(self.name, axes, keepdims=True) / factors
        return [where(zeros.sum(axes, keepdims=True).equal(zeros), others * self.aligned(g), 0)]

    @property
    def permutable_inputs(self) -> Sequence[int]:
        """A quantized product is rounded after each factor, so their order matters."""
        return [0] if self.x.dtype is DType.FLOAT32 else []


class AlongAxis(Operator):
    """The base of operators that work along one axis, which is an input."""

    x: Tensor
    axis: Tensor

    shape_inputs = ("axis",)

    def check(self) -> None:
        expect(must_equal(self.axis.size, 1), f"tensor {self.axis} should hold one axis")

    @property
    def resolved_axis(self) -> int:
        return resolve_axis(known_list(self.axis)[0], self.x)

    @property
    def outer_axis_inner(self) -> tuple[Dim, Dim, Dim]:
        """The input's shape as (the axes before, the axis itself, the axes after)."""
        axis, shape = self.resolved_axis, self.x.shape
        return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])

    @property
    def permutable_inputs(self) -> Sequence[int]:
        return [0]

    def permuted(self, order: AxisOrder) -> Changes:
        return {"axis": int32s(order.index(self.resolved_axis))}

    def vmap(self, batch: Batch) -> BatchResults:
        if self.axis.value is None:
            return None
        axis = self.resolved_axis
        return batch.apply(
            self, x=batch.operand(self.x, axis == 0), axis=batch.indices(max(axis, 1))
        )


@operator("CUMSUM", options="CumsumOptions")
class Cumsum(AlongAxis):
    """Running sums along an axis, from either end, with or without each element itself."""

    exclusive: bool = False
    reverse: bool = False

    signatures = Reduction.signatures

    #: Quantized sums gain this many bits before they are scaled.
    HEADROOM: ClassVar[int] = 19
    quantized_forms = Forms.ONE
    litert = Support("float32 int32 int64")
    tflite_micro = Support("float32")

    def check(self) -> None:
        super().check()
        if self.x.dtype in QUANTIZED_TYPES:
            expect_quantized(self.x, self.output)

    def multiplier(self) -> Multiplier:
        """Returns the multiplier, capped just below 1, where any nonzero sum already saturates."""
        ratio = self.x.scale / self.output.scale
        return Multiplier.of(min(ratio / 2**self.HEADROOM, INT32_MAX / 2**31))

    def infer(self) -> InferredShape:
        resolve_axes(known_list(self.axis), self.x)
        return self.x.shape

    def evaluate(self, x: Array, axis: Array) -> Array:
        is_quantized = self.x.dtype in QUANTIZED_TYPES
        direction = -1 if self.reverse else 1
        terms = without_zero_point(x, self.x) if is_quantized else _widened(x)
        sums = np.cumsum(np.moveaxis(terms, self.resolved_axis, 0)[::direction], axis=0)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        sums = np.moveaxis(sums[::direction], 0, self.resolved_axis)
        if not is_quantized:
            return sums.astype(x.dtype)
        (mantissa,), (exponent,) = self.multiplier()
        lost = 31 - self.HEADROOM
        scaled = (np.clip(sums, -INT32_MAX, INT32_MAX) * mantissa + (1 << lost - 1)) >> lost
        steps = rounding_shift(scaled, -exponent)
        return activate(steps + self.output.zero_point, Activation.NONE, self.output)

    def vjp(self, g: Value, y: Value, x: Value, axis: Value) -> Gradients:
        return [g.apply(self.name, axis, exclusive=self.exclusive, reverse=not self.reverse)]


def _widened(x: Array) -> Array:
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
