"""Lowers layers to the microcontroller kernels that are written in the kernel language.

They rank below the Cortex-M assembly. A layer that they decline gets the portable kernels.
"""

from functools import partial

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import is_static, product, size_hint
from roundel.kernels.gemm.matmul import as_window
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.convolution import (
    conv_operands,
    fully_connected_operands,
    window_of,
)
from roundel.kernels.lowering.nn.layer_operands import LayerOperands
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.microcontroller.paired_pixels import PairedPixelConvolution
from roundel.kernels.microcontroller.plane_depthwise import PlaneDepthwise
from roundel.lang import I32
from roundel.lang.targets.cortex_m import Armv6M
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected

#: With fewer output channels, or a shorter filter, packing the inputs costs more than it saves.
_MIN_PAIRED = 4
#: A patch may always take this much RAM, and otherwise as much as its image.
_SMALL_PATCH_BYTES = 512
#: Without padding, a copy to a plane pays only if an input is read this often on average.
_MIN_PLANE_USES = 1.5

_on_armv6m = partial(lowering_candidate, priority=20, isa=lambda isa: isinstance(isa, Armv6M))


def _is_plain(window: Window, layer: LayerOperands) -> bool:
    """Checks for a layer of fixed size with constant weights, that is float or all integer."""
    sizes = (*window.image.shape, *window.outputs, *layer.gemm.weights.shape)
    return is_static(sizes) and 0 not in sizes and layer.gemm.is_packable and not layer.setup


@lowering_candidate(DepthwiseConv2D, priority=20, isa=lambda isa: isinstance(isa, Microcontroller))
def depthwise(op: DepthwiseConv2D, context: LoweringContext) -> list[Kernel] | None:
    layer, isa = conv_operands(op, context), context.target.isa
    window, depth = window_of(op, context, layer.x), op.x.shape[3]
    if depth == 1:
        return _paired(window, layer, context) if isinstance(isa, Armv6M) else None
    if not _is_plain(window, layer):
        return None
    taps = window.row_axis.taps * window.column_axis.taps
    uses = size_hint(product(window.outputs)) * taps / size_hint(product(op.x.shape[1:3]))
    if window.padding.is_empty and uses < _MIN_PLANE_USES:
        return None
    if layer.gemm.is_float:
        # The lanes of a vector must be consecutive channels of the input.
        suits = isa.lanes == 1 or depth == op.channels
    else:
        suits = isa.lanes == 1 and layer.gemm.accumulator_type == I32
    return (
        [PlaneDepthwise.of(context.target, window, layer.gemm, layer.epilogue)] if suits else None
    )


@_on_armv6m(Conv2D)
def convolution(op: Conv2D, context: LoweringContext) -> list[Kernel] | None:
    layer = conv_operands(op, context)
    return _paired(window_of(op, context, layer.x), layer, context)


@_on_armv6m(FullyConnected)
def fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel] | None:
    layer = fully_connected_operands(op, context)
    shape, finish = (layer.x.shape[0], 1, op.channels), layer.epilogue
    layer = layer._replace(epilogue=lambda sums: finish(sums).changed(lambda v: v.reshaped(shape)))
    return _paired(as_window(layer.x), layer, context)


def _paired(window: Window, layer: LayerOperands, context: LoweringContext) -> list[Kernel] | None:
    operands = layer.gemm
    if not _is_plain(window, layer) or window.image.dtype is not DType.INT8 or operands.is_int4:
        return None
    channels, _, _, depth = operands.filters.shape
    if operands.filters.dtype != np.int8 or depth != window.image.shape[-1]:
        return None
    steps = operands.filters[0].size
    if min(channels, steps) < _MIN_PAIRED or window.outputs == (1, 1):
        return None
    if steps * I32.bytes > max(window.image.size_in_bytes, _SMALL_PATCH_BYTES):
        return None
    return [PairedPixelConvolution.of(context.target, window, operands, layer.epilogue)]
