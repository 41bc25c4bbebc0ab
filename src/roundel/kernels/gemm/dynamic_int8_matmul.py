"""Multiplies two int8 matrices that both come at run time, as in quantized attention.

Both have their zero points subtracted and are widened to int16 on each run, so that the int16
dot-product microkernel can take two K steps in one instruction.
"""

from collections.abc import Callable

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import is_static, size_hint
from roundel.kernels.arithmetic.formulas import subtract
from roundel.kernels.arithmetic.requantize import parameters
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.gemm.conv_gemm import ConvGemm
from roundel.kernels.gemm.conv_gemm_plan import channels_last
from roundel.kernels.gemm.microkernels.base import Int16DotMicrokernel
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.gemm.panels import KLoop
from roundel.kernels.gemm.tiling import choose_tile, max_tile_pixels
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.map import Map
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Value
from roundel.lang.targets import Isa, Target

#: With fewer rows or channels, pairing an operand takes as long as it saves.
_MIN_SIDE = 8


def suits_dynamic_int8_matmul(target: Target, x: View, operands: GemmOperands) -> bool:
    *_, channels, _, _, depth = operands.weights.shape
    return (
        target.isa.has_int16_dot
        and not (
            target.isa.has_lane_multiply or target.options.minimize_ram or operands.is_packable
        )
        and x.element.bits == operands.weights.element.bits == 8
        and operands.accumulator_type == I32
        and x.strides[-1] == 1
        and is_static([channels, depth])
        and min(map(size_hint, (x.shape[-2], channels, depth))) >= _MIN_SIDE
    )


@Formula
def _paired(_: Isa, low: Value, high: Value, zero_point: Value) -> Value:
    return (low - zero_point) & 0xFFFF | (high - zero_point) << 16


def _unbroadcast(matrices: View) -> View:
    """Shrinks broadcast batch axes to size 1."""
    for axis in range(matrices.rank - 2):
        if matrices.strides[axis] == 0:
            matrices = matrices.sliced(axis, 0, 1)
    return matrices


def _pack_pairs(isa: Isa, operands: GemmOperands) -> tuple[View, list[Kernel]]:
    """Packs the weights at run time as [*batch, K step, channel], with an int16 pair in each."""
    matrices, kernels = channels_last(operands.weights, isa)
    matrices = _unbroadcast(matrices)
    *batch, depth, channels = matrices.shape
    whole, is_odd = divmod(require_static(depth), 2)
    # The microkernel loads whole vectors, and the results of the padding lanes are not stored.
    padded_channels = require_static(channels) + -require_static(channels) % isa.lanes
    pairs = View.scratch(DType.INT32, (*batch, whole + is_odd, padded_channels))
    axis, (zero_point,) = len(batch), parameters(np.int32, operands.weight_zero_point)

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
    target: Target, x: View, operands: GemmOperands, make_epilogue: Callable[[Expression], Epilogue]
) -> list[Kernel]:
    """Returns the kernels. x is [*batch, rows, depth], the output [*batch, rows, 1, channels]."""
    *batch, rows, depth = x.shape
    channels, microkernel = operands.weights.shape[-4], Int16DotMicrokernel(target.isa)
    weights, kernels = _pack_pairs(target.isa, operands)
    weights = weights.broadcast((*batch, *weights.shape[-2:]))
    widened = View.scratch(DType.INT16, _unbroadcast(x).shape)
    centred = subtract(_unbroadcast(x), *parameters(np.int32, operands.input_zero_point))
    kernels.append(Map.of(Epilogue.of(widened, centred)))

    k_loop = KLoop(1, 1, depth, microkernel.depth)
    window = Window(widened.broadcast(x.shape).expanded(x.rank - 1), (rows, 1))
    height, _ = window.outputs_for(target.options.threads)
    pixels = max_tile_pixels(target, 2 * depth)
    tile = choose_tile(microkernel, height, 1, channels, size_hint(k_loop.steps), False, pixels)
    window = window.banded(
        target, target.options.cache_bytes // 2, tile.rows, microkernel.input_type
    )
    epilogue = make_epilogue(
        operands.bounded_output_expression(target, require_static(depth) * 255**2)
    )
    return [
        *kernels,
        ConvGemm(
            window, epilogue, k_loop, microkernel, tile, 1, weights, operands.initial_accumulators
        ),
    ]
