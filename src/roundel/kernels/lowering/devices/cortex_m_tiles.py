"""Lowers 16x8, hybrid and 4-bit layers, and int8 BATCH_MATMUL, for Cortex-M4 and M55.

All but the depthwise layers get the two-pass GEMM of `cortex_m.tile_gemm`. A layer that it cannot
take is declined, and gets the portable kernels.
"""

from functools import partial

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import is_static, shape_hint
from roundel.kernels.arithmetic.formulas import add
from roundel.kernels.arithmetic.requantize import Requantizer
from roundel.kernels.candidates import with_feature
from roundel.kernels.copy import dense_copy
from roundel.kernels.cortex_m.epilogues import Int16Layer, requantized_within
from roundel.kernels.cortex_m.im2col import pixels_in_tile
from roundel.kernels.cortex_m.tile_gemm.batch_matmul import TileBatchMatMul
from roundel.kernels.cortex_m.tile_gemm.convolution import (
    TileConvolution,
    packed_filters,
    safe_chunk,
)
from roundel.kernels.cortex_m.tile_gemm.dsp import DspMicrokernel
from roundel.kernels.cortex_m.tile_gemm.helium import MAX_GATHER_STRIDE, HeliumMicrokernel
from roundel.kernels.cortex_m.tile_gemm.microkernel import TileMicrokernel
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.matmul import as_window
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.convolution import (
    conv_operands,
    fully_connected_operands,
    product_operands,
    window_of,
)
from roundel.kernels.lowering.nn.layer_operands import LayerOperands
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.view import View, merge_axes
from roundel.lang.targets import Isa
from roundel.lang.targets.dsp import has_dsp_without_helium, has_helium
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import BatchMatMul, BatchMatMulV2, FullyConnected, MatMul, MatrixProduct
from roundel.ops.nn.weighted import Arithmetic, Weighted

#: Up to this depth, a sum of int16 inputs, or of products of int8, fits 32 bits.
_MAX_DEPTH = 2**15 - 1
#: With at most this many weights, the calls for each tile cost more than they save.
_TINY_LAYER, _TINY_MATRIX = 16, 32
#: The greatest product of two int8 with their zero points subtracted.
_MAX_PRODUCT = 255 * 255

_candidate = partial(lowering_candidate, isa=with_feature("dsp"))


def _microkernel_type(isa: Isa) -> type[TileMicrokernel]:
    return HeliumMicrokernel if has_helium(isa) else DspMicrokernel


def _is_16x8_or_hybrid(op: Weighted) -> bool:
    return op.x.dtype is op.output.dtype is DType.INT16 or op.arithmetic is Arithmetic.HYBRID


def _is_w4a8(op: Weighted) -> bool:
    return op.x.dtype is op.output.dtype is DType.INT8 and op.weights.file_dtype is DType.INT4


_LAYERS = Conv2D, DepthwiseConv2D, FullyConnected


# Helium needs no candidate for 4-bit weights, since its int8 kernel unpacks them itself.
@_candidate(*_LAYERS, priority=25, when=_is_16x8_or_hybrid)
@lowering_candidate(*_LAYERS, priority=35, isa=has_dsp_without_helium, when=_is_w4a8)
def weighted_layer(
    op: Conv2D | DepthwiseConv2D | FullyConnected, context: LoweringContext
) -> list[Kernel] | None:
    if isinstance(op, FullyConnected):
        layer = fully_connected_operands(op, context)
        window = as_window(layer.x)
    elif isinstance(op, Conv2D) or op.x.shape[3] == 1:
        layer = conv_operands(op, context)
        window = window_of(op, context, layer.x)
    else:
        return None
    kernel = _tile_convolution(context.target.isa, window, layer)
    return None if kernel is None else [*layer.setup, kernel]


