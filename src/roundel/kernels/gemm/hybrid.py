"""Implements hybrid layers: dynamic per-row quantization of float inputs, for int8 weights.

Each run quantizes the rows, multiplies them by an integer GEMM, and dequantizes the accumulators in
the epilogue. With a dot-product microkernel, the rows' zero points are subtracted there too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType, Shape
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import multiply, subtract
from roundel.kernels.copy import dense_copy
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.matmul import MakeEpilogue, as_filters, matmul
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.kernel import Kernel, map_views
from roundel.kernels.rowwise.passes import RowPasses
from roundel.kernels.rowwise.quantize import FindRowScales, RoundRows
from roundel.kernels.view import View, dense_strides
from roundel.lang import F32, U8, Type, Value
from roundel.lang.targets import Isa, Target


@Formula
def _dequantize(_: Isa, sums: Value, row_scale: Value, weight_scale: Value) -> Value:
    return sums.to(F32) * (row_scale * weight_scale)


def quantized_type(*, asymmetric: bool, dot_input: Type | None) -> DType:
    """Subtracting a zero point takes nine bits, so for a dot product the values keep theirs."""
    return DType.INT16 if asymmetric and not dot_input else DType.INT8


class DynamicQuantized(NamedTuple):
    """A float view quantized at run time, and the kernels that quantize it."""

    values: View
    #: Each axis that shares a scale has size 1.
    scales: View
    #: In the shape of the scales, or None if they are already subtracted from the values.
    zero_points: View | None
    kernels: Sequence[Kernel] = ()

    @classmethod
    def of(
        cls,
        target: Target,
        x: View,
        shared_axes: int,
        *,
        asymmetric: bool,
        dot_input: Type | None = None,
    ) -> "DynamicQuantized":
        """Quantizes `x` with one scale for each slice of its last `shared_axes` axes."""
        copies: list[Kernel] = []
        if x.strides != dense_strides(x.shape) and 0 not in x.shape:
            x, copies = dense_copy(x)
        leading = x.shape[: x.rank - shared_axes]
        dtype = quantized_type(asymmetric=asymmetric, dot_input=dot_input)
        values = View.scratch(dtype, x.shape, stored_unsigned=dot_input == U8)
        scales = View.scratch(DType.FLOAT32, (*leading, *[1] * shared_axes))
        zero_points = None
        if asymmetric and dot_input:
            zero_points = View.scratch(dtype, scales.shape, stored_unsigned=values.stored_unsigned)
        matrix = product(leading), product(x.shape[len(leading) :])
        result = cls(values, scales, zero_points)
        rows = x.restrided(matrix, dense_strides(matrix))
        return result._replace(
            kernels=[*copies, result.filled(target, rows, asymmetric=asymmetric)]
        )

    def filled(
        self,
        target: Target,
        x: View,
        before: Sequence[Kernel] = (),
        temporaries: Sequence[View] = (),
        *,
        asymmetric: bool,
        is_exact: bool = True,
    ) -> Kernel:
        """Returns the kernel that quantizes the matrix `x`, after any passes that compute it."""
        rows, width = x.shape
        factors = View.scratch(DType.FLOAT32, (rows, 2))
        per_row = map_views((self.scales, self.zero_points), lambda v: v.restrided([rows], [1]))
        values = self.values.restrided(x.shape, (width, 1))
        passes = [
            *before,
            FindRowScales(x, *per_row, factors, asymmetric),
            RoundRows(x, factors, values, asymmetric, is_exact),
        ]
        return RowPasses.of(target, passes, [*temporaries, factors], width)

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


def byte_input(isa: Isa) -> Type | None:
    """Returns the type in which a GEMM multiplies bytes, or None if it always widens them."""
    return U8 if isa.multiplies_byte_pairs else isa.dot_input


def dot_input_for(isa: Isa, filters: View) -> Type | None:
    """Returns the dot product's input type if it can be used, which needs constant weight sums."""
    return byte_input(isa) if GemmOperands(filters).is_packable else None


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
        target, x, 1, asymmetric=asymmetric, dot_input=dot_input_for(target.isa, filters)
    )
    operands = inputs.gemm_operands(filters)
    kernels = matmul(
        target,
        inputs.values,
        operands,
        lambda sums: make_epilogue(inputs.dequantize(sums, operands, scales)),
    )
    return [*inputs.kernels, *kernels]
