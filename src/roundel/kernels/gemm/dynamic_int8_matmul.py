"""Products of two matrices of bytes that both come at run time, as in quantized attention.

Both lose their zero points and become int16, so that one instruction takes two steps of a sum.
"""

from collections.abc import Callable

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import is_static, size_hint
from roundel.kernels.arithmetic.formulas import subtract
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.conv_gemm import ConvGemm, KLoop
from roundel.kernels.gemm.conv_gemm_plan import channels_last
from roundel.kernels.gemm.microkernels.base import Int16DotMicrokernel
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.gemm.tiling import choose_tile, max_tile_pixels
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.map import Map
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Value
from roundel.lang.targets import Isa, Target

#: With fewer rows or channels, pairing an operand takes as long as it saves.
_LEAST_SIDE = 8


def suits_dynamic_int8_matmul(target: Target, x: View, linear: GemmOperands) -> bool:
    *_, channels, _, _, depth = linear.weights.shape
    return (
        target.isa.has_int16_dot
        and not (target.isa.has_lane_multiply or target.options.minimize_ram or linear.is_packable)
        and x.element.bits == linear.weights.element.bits == 8
        and linear.accumulator_type == I32
        and x.strides[-1] == 1
        and is_static([channels, depth])
        and min(map(size_hint, (x.shape[-2], channels, depth))) >= _LEAST_SIDE
    )


@Formula
def _paired(_: Isa, low: Value, high: Value, zero_point: Value) -> Value:
    return (low - zero_point) & 0xFFFF | (high - zero_point) << 16


def _distinct(matrices: View) -> View:
    """Without the repeats of a broadcast."""
    for axis in range(matrices.rank - 2):
        if matrices.strides[axis] == 0:
            matrices = matrices.sliced(axis, 0, 1)
    return matrices


def _in_pairs(isa: Isa, linear: GemmOperands) -> tuple[View, list[Kernel]]:
    """The weights as [*batch, step, channel], each with the next of its sum behind it."""
    matrices, kernels = channels_last(linear.weights, isa)
    matrices = _distinct(matrices)
    *batch, depth, channels = matrices.shape
    whole, is_odd = divmod(require_static(depth), 2)
    # A product loads whole vectors, and does not store what it makes of the spare lanes.
    room = require_static(channels) + -require_static(channels) % isa.lanes
    pairs = View.scratch(DType.INT32, (*batch, whole + is_odd, room))
    axis, (zero_point,) = len(batch), parameters(np.int32, linear.weight_zero_point)

    def pair(first: int, count: int, low: View, high: View) -> None:
        output = pairs.sliced(axis, first, count).sliced(axis + 1, 0, channels)
        kernels.append(Map.of(Epilogue.of(output, _paired(low, high, zero_point))))

    pair(0, whole, *(matrices.stepped(axis, first, whole, 2) for first in (0, 1)))
    if is_odd:
        # A short last step backs up by one input, which must count for nothing.
        pair(whole, 1, zero_point, matrices.sliced(axis, 2 * whole, 1))
    strides = tuple(2 * stride for stride in pairs.strides)
    return View(pairs.buffer, DType.INT16, pairs.shape, strides), kernels


def dynamic_int8_matmul(
    target: Target, x: View, linear: GemmOperands, finish: Callable[[Expression], Epilogue]
) -> list[Kernel]:
    """x is [*batch, rows, depth], and the epilogue [*batch, rows, 1, channels]."""
    *batch, rows, depth = x.shape
    channels, product = linear.weights.shape[-4], Int16DotMicrokernel(target.isa)
    weights, kernels = _in_pairs(target.isa, linear)
    weights = weights.broadcast((*batch, *weights.shape[-2:]))
    words = View.scratch(DType.INT16, _distinct(x).shape)
    centred = subtract(_distinct(x), *parameters(np.int32, linear.input_zero_point))
    kernels.append(Map.of(Epilogue.of(words, centred)))

    walk = KLoop(1, 1, depth, product.depth)
    window = Window(words.broadcast(x.shape).expanded(x.rank - 1), (rows, 1))
    height, _ = window.outputs_for(target.options.threads)
    pixels = max_tile_pixels(target, 2 * depth)
    tile = choose_tile(product, height, 1, channels, size_hint(walk.steps), False, pixels)
    window = window.banded(target, target.options.cache_bytes // 2, tile.rows, product.input_type)
    epilogue = finish(linear.bounded_output_expression(target, require_static(depth) * 255**2))
    return [
        *kernels,
        ConvGemm(window, epilogue, walk, product, tile, 1, weights, linear.initial_accumulators),
    ]
