"""Lowers int8 layers and pools, and 16x8 depthwise layers, to assembly for Cortex-M4 and M55.

A layer that those kernels cannot take is declined, and gets the portable kernels.
"""

from functools import partial

from roundel.ir import DType
from roundel.kernels.candidates import with_feature
from roundel.kernels.cortex_m.channel_planes import MAX_TAPS
from roundel.kernels.cortex_m.dsp_convolution import DspConvolution
from roundel.kernels.cortex_m.dsp_depthwise import DspDepthwise, fits_registers
from roundel.kernels.cortex_m.dsp_packed_convolution import (
    DspPackedConvolution,
    suits_packed_convolution,
)
from roundel.kernels.cortex_m.dsp_pooling import LANES, DspAveragePool, suits_dsp_pooling
from roundel.kernels.cortex_m.epilogues import int16_channel_params
from roundel.kernels.cortex_m.helium_convolution import HeliumConvolution
from roundel.kernels.cortex_m.helium_depthwise import HeliumDepthwise
from roundel.kernels.cortex_m.requantize import ChannelParams
from roundel.kernels.gemm.matmul import as_window
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.pool import Pool
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.lowering.nn.convolution import (
    conv_operands,
    fully_connected_operands,
    window_of,
)
from roundel.kernels.lowering.nn.pooling import average_pool
from roundel.kernels.lowering.registry import LoweringContext, lowering_candidate
from roundel.kernels.view import View
from roundel.lang.targets import Target
from roundel.lang.targets.dsp import has_dsp_without_helium, has_helium
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.ops.nn.pooling import AveragePool2D
from roundel.ops.nn.weighted import Weighted


def _is_int8(op: Weighted) -> bool:
    return op.x.dtype is op.output.dtype is DType.INT8


# Requantization and the store are part of the assembly, so no epilogue can be fused.
_candidate = partial(
    lowering_candidate, priority=30, isa=with_feature("dsp"), when=_is_int8, fuses_epilogue=False
)


@_candidate(Conv2D, DepthwiseConv2D)
def convolution(op: Conv2D | DepthwiseConv2D, context: LoweringContext) -> list[Kernel] | None:
    layer = conv_operands(op, context)
    # With one input channel, a depthwise convolution is an ordinary one.
    is_depthwise = isinstance(op, DepthwiseConv2D) and op.x.shape[3] != 1
    build = _depthwise if is_depthwise else _gemm
    window = window_of(op, context, layer.x)
    return build(context.target, window, layer.gemm, context.view(op.output))


@_candidate(FullyConnected)
def fully_connected(op: FullyConnected, context: LoweringContext) -> list[Kernel] | None:
    layer = fully_connected_operands(op, context)
    output = context.view(op.output).reshaped([layer.x.shape[0], 1, op.channels])
    return _gemm(context.target, as_window(layer.x), layer.gemm, output)


def _is_16x8(op: Weighted) -> bool:
    return op.x.dtype is op.output.dtype is DType.INT16


@_candidate(DepthwiseConv2D, when=_is_16x8)
def int16_depthwise(op: DepthwiseConv2D, context: LoweringContext) -> list[Kernel] | None:
    if op.x.shape[3] == 1 or 0 in op.x.shape:
        return None
    layer = conv_operands(op, context)
    window, output = window_of(op, context, layer.x), context.view(op.output)
    return _planar(context.target, window, int16_channel_params(layer.gemm), output)


@lowering_candidate(
    AveragePool2D,
    priority=30,
    isa=has_dsp_without_helium,
    when=lambda op: op.x.dtype is DType.INT8 and op.averages_stored_values,
)
def average_pool_by_words(op: AveragePool2D, context: LoweringContext) -> list[Kernel]:
    (pool,) = average_pool(op, context)
    if isinstance(pool, Pool) and suits_dsp_pooling(pool.window):
        sums = View.scratch(DType.INT16, (LANES,))
        return [DspAveragePool(pool.window, pool.epilogue, pool.reducer, sums)]
    return [pool]


def _gemm(
    target: Target, window: Window, operands: GemmOperands, output: View
) -> list[Kernel] | None:
    layer = ChannelParams.of(operands, window.image)
    if layer is None or layer.filters.shape[3] != window.image.shape[-1]:
        return None
    window, fill = _without_fill(window)
    if has_helium(target.isa):
        return [HeliumConvolution.of(window, layer, output, fill)]
    kernel = DspPackedConvolution if suits_packed_convolution(window, layer) else DspConvolution
    return [kernel.of(window, layer, output, fill)]


def _depthwise(
    target: Target, window: Window, operands: GemmOperands, output: View
) -> list[Kernel] | None:
    return _planar(target, window, ChannelParams.of(operands, window.image), output)


def _planar(
    target: Target, window: Window, layer: ChannelParams | None, output: View
) -> list[Kernel] | None:
    on_helium = has_helium(target.isa)
    if layer is None or layer.filters[0].size > MAX_TAPS:
        return None
    if not (on_helium or fits_registers(window)):
        return None
    window, fill = _without_fill(window)
    if not (on_helium or layer.is_int4 or target.options.any_weights):
        layer = layer.with_common_shift()
    kernel = HeliumDepthwise if on_helium else DspDepthwise
    return [kernel.of(window, layer, output, fill, target.options.cache_bytes)]


def _without_fill(window: Window) -> tuple[Window, View]:
    """Passes the padding value as data, so that layers which differ in it share their code."""
    fill = window.image.stored_constant(window.padding.fill)
    return window.without_fill(), fill
