"""Lowers transposed convolutions, by sub-pixel decomposition or by GEMM and col2im.

The outputs that lie a whole number of strides apart form a phase. They use the same few filter
taps, so each phase is an ordinary convolution. Where that does not suit, one matrix product serves
all the taps, and col2im adds its columns into the image.
"""

import itertools
from dataclasses import replace
from math import inf, isinf
from typing import NamedTuple

from roundel.ir import Dim, DType, Symbol
from roundel.ir.dims import bounds, ceil_div, maximum, product
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy, dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.conv_gemm_plan import conv_gemm
from roundel.kernels.gemm.matmul import as_filters, matmul
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.layer_operands import LayerOperands
from roundel.kernels.lowering.registry import Layouts, LoweringContext, always, lowers
from roundel.kernels.map import Map
from roundel.kernels.view import Border, View, require_static
from roundel.lang.targets import Target
from roundel.ops.core.shapes import WindowAxis
from roundel.ops.nn.transpose_conv import (
    TransposeConv,
    TransposeConvWithBias,
    TransposedConvolution,
)

#: Each phase is a call of its own, with its own weights.
_MOST_PHASES = 64
#: With fewer channels than this share of a vector, only all the taps together fill the lanes.
_LEAST_LANES_USED = 0.25


class _Phase(NamedTuple):
    """Along one axis: every `stride`th output from the first, as a convolution with stride 1."""

    stride: int
    first: int
    outputs: Dim
    #: The taps that it meets are a stride apart, and in reverse order.
    last_tap: int
    taps: int
    before: int
    after: int

    def of_output(self, view: View, axis: int) -> View:
        return view.stepped(axis, self.first, self.outputs, self.stride)

    def of_filters(self, view: View, axis: int) -> View:
        return view.stepped(axis, self.last_tap, self.taps, -self.stride)


def _phases(op: TransposedConvolution, axis: int) -> list[_Phase] | None:
    """Returns None if some phase has no taps or skips inputs, or its padding has no fixed bound."""
    stride, cropped = op.window_axes[axis - 1].stride, op.cropped(axis)
    all_taps = op.window_axes[axis - 1].taps
    inputs, length = op.operands[0].shape[axis], op.output.shape[axis]
    if not isinstance(cropped, int) or cropped + stride > all_taps:
        return None
    phases = []
    for first in range(min(stride, length) if isinstance(length, int) else stride):
        nearest, tap = divmod(first + cropped, stride)
        taps = range(tap, all_taps, stride)
        outputs = ceil_div(length - first, stride)
        _, overhang = bounds(outputs + nearest - inputs)
        if isinf(overhang):
            return None
        margins = len(taps) - 1 - nearest, max(int(overhang), 0)
        phases.append(_Phase(stride, first, outputs, taps[-1], len(taps), *margins))
    return phases


def _suits_phases(op: TransposedConvolution, layer: LayerOperands, target: Target) -> bool:
    vertical, horizontal = op.window_axes
    return (
        # Strict floats are summed tap by tap.
        not (target.options.strict and layer.gemm.is_float)
        and layer.gemm.is_packable
        and 0 not in layer.x.shape
        and vertical.stride * horizontal.stride <= _MOST_PHASES
        and require_static(op.channels) >= _LEAST_LANES_USED * target.isa.lanes
    )


@lowers(
    TransposeConv,
    TransposeConvWithBias,
    layouts=Layouts.BORDERED,
    fuses_epilogue=always,
    shape_generic=True,
)
def transposed_convolution(op: TransposedConvolution, context: LoweringContext) -> list[Action]:
    layer = LayerOperands.of(op, context, context.view(op.operands[0]), lambda weights: weights)
    suits = _suits_phases(op, layer, context.target)
    rows, columns = (_phases(op, axis) if suits else None for axis in (1, 2))
    if rows is None or columns is None:
        return _gemm_and_col2im(op, context, layer)
    actions: list[Action] = [*layer.setup]
    for vertical, horizontal in itertools.product(rows, columns):
        actions += _convolve_phase(layer, context.target, vertical, horizontal)
    return actions


