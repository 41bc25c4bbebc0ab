"""Plans a `ConvGemm`: picks its microkernel, tile and cache blocking, and packs its weights."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import (
    divide_exactly,
    evaluate,
    free_symbols,
    is_static,
    product,
    size_hint,
)
from roundel.ir.mapping import drop_pages
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.blocking import (
    LARGE_MATRIX_BYTES,
    Channels,
    divide_among_threads,
    prefetch_lines,
    with_every_height,
)
from roundel.kernels.gemm.byte_pair_plan import byte_pair_gemm
from roundel.kernels.gemm.conv_gemm import ConvGemm
from roundel.kernels.gemm.inner_product_plan import inner_product_gemm
from roundel.kernels.gemm.k_blocking import Product, k_blocks
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.gemm.microkernels.bfloat16 import Bfloat16Microkernel
from roundel.kernels.gemm.microkernels.few_channels import SplitKMicrokernel
from roundel.kernels.gemm.microkernels.float16 import float16_microkernel
from roundel.kernels.gemm.microkernels.int4 import Int4Microkernel
from roundel.kernels.gemm.microkernels.narrow_weights import (
    NarrowWeightsMicrokernel,
    narrow_weights_microkernel,
)
from roundel.kernels.gemm.microkernels.selection import (
    float_microkernel,
    int8_microkernel,
    int16_microkernel,
)
from roundel.kernels.gemm.operands import GemmOperands, byte_offset
from roundel.kernels.gemm.packing import packed_panels
from roundel.kernels.gemm.panels import KLoop, PackedWeights
from roundel.kernels.gemm.strassen_plan import strassen_gemm
from roundel.kernels.gemm.tiling import LIKELY_DIMS, Tile, choose_tile, max_tile_pixels
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.view import View, merge_axes, require_static
from roundel.lang import I32, U16
from roundel.lang.targets import Isa, Target

#: With no more outputs than this, fetching wider weights costs more than widening them.
_FEW_PIXELS = 4
#: The cost of one pairwise sum of an accumulator's lanes, counted in K steps.
_LANE_SUM_STEPS = 2.5
#: Of the 32 that Arm's scalar float unit has, so many leave the scheduler some to spare.
_SCALAR_FLOAT_REGISTERS = 24


def conv_gemm(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
    band: int | None = None,
    *,
    small: bool = False,
) -> list[Kernel]:
    """Returns the kernels for a convolution or matmul.

    `make_epilogue` extends the layer's output expression with the operators fused after it. `band`
    is the rows per call, if there are only a few. A `small` kernel is compact but slow, for a
    fallback that rarely runs.
    """

    def broadcast(expression: Expression) -> Epilogue:
        """A plan may add scales for each channel, which a caller with no bias does not expect."""
        epilogue = make_epilogue(expression)
        return Epilogue.of(epilogue.output, epilogue.expression)

    whole = Product(window, operands, broadcast)
    blocks = [whole] if small else k_blocks(target, whole)
    return [kernel for block in blocks for kernel in _plan(target, block, band, small=small)]


def _plan(target: Target, block: Product, band: int | None, *, small: bool) -> list[Kernel]:
    window, operands, make_epilogue = block
    *_, channels, _, _, depth = operands.weights.shape
    groups = require_static(divide_exactly(window.image.shape[-1], depth) or 1)
    per_group = channels if groups == 1 else require_static(channels) // groups
    packed = operands.is_packable and 0 not in operands.weights.shape and not small
    microkernel = _choose_microkernel(target, window, operands, packed=packed)
    if packed:
        microkernel = _with_split_k(target, microkernel, window, depth, require_static(per_group))
        microkernel = _with_narrow_weights(target, microkernel, window, operands)
    k_loop = _plan_k_loop(window, depth, microkernel)
    is_plain = type(microkernel) is Microkernel and window.image.strides[-1] == 1
    may_pair = packed and is_plain and operands.is_float and groups == 1
    if may_pair and (paired := inner_product_gemm(target, window, k_loop, operands, make_epilogue)):
        return [paired]
    if may_pair and (halved := strassen_gemm(target, window, operands, make_epilogue)):
        return [halved]
    is_widened = microkernel.prefers_int16 and window.image.element.bits == 8 and groups == 1
    if is_widened and (narrow := byte_pair_gemm(target, window, k_loop, operands, make_epilogue)):
        return [narrow]
    widened = microkernel.prefers_int16 and size_hint(window.rows * window.outputs[1]) > _FEW_PIXELS
    in_16_bits = microkernel.input_type == U16 or operands.in_float16
    if widened or in_16_bits or isinstance(microkernel, NarrowWeightsMicrokernel):
        element_bytes = 2
    elif microkernel.has_weight_offset:
        element_bytes = 1
    else:
        element_bytes = operands.filter_type.itemsize if packed else operands.weights.element.bytes
    weight_bytes = size_hint(channels * k_loop.steps) * k_loop.depth * element_bytes
    pixels = max_tile_pixels(target, _pixel_bytes(window, microkernel))

    def tile_for(rows: Dim, length: Dim) -> Tile:
        shape = band or rows, window.outputs[1], length
        return choose_tile(microkernel, *shape, size_hint(k_loop.steps), operands.is_float, pixels)

    if packed:
        is_requantized = operands.multiplier is not None
        size = operands.output_type.numpy.itemsize if is_requantized else 4
        output = Channels(require_static(channels), groups, size)
        division = divide_among_threads(target, window, output, weight_bytes, tile_for)
        tile = division.tile
    else:
        tile = tile_for(window.outputs_for(target.options.threads)[0], per_group)
        tile = Tile(1, 1, min(tile.channels, 4 * target.isa.lanes)) if small else tile
    if packed and operands.is_float and groups == 1:
        tile = with_every_height(tile, window, weight_bytes)
    band_bytes = half_cache = target.options.cache_bytes // 2
    if not target.options.minimize_ram:
        # Small weights stay cached anyway. Large ones are fetched again for each band, so they get
        # larger bands. Each group reads only its own part of a band.
        group_bytes = min(weight_bytes // groups, 8 * target.options.cache_bytes)
        band_bytes = max(half_cache, group_bytes) * groups
    window = window.banded(target, band_bytes, tile.band_multiple, microkernel.input_type)

    if not packed:
        matrices, copies = channels_last(operands.weights, target.isa)
        matrices = matrices.broadcast((*window.image.shape[:-3], *matrices.shape[-2:]))
        microkernel = replace(
            microkernel,
            input_zero_point=operands.input_zero_point + window.stored_offset,
            weight_zero_point=operands.weight_zero_point + matrices.stored_offset,
            accumulator_type=operands.accumulator_type,
        )
        epilogue = make_epilogue(operands.output_expression(RESULT))
        bias = operands.initial_accumulators
        kernel = ConvGemm(window, epilogue, k_loop, microkernel, tile, groups, matrices, bias)
        return [*copies, kernel]
    view = packed_panels(microkernel, operands, k_loop, groups, tile.channels, widened=widened)
    span_bytes = microkernel.span * k_loop.depth * view.element.bytes
    window = replace(window, band_rows=band or window.band_rows)
    lines = prefetch_lines(target, window, tile, span_bytes, weight_bytes)
    weights = PackedWeights(
        view,
        require_static(k_loop.steps) * k_loop.depth // microkernel.weights_per_element,
        lines,
        microkernel.span,
        tile.channels if microkernel.has_weight_offset else 0,
    )
    bias, expression = operands.fold_zero_points(target, window.stored_offset)
    epilogue, axis = make_epilogue(expression), division[1:]
    return [ConvGemm(window, epilogue, k_loop, microkernel, tile, groups, weights, bias, *axis)]


def _pixel_bytes(window: Window, microkernel: Microkernel) -> Dim:
    """Returns the distance in bytes between the inputs of two adjacent outputs."""
    axis, window_axis = (
        (-3, window.row_axis) if window.outputs[1] == 1 else (-2, window.column_axis)
    )
    element = microkernel.input_type or window.image.element
    return window.image.strides[axis] * window_axis.stride * element.bytes


def _choose_microkernel(
    target: Target, window: Window, operands: GemmOperands, *, packed: bool
) -> Microkernel:
    if operands.in_float16:
        return float16_microkernel(target.isa, size_hint(product(operands.weights.shape[-3:])))
    if operands.is_float and packed and target.options.strict and target.isa.flushes_subnormals:
        # The arithmetic is scalar anyway, and vector accumulators would have to be taken apart.
        return Microkernel(replace(target.isa, lanes=1, registers=_SCALAR_FLOAT_REGISTERS))
    if operands.is_float and window.image.strides[-1] == 1:
        in_pairs = (
            packed and target.options.bfloat16 and size_hint(operands.weights.shape[-1]) % 2 == 0
        )
        return Bfloat16Microkernel(target.isa) if in_pairs else float_microkernel(target.isa)
    if not packed or operands.accumulator_type != I32 or window.image.strides[-1] != 1:
        return Microkernel(target.isa, accumulator_type=operands.accumulator_type)
    if operands.is_int4 and target.options.minimize_ram:
        return Int4Microkernel(target.isa)
    filters = operands.filters
    if window.image.element.bits == 8 and filters.itemsize <= 2:
        rows, runs, length, _ = _plan_k_loop(window, filters.shape[-1], Microkernel(target.isa))
        pixels = window.rows * window.outputs[1]
        if not isinstance(pixels, int):
            is_image = window.outputs[1] != 1
            pixels = max(size_hint(pixels) if is_image else 0, min(LIKELY_DIMS))
        microkernel = int8_microkernel(
            target.isa, pixels=pixels, runs=rows * runs, length=require_static(length)
        )
        if microkernel.min_weight <= filters.min() and filters.dtype == np.int8:
            return microkernel
        if microkernel.depth >= 4 and byte_offset(filters, microkernel.min_weight) is not None:
            return replace(microkernel, has_weight_offset=True)
    return int16_microkernel(target.isa) if filters.itemsize <= 2 else Microkernel(target.isa)


def _with_narrow_weights(
    target: Target, microkernel: Microkernel, window: Window, operands: GemmOperands
) -> Microkernel:
    """Stores a large matrix in 16 bits, if it may meet only a few rows and that is exact."""
    is_plain = type(microkernel) is Microkernel and operands.is_float and target.isa.lanes >= 8
    size = 4 * size_hint(product(operands.weights.shape[-4:]))
    if not is_plain or window.outputs[1] != 1 or size < LARGE_MATRIX_BYTES:
        return microkernel
    if evaluate(window.rows, dict.fromkeys(free_symbols([window.rows]), 1)) > _FEW_PIXELS:
        return microkernel
    filters = operands.transient_filters()
    narrow = narrow_weights_microkernel(target.isa, filters)
    drop_pages(filters)
    return narrow or microkernel


def _with_split_k(
    target: Target, microkernel: Microkernel, window: Window, depth: Dim, channels: int
) -> Microkernel:
    """Wraps the microkernel in split-K, if the channels leave lanes idle and that is cheaper."""
    is_float = window.image.element.is_float
    plain = _plan_k_loop(window, depth, microkernel)
    has_word_steps = microkernel.input_type is not None or is_float
    if (
        target.isa.lanes < 8
        or not has_word_steps
        or (target.options.strict and is_float)
        or microkernel.has_weight_offset
        or microkernel.prefers_int16
        or window.image.strides[-1] != 1
    ):
        return microkernel
    best, least = microkernel, float(require_static(plain.steps))
    for splits in (2, 4):
        split = SplitKMicrokernel(
            target.isa,
            accumulator_type=microkernel.accumulator_type,
            inner=microkernel,
            splits=splits,
        )
        k_loop = plain._replace(depth=split.depth)
        # A short step multiplies some inputs again by zero, which would turn an infinity into NaN.
        if channels * splits > target.isa.lanes or (
            is_float and require_static(k_loop.run_length) % k_loop.depth
        ):
            continue
        if (cost := require_static(k_loop.steps) + _LANE_SUM_STEPS * (splits // 2)) < least:
            best, least = split, cost
    return best


def _plan_k_loop(window: Window, channels: Dim, microkernel: Microkernel) -> KLoop:
    """Plans the K loop. A whole filter row is one run if its pixels are contiguous in memory."""
    _, column_stride, channel_stride = window.image.strides[-3:]
    row_axis, column_axis = window.row_axis, window.column_axis
    if column_axis.taps == 1 or column_stride * column_axis.dilation == channels * channel_stride:
        return KLoop(row_axis.taps, 1, column_axis.taps * channels, microkernel.depth)
    return KLoop(row_axis.taps, column_axis.taps, channels, microkernel.depth)


def channels_last(weights: View, isa: Isa) -> tuple[View, list[Kernel]]:
    """Returns run-time weights as [*batch, K, channel], copying only if channels are strided."""
    *batch, channels, height, width, depth = weights.shape
    rank = len(batch)
    moved = weights.transposed([*range(rank), rank + 1, rank + 2, rank + 3, rank])
    matrix = (height * width * depth, channels)
    if height == width == 1 and (moved.strides[-1] == 1 or channels == 1):
        return moved.restrided((*batch, *matrix), (*moved.strides[:rank], moved.strides[-2], 1)), []
    if isa.lanes == 1 and is_static(weights.shape) and not batch and 0 not in matrix:
        # Without vectors any strides will do, and a device has no room for the copy.
        (run,) = merge_axes([weights.at(0)])
        if run.strides == (1,):
            return weights.restrided(matrix, (1, weights.strides[0])), []
    for axis in range(rank):
        if moved.strides[axis] == 0:
            moved = moved.sliced(axis, 0, 1)
    dense, copies = dense_copy(moved)
    return dense.reshaped((*moved.shape[:rank], *matrix)), copies
