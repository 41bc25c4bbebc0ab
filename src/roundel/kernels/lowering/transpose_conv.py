"""A transposed convolution is a matrix product for all taps, whose columns are then overlaid."""

from dataclasses import replace
from math import inf

from roundel.ir import DType, Symbol
from roundel.ir.dims import product
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.control import Action, Repeat
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.lowering.layer import Layer
from roundel.kernels.lowering.rules import Site, always, lowers
from roundel.kernels.map import Map
from roundel.kernels.products.matrix import as_filters, matrix_product
from roundel.kernels.view import View, static
from roundel.ops.transpose_conv import Spreading, TransposeConv, TransposeConvWithBias


@lowers(TransposeConv, TransposeConvWithBias, fuses=always, any_sizes=True)
def transposed_convolution(op: Spreading, site: Site) -> list[Action]:
    layer = Layer.of(op, site, site.view(op.operands[0]), lambda weights: weights)
    linear, (down, across) = layer.linear, op.slides
    batch, *size, depth = layer.x.shape
    rows, columns = map(static, size)
    height, width, channels = map(static, op.output.shape[1:])
    top, left = op.cropped(1), op.cropped(2)
    summed = DType.FLOAT32 if linear.is_float else DType.INT64 if linear.wide else DType.INT32
    spread = max(down.reach(rows), top + height), max(across.reach(columns), left + width)
    sums = View.scratch(summed, (batch, *spread, channels))
    actions: list[Action] = [*layer.first, Copy.filling(sums, 0)]

    if rows and columns:
        by_tap = linear.weights.transposed([1, 2, 0, 3])
        if by_tap.value is None:
            actions.append(Copy.of(by_tap, matrix := View.scratch(by_tap.dtype, by_tap.shape)))
        else:
            matrix = View.constant(by_tap.value)
        filters = as_filters(matrix.reshaped([down.taps * across.taps * channels, depth]))
        plain = replace(linear, weights=filters, bias=None, bounds=(-inf, inf), multiplier=None)
        products = View.scratch(summed, (batch, rows, columns, down.taps, across.taps, channels))
        flat = products.reshaped([product([batch, rows, columns]), filters.shape[0]])
        pixels = layer.x.reshaped([flat.shape[0], depth])
        actions += matrix_product(site.target, pixels, plain, lambda e: Epilogue.of(flat, e))

        y, x = Symbol("tap_row"), Symbol("tap_column")
        image, row, column, _ = sums.strides
        steps = image, row * down.stride, column * across.stride, 1
        met = sums.restrided((batch, rows, columns, channels), steps, y.dim * row + x.dim * column)
        overlay = Map.of(Epilogue.of(met, add(met, products.at(y.dim, 3).at(x.dim, 3))))
        actions.append(Repeat(y, down.taps, [Repeat(x, across.taps, [overlay])]))

    kept = sums.sliced(1, top, height).sliced(2, left, width)
    started = add(kept, linear.start) if linear.start else kept
    return [*actions, Map.of(layer.finish(linear.finished(started)))]
