"""Implements hybrid layers: dynamic per-row quantization of float inputs, for int8 weights.

Each run quantizes the rows, multiplies them by an integer GEMM, and dequantizes the accumulators in
the epilogue. With a dot-product microkernel, the rows' zero points are subtracted there too.
"""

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
    """Quantizes each row to eight bits, with a scale taken from the row's own range."""

    x: View
    #: The quantized values, less each row's zero point unless `zero_points` is given.
    values: View
    scales: View
    zero_points: View | None
    asymmetric: bool

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def _vectors(self, builder: KernelBuilder, row: Index) -> Iterator[tuple[Index, int, Value]]:
        """Yields a row's vectors. Unused lanes hold zero, which every range includes anyway."""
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
                max_abs = maximum(greatest, -least)
                scale, inverse, zero_point = (
                    max_abs / 127.0,
                    127.0 / max_abs,
                    builder.constant(I32, 0),
                )
            builder.pointer(self.scales, [row]).store(scale)
            if self.zero_points:
                builder.pointer(self.zero_points, [row]).store(
                    _stored(zero_point, self.zero_points)
                )
            for column, length, x in self._vectors(builder, row):
                scaled = x * inverse + zero_point.to(F32) if self.asymmetric else x * inverse
                values = _rounded(scaled, -128 if self.asymmetric else -127)
                stored = _stored(values if self.zero_points else values - zero_point, self.values)
                builder.pointer(self.values, [row, column]).store(stored, length)


def _stored(x: Value, view: View) -> Value:
    return (x + view.stored_offset).to(view.element)


def _rounded(x: Value, least: int) -> Value:
    """Clamps to `least`..127 and rounds, with NaN as 0."""
    x = select(x.equals(x), minimum(maximum(x, float(least)), 127.0), 0.0)
    return add_rounding_half(x).to(I32)


@Formula
def _dequantize(_: Isa, sums: Value, row_scale: Value, weight_scale: Value) -> Value:
    return sums.to(F32) * (row_scale * weight_scale)


class DynamicQuantized(NamedTuple):
    """A float view quantized at run time, and the kernels that quantize it."""

    values: View
    #: Each axis that shares a scale has size 1.
    scales: View
    #: In the shape of the scales, or None if they are already subtracted from the values.
    zero_points: View | None
    kernels: list[Kernel]

    @classmethod
    def of(
        cls, x: View, shared_axes: int, *, asymmetric: bool, dot_input: Type | None = None
    ) -> "DynamicQuantized":
        """Quantizes `x` with one scale for each slice of its last `shared_axes` axes.

        Subtracting a zero point takes nine bits, so for a dot product the values keep theirs.
        """
        kernels: list[Kernel] = []
        if x.strides != dense_strides(x.shape) and 0 not in x.shape:
            x, kernels = dense_copy(x)
        leading = x.shape[: x.rank - shared_axes]
        matrix = product(leading), product(x.shape[len(leading) :])
        dtype = DType.INT16 if asymmetric and not dot_input else DType.INT8
        values = View.scratch(dtype, x.shape, stored_unsigned=dot_input == U8)
        scales = View.scratch(DType.FLOAT32, (*leading, *[1] * shared_axes))
        zero_points = None
        if asymmetric and dot_input:
            zero_points = View.scratch(dtype, scales.shape, stored_unsigned=values.stored_unsigned)
        ends = (view.restrided(matrix, dense_strides(matrix)) for view in (x, values))
        per_row = map_views((scales, zero_points), lambda view: view.restrided(matrix[:1], [1]))
        kernels.append(QuantizeRows(next(ends), next(ends), *per_row, asymmetric))
        return cls(values, scales, zero_points, kernels)

    def gemm_operands(self, filters: View) -> GemmOperands:
        limits = (-255, 255) if self.values.dtype is DType.INT16 else DType.INT8.limits
        return GemmOperands(filters, input_limits=limits)

    def reshaped(self, shape: Shape) -> "DynamicQuantized":
        """Reshapes the scales and zero points, for an output whose axes differ from the input's."""
        scales, zero_points = map_views(
            (self.scales, self.zero_points), lambda v: v.reshaped(shape)
        )
        return self._replace(scales=scales, zero_points=zero_points)

    def dequantize(
        self, sums: Expression, operands: GemmOperands, weight_scales: Array
    ) -> Expression:
        """Returns the expression that turns the GEMM's accumulators into floats."""
        if self.zero_points:
            totals = View.constant(operands.weight_sums.astype(np.int32))
            sums = subtract(sums, multiply(self.zero_points, totals))
        return _dequantize(sums, self.scales, View.constant(np.squeeze(weight_scales)))


def dot_input_for(isa: Isa, filters: View) -> Type | None:
    """Returns the dot product's input type if it can be used, which needs constant weight sums."""
    return isa.dot_input if GemmOperands(filters).is_packable else None


def hybrid_matmul(
    target: Target,
    x: View,
    weights: View,
    scales: Array,
    make_epilogue: MakeEpilogue,
    *,
    asymmetric: bool,
) -> list[Kernel]:
    """Multiplies float x [*batch, rows, depth] by int8 weights [*batch, channels, depth].

    The float output is [*batch, rows, channels].
    """
    filters = as_filters(weights)
    inputs = DynamicQuantized.of(
        x, 1, asymmetric=asymmetric, dot_input=dot_input_for(target.isa, filters)
    )
    operands = inputs.gemm_operands(filters)
    kernels = matmul(
        target,
        inputs.values,
        operands,
        lambda sums: make_epilogue(inputs.dequantize(sums, operands, scales)),
    )
    return [*inputs.kernels, *kernels]