def _tile_convolution(isa: Isa, window: Window, layer: LayerOperands) -> Kernel | None:
    operands, image = layer.gemm, window.image
    if not (operands.is_packable and is_static(image.shape)) or 0 in image.shape:
        return None
    filters = operands.filters
    if filters.dtype != np.int8 or filters.shape[3] != image.shape[-1]:
        return None
    if filters.size <= _TINY_LAYER:
        return None
    if filters[0].size > _MAX_DEPTH or (operands.input_zero_point and image.dtype is DType.INT16):
        return None
    microkernel = _microkernel_type(isa)(
        pixels_in_tile(window),
        filters[0].size,
        len(filters),
        image.element.bytes,
        operands.is_int4,
        has_input_zero_point=image.dtype is DType.INT8 and operands.multiplier is not None,
    )
    filters, expression, is_narrow = _filters_and_expression(operands)
    least, greatest = (end - operands.input_zero_point for end in operands.input_limits)
    chunk = safe_chunk(microkernel, filters, max(-least, greatest))
    shape = (*image.shape[:-3], *window.outputs, len(filters))
    return TileConvolution.of(
        window.without_fill(),
        layer.epilogue(expression).changed(lambda view: view.reshaped(shape)),
        microkernel,
        packed_filters(microkernel, filters, chunk),
        (operands.input_zero_point, 0),
        chunk=chunk,
        total_type=DType.INT32 if is_narrow else DType.INT64,
    )


def _filters_and_expression(operands: GemmOperands) -> tuple[Array, Expression, bool]:
    """Returns the filters, the cheapest output expression, and whether that takes int32 sums."""
    if short := Int16Layer.of(operands):
        return short.filters, short.expression(operands.bounds), True
    bias = operands.initial_accumulators
    sums = add(RESULT, bias) if bias else RESULT
    if operands.wide or operands.multiplier is None:
        return operands.filters, operands.output_expression(sums), not operands.wide
    least, greatest = operands.accumulator_limits()
    requantizer = Requantizer(operands.multiplier, operands.output_zero_point, operands.bounds)
    expression = requantized_within(sums, requantizer, (int(least.min()), int(greatest.max())))
    return operands.filters, expression, True


def _is_int8_product(op: MatrixProduct) -> bool:
    return op.lhs.dtype is op.rhs.dtype is op.output.dtype is DType.INT8


@_candidate(BatchMatMul, BatchMatMulV2, MatMul, priority=30, when=_is_int8_product)
def batch_matmul(op: MatrixProduct, context: LoweringContext) -> list[Kernel] | None:
    x, matrices = product_operands(op, context)
    if not is_static((*x.shape, *matrices.shape)) or 0 in (*x.shape, *matrices.shape):
        return None
    *batch, rows, depth = shape_hint(x.shape)
    columns = shape_hint(matrices.shape)[-2]
    depth_stride = shape_hint(matrices.strides)[-1]
    if depth * columns <= _TINY_MATRIX or depth > _MAX_DEPTH or depth_stride > MAX_GATHER_STRIDE:
        return None
    # For one row, the portable kernel's vectors along the columns beat a transposition.
    if context.target.isa.lanes > 1 and rows == 1 and depth_stride != 1:
        return None
    copies: list[Kernel] = []
    if merge_axes([x])[0].strides not in ((), (1,)):
        x, copies = dense_copy(x)
    window = Window(x.reshaped((*batch, 1, rows, depth)), (1, rows))
    microkernel = _microkernel_type(context.target.isa)(
        min(pixels_in_tile(window), rows),
        depth,
        columns,
        input_bytes=1,
        has_input_zero_point=True,
        has_weight_zero_point=op.rhs.zero_point != 0,
    )
    requantizer = Requantizer(op.multiplier(), op.output.zero_point, op.output.dtype.limits)
    bound = depth * _MAX_PRODUCT
    biases = microkernel.biases_scratch()
    sums = add(RESULT, biases) if biases else RESULT
    epilogue = context.epilogue(requantized_within(sums, requantizer, (-bound, bound)))
    layer = TileConvolution.of(
        window,
        epilogue.changed(lambda view: view.expanded(len(batch))),
        microkernel,
        View.scratch(DType.INT32, (microkernel.weight_bytes(columns, microkernel.steps) // 4,)),
        (op.lhs.zero_point, op.rhs.zero_point),
        chunk=microkernel.steps,
    )
    return [*copies, TileBatchMatMul(layer, matrices, biases)]
