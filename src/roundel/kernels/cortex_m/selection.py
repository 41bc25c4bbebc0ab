"""Which layers have a Cortex-M kernel. For the others these return None."""

from dataclasses import replace

from roundel.ir import DType
from roundel.kernels.cortex_m.channel_planes import MAX_TAPS
from roundel.kernels.cortex_m.dsp_convolution import DspConvolution
from roundel.kernels.cortex_m.dsp_depthwise import DspDepthwise, fits_registers
from roundel.kernels.cortex_m.helium_convolution import HeliumConvolution
from roundel.kernels.cortex_m.helium_depthwise import HeliumDepthwise
from roundel.kernels.cortex_m.requantize import ChannelParams
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.view import View
from roundel.lang.targets import Target
from roundel.ops.nn.weighted import Weighted


def is_candidate(op: Weighted, target: Target) -> bool:
    """Nothing is fused after such a layer, since its finishing is part of the assembly."""
    return "dsp" in target.isa.features and op.x.dtype is op.output.dtype is DType.INT8


def convolution(
    target: Target, window: Window, linear: GemmOperands, output: View
) -> Kernel | None:
    layer = ChannelParams.of(linear, window.image)
    if layer is None or layer.filters.shape[3] != window.image.shape[-1]:
        return None
    window, fill = _without_fill(window)
    kernel = HeliumConvolution if "mve" in target.isa.features else DspConvolution
    return kernel.of(window, layer, output, fill)


def depthwise(target: Target, window: Window, linear: GemmOperands, output: View) -> Kernel | None:
    layer = ChannelParams.of(linear, window.image)
    has_helium = "mve" in target.isa.features
    if layer is None or layer.filters[0].size > MAX_TAPS:
        return None
    if not (has_helium or fits_registers(window)):
        return None
    window, fill = _without_fill(window)
    kernel = HeliumDepthwise if has_helium else DspDepthwise
    return kernel.of(window, layer, output, fill, target.options.cache_bytes)


def _without_fill(window: Window) -> tuple[Window, View]:
    """The zero point is data, so that layers which differ in it share their code."""
    fill = window.image.stored_constant(window.padding.fill)
    return replace(window, padding=window.padding._replace(fill=0)), fill