def _convolve_phase(
    layer: LayerOperands, target: Target, vertical: _Phase, horizontal: _Phase
) -> list[Kernel]:
    def finish(expression: Expression) -> Epilogue:
        return layer.epilogue(expression).changed(
            lambda v: horizontal.of_output(vertical.of_output(v, 1), 2)
        )

    operands, outputs = layer.gemm, (vertical.outputs, horizontal.outputs)
    padding = Border(
        vertical.before,
        vertical.after,
        horizontal.before,
        horizontal.after,
        operands.input_zero_point,
    )
    window = Window(
        layer.x, outputs, WindowAxis(vertical.taps), WindowAxis(horizontal.taps), padding
    )
    filters = horizontal.of_filters(vertical.of_filters(operands.weights, 1), 2)
    return conv_gemm(target, window, replace(operands, weights=filters), finish)


def _gemm_and_col2im(
    op: TransposedConvolution, context: LoweringContext, layer: LayerOperands
) -> list[Action]:
    operands, (vertical, horizontal) = layer.gemm, op.window_axes
    batch, rows, columns, depth = layer.x.shape
    _, height, width, channels = op.output.shape
    top, left = op.cropped(1), op.cropped(2)
    accumulator_type = (
        DType.FLOAT32 if operands.is_float else DType.INT64 if operands.wide else DType.INT32
    )
    spread = (
        maximum(vertical.reach(rows), top + height),
        maximum(horizontal.reach(columns), left + width),
    )
    sums = View.scratch(accumulator_type, (batch, *spread, channels))
    # Where the filters lie side by side and cover all, each sum has one term.
    covered = rows * vertical.taps, columns * horizontal.taps
    abuts = spread == covered and all(
        window_axis.taps == window_axis.stride for window_axis in op.window_axes
    )
    actions: list[Action] = [*layer.setup]
    if not abuts:
        actions.append(Copy.filling(sums, 0))

    if rows and columns:
        by_tap = operands.weights.transposed([1, 2, 0, 3])
        if by_tap.value is None:
            actions.append(Copy.of(by_tap, matrix := View.scratch(by_tap.dtype, by_tap.shape)))
        else:
            matrix = View.constant(by_tap.value)
        filters = as_filters(matrix.reshaped([vertical.taps * horizontal.taps * channels, depth]))
        plain = replace(operands, weights=filters, bias=None, bounds=(-inf, inf), multiplier=None)
        products = View.scratch(
            accumulator_type, (batch, rows, columns, vertical.taps, horizontal.taps, channels)
        )
        flat = products.reshaped([product([batch, rows, columns]), filters.shape[0]])
        x, copies = (layer.x, []) if layer.x.border.is_empty else dense_copy(layer.x)
        pixels = x.reshaped([flat.shape[0], depth])
        actions += copies
        actions += matmul(context.target, pixels, plain, lambda e: Epilogue.of(flat, e))

        if abuts:
            in_order = products.transposed([0, 1, 3, 2, 4, 5])
            actions.append(Copy.of(in_order, sums.reshaped(in_order.shape)))
        else:
            actions.append(_col2im(products, sums, vertical, horizontal))

    cropped = sums.sliced(1, top, height).sliced(2, left, width)
    biased = (
        add(cropped, operands.initial_accumulators) if operands.initial_accumulators else cropped
    )
    return [*actions, Map.of(layer.epilogue(operands.output_expression(biased)))]


def _col2im(products: View, sums: View, vertical: WindowAxis, horizontal: WindowAxis) -> Action:
    """Adds `products`, which is [batch, row, column, tap row, tap column, channel], to `sums`."""
    y, x = Symbol("tap_row"), Symbol("tap_column")
    terms = products.at(y.dim, 3).at(x.dim, 3)
    image, row, column, _ = sums.strides
    steps = image, row * vertical.stride, column * horizontal.stride, 1
    destination = sums.restrided(terms.shape, steps, y.dim * row + x.dim * column)
    accumulate = Map.of(Epilogue.of(destination, add(destination, terms)))
    return Repeat(y, vertical.taps, [Repeat(x, horizontal.taps, [accumulate])])
