"""Quantizing float inputs on each run, so that they can meet int8 weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Dim, DType, Shape
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import add_rounding_half, multiply, subtract
from roundel.kernels.copy import dense_copy
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.matmul import MakeEpilogue, as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, dense_strides
from roundel.lang import F32, I32, U8, Index, Type, Value, maximum, minimum, select
from roundel.lang.targets import Isa, Target


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    x: View
    #: Counted from each row's zero point, unless those are kept.
    steps: View
    scales: View
    zero_points: View | None
    asymmetric: bool

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def _vectors(self, builder: KernelBuilder, row: Index) -> Iterator[tuple[Index, int, Value]]:
        """Spare lanes hold zero, which every range includes anyway."""
        lanes = builder.isa.lanes
        for column, length in builder.sweep(0, builder.size(self.x.shape[1]), lanes):
            yield column, length, builder.pointer(self.x, [row, column]).load(length, lanes)

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            zero = builder.constant(F32.of(builder.isa.lanes), 0)
            lows, highs, nans = (builder.variable(zero) for _ in range(3))
            for _, _, x in self._vectors(builder, row):
                lows.value, highs.value = minimum(lows.value, x), maximum(highs.value, x)
                nans.value = select(x.not_equal(x), x, nans.value)
            least = ReduceOp.MIN.across_lanes(lows.value + nans.value)
            greatest = ReduceOp.MAX.across_lanes(highs.value + nans.value)
            if self.asymmetric:
                scale = (greatest - least) / 255.0
                inverse = 1.0 / scale
                zero_point = _rounded(-128.0 - least * inverse, -128)
            else:
                reach = maximum(greatest, -least)
                scale, inverse, zero_point = reach / 127.0, 127.0 / reach, builder.constant(I32, 0)
            builder.pointer(self.scales, [row]).store(scale)
            if self.zero_points:
                builder.pointer(self.zero_points, [row]).store(
                    _stored(zero_point, self.zero_points)
                )
            for column, length, x in self._vectors(builder, row):
                moved = x * inverse + zero_point.to(F32) if self.asymmetric else x * inverse
                steps = _rounded(moved, -128 if self.asymmetric else -127)
                stored = _stored(steps if self.zero_points else steps - zero_point, self.steps)
                builder.pointer(self.steps, [row, column]).store(stored, length)


def _stored(x: Value, view: View) -> Value:
    return (x + view.stored_offset).to(view.element)


def _rounded(x: Value, least: int) -> Value:
    x = select(x.equals(x), minimum(maximum(x, float(least)), 127.0), 0.0)
    return add_rounding_half(x).to(I32)


@Formula
def _real(_: Isa, sums: Value, row_scale: Value, weight_scale: Value) -> Value:
    return sums.to(F32) * (row_scale * weight_scale)


class DynamicQuantized(NamedTuple):
    """A float view as integers, and the kernels that make them."""

    steps: View
    #: With a length of 1 for each axis that shares a scale.
    scales: View
    #: If the steps still have them, with the shape of the scales.
    zero_points: View | None
    kernels: list[Kernel]

    @classmethod
    def of(
        cls, x: View, shared_axes: int, *, asymmetric: bool, dot_input: Type | None = None
    ) -> "DynamicQuantized":
        """Steps from a zero point take nine bits. For a `dot`, they keep it and so stay bytes."""
        kernels: list[Kernel] = []
        if x.strides != dense_strides(x.shape) and 0 not in x.shape:
            x, kernels = dense_copy(x)
        leading = x.shape[: x.rank - shared_axes]
        matrix = product(leading), product(x.shape[len(leading) :])
        dtype = DType.INT16 if asymmetric and not dot_input else DType.INT8
        steps = View.scratch(dtype, x.shape, stored_unsigned=dot_input == U8)
        scales = View.scratch(DType.FLOAT32, (*leading, *[1] * shared_axes))
        zero_points = None
        if asymmetric and dot_input:
            zero_points = View.scratch(dtype, scales.shape, stored_unsigned=steps.stored_unsigned)
        ends = (view.restrided(matrix, dense_strides(matrix)) for view in (x, steps))
        by_row = map_views((scales, zero_points), lambda view: view.restrided(matrix[:1], [1]))
        kernels.append(QuantizeRows(next(ends), next(ends), *by_row, asymmetric))
        return cls(steps, scales, zero_points, kernels)

    def linear(self, filters: View) -> GemmOperands:
        limits = (-255, 255) if self.steps.dtype is DType.INT16 else DType.INT8.limits
        return GemmOperands(filters, input_limits=limits)

    def reshaped(self, shape: Shape) -> "DynamicQuantized":
        """For a result whose axes are not the input's: with the scales in this shape."""
        scales, zero_points = map_views(
            (self.scales, self.zero_points), lambda v: v.reshaped(shape)
        )
        return self._replace(scales=scales, zero_points=zero_points)

    def real(self, sums: Expression, linear: GemmOperands, weight_scales: Array) -> Expression:
        """The sums of a product with these steps, as floats."""
        if self.zero_points:
            totals = View.constant(linear.weight_sums.astype(np.int32))
            sums = subtract(sums, multiply(self.zero_points, totals))
        return _real(sums, self.scales, View.constant(np.squeeze(weight_scales)))


def dot_input_for(isa: Isa, filters: View) -> Type | None:
    """Zero points can be taken off after a product only if the weights' totals are known."""
    return isa.dot_input if GemmOperands(filters).is_packable else None


def hybrid_matmul(
    target: Target, x: View, weights: View, scales: Array, finish: MakeEpilogue, *, asymmetric: bool
) -> list[Kernel]:
    """x [*batch, rows, depth] times int8 weights [*batch, channels, depth], to a float result.

    The epilogue's shape is [*batch, rows, channels].
    """
    filters = as_filters(weights)
    inputs = DynamicQuantized.of(
        x, 1, asymmetric=asymmetric, dot_input=dot_input_for(target.isa, filters)
    )
    linear = inputs.linear(filters)
    kernels = matmul(
        target, inputs.steps, linear, lambda sums: finish(inputs.real(sums, linear, scales))
    )
    return [*inputs.kernels, *kernels]
