"""Chooses a contraction's product, tile and bands, and puts its weights in the order it reads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from roundel.ir import Array, Dim
from roundel.ir.dims import divide_exactly, is_static, size_hint
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.conv_gemm import ConvGemm, KLoop, PackedWeights
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.gemm.microkernels.bfloat16 import Bfloat16Microkernel, array_to_bfloat16
from roundel.kernels.gemm.microkernels.few_channels import SplitKMicrokernel
from roundel.kernels.gemm.microkernels.selection import (
    float_microkernel,
    int8_microkernel,
    int16_microkernel,
)
from roundel.kernels.gemm.operands import GemmOperands, byte_offset
from roundel.kernels.gemm.tiling import LIKELY_DIMS, Tile, choose_tile, max_tile_pixels
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import Kernel
from roundel.kernels.view import CACHE_LINE, View, merge_axes, require_static
from roundel.lang import I32, U16
from roundel.lang.targets import Isa, Target

#: With no more outputs than this, fetching wider weights costs more than widening them.
_FEW_PIXELS = 4
#: What halving a sum's lanes costs, counted in steps.
_FOLD_STEPS = 2.5
#: In multiples of the fastest cache: weights that may still be in the next from the last run.
_NEAR_WEIGHTS = 16


def conv_gemm(
    target: Target,
    window: Window,
    linear: GemmOperands,
    finish: Callable[[Expression], Epilogue],
    band: int | None = None,
    *,
    small: bool = False,
) -> list[Kernel]:
    """`finish` completes the layer's own expression with what was fused after it.

    `band` is the rows of a call, if it has only a few. A `small` kernel is slow, for rare use.
    """
    *_, channels, _, _, depth = linear.weights.shape
    groups = require_static(divide_exactly(window.image.shape[-1], depth) or 1)
    per_group = channels if groups == 1 else require_static(channels) // groups
    packed = linear.is_packable and 0 not in linear.weights.shape and not small
    product = _choose_product(target, window, linear, packed=packed)
    product = (
        _narrowed(target, product, window, depth, require_static(per_group)) if packed else product
    )
    walk = _walk(window, depth, product)
    height, width = window.outputs_for(target.options.threads)
    pixels = max_tile_pixels(target, _pixel_bytes(window, product))
    steps = size_hint(walk.steps)
    tile = choose_tile(product, band or height, width, per_group, steps, linear.is_float, pixels)
    tile = Tile(1, 1, min(tile.channels, 4 * target.isa.lanes)) if small else tile
    widened = product.prefers_int16 and size_hint(window.rows * window.outputs[1]) > _FEW_PIXELS
    rounded = product.input_type == U16
    stored_bytes = linear.filters.itemsize if packed else linear.weights.element.bytes
    element_bytes = 2 if widened or rounded else 1 if product.has_weight_offset else stored_bytes
    weight_bytes = size_hint(channels * walk.steps) * walk.depth * element_bytes
    # Small weights stay cached whatever happens. Large ones are fetched once for each band.
    least = target.options.cache_bytes // 2
    band_bytes = (
        least
        if target.options.minimize_ram
        else max(least, min(weight_bytes // groups, 8 * target.options.cache_bytes))
    )
    # Each group reads only its own part of a band.
    band_bytes *= 1 if target.options.minimize_ram else groups
    window = window.banded(target, band_bytes, tile.rows, product.input_type)

    if not packed:
        matrices, copies = channels_last(linear.weights, target.isa)
        matrices = matrices.broadcast((*window.image.shape[:-3], *matrices.shape[-2:]))
        product = replace(
            product,
            input_zero_point=linear.input_zero_point + window.stored_offset,
            weight_zero_point=linear.weight_zero_point + matrices.stored_offset,
            accumulator_type=linear.accumulator_type,
        )
        epilogue = finish(linear.output_expression(RESULT))
        kernel = ConvGemm(
            window, epilogue, walk, product, tile, groups, matrices, linear.initial_accumulators
        )
        return [*copies, kernel]
    filters = linear.filters.astype(np.int16) if widened else linear.filters
    filters = array_to_bfloat16(filters) if rounded else filters
    view = View.constant(_panels(product, filters, walk, groups, tile.channels))
    prefetch = target.isa.lanes > 1 and not target.options.minimize_ram and weight_bytes > least
    span_bytes = product.span * walk.depth * view.element.bytes
    window = replace(window, band_rows=band or window.band_rows)
    is_far = weight_bytes > _NEAR_WEIGHTS * target.options.cache_bytes
    lines = _prefetches(window, tile, tile.channels * span_bytes, is_far=is_far) if prefetch else 0
    weights = PackedWeights(
        view,
        require_static(walk.steps) * walk.depth,
        lines,
        product.span,
        tile.channels * product.has_weight_offset,
    )
    bias, expression = linear.fold_zero_points(target, window.stored_offset)
    grain = tile.channels if groups == 1 else require_static(per_group)
    divided = _divides_by_channels(target, window, grain, require_static(channels), weight_bytes)
    return [
        ConvGemm(window, finish(expression), walk, product, tile, groups, weights, bias, divided)
    ]


def _pixel_bytes(window: Window, product: Microkernel) -> Dim:
    """How far apart the inputs of two neighbouring outputs are."""
    axis, slide = (-3, window.row_axis) if window.outputs[1] == 1 else (-2, window.column_axis)
    element = product.input_type or window.image.element
    return window.image.strides[axis] * slide.stride * element.bytes


def _divides_by_channels(
    target: Target, window: Window, grain: int, channels: int, weight_bytes: int
) -> bool:
    """Threads that divide the rows find inputs in their own caches, but all read all weights."""

    def slowest_share(length: int, piece: int) -> float:
        return min(-(-length // (piece * target.options.threads)) * piece / length, 1)

    if target.options.threads == 1 or channels <= grain:
        return False
    if not isinstance(window.rows, int):
        return weight_bytes > 4 * target.options.cache_bytes
    by_rows = slowest_share(max(window.rows, 1), 1)
    by_channels = slowest_share(channels, grain)
    is_heavy = weight_bytes > 16 * max(window.image.size_in_bytes, target.options.cache_bytes)
    return by_channels * (0.9 if is_heavy else 1.2) < by_rows


def _choose_product(
    target: Target, window: Window, linear: GemmOperands, *, packed: bool
) -> Microkernel:
    if linear.is_float and window.image.strides[-1] == 1:
        in_pairs = packed and target.options.bfloat16 and linear.filters.shape[-1] % 2 == 0
        return Bfloat16Microkernel(target.isa) if in_pairs else float_microkernel(target.isa)
    if not packed or linear.accumulator_type != I32 or window.image.strides[-1] != 1:
        return Microkernel(target.isa, accumulator_type=linear.accumulator_type)
    filters = linear.filters
    if window.image.element.bits == 8 and filters.itemsize <= 2:
        rows, runs, length, _ = _walk(window, filters.shape[-1], Microkernel(target.isa))
        pixels = window.rows * window.outputs[1]
        pixels = pixels if isinstance(pixels, int) else min(LIKELY_DIMS)
        product = int8_microkernel(
            target.isa, pixels=pixels, runs=rows * runs, length=require_static(length)
        )
        if product.min_weight <= filters.min() and filters.dtype == np.int8:
            return product
        if product.depth >= 4 and byte_offset(filters, product.min_weight) is not None:
            return replace(product, has_weight_offset=True)
    return int16_microkernel(target.isa) if filters.itemsize <= 2 else Microkernel(target.isa)


def _panels(product: Microkernel, filters: Array, walk: KLoop, groups: int, channels: int) -> Array:
    """As [group, one panel after another]."""
    offset = byte_offset(filters, product.min_weight) if product.has_weight_offset else None
    if offset is not None:
        filters = (filters + np.int16(offset)).astype(np.int8)
    panels = []
    for group in np.split(_in_steps(filters, walk), groups):
        for first in range(0, len(group), channels):
            parts = [group[first : first + channels]]
            if offset is not None:
                lanes = product.blocks(len(parts[0]))[0].lanes
                parts.append(_in_steps(np.full((lanes, filters[0].size), offset, np.int8), walk))
            panels.append(np.hstack([product.pack(p).reshape(p.shape[1], -1) for p in parts]))
    return np.concatenate(panels, axis=None).reshape(groups, -1)


def _narrowed(
    target: Target, product: Microkernel, window: Window, depth: Dim, channels: int
) -> Microkernel:
    """With several steps to a vector, if the channels leave room and that takes fewer of them."""
    is_float = window.image.element.is_float
    plain = _walk(window, depth, product)
    is_by_words = product.input_type is not None or is_float
    if (
        target.isa.lanes < 8
        or not is_by_words
        or (target.options.strict and is_float)
        or product.has_weight_offset
        or product.prefers_int16
        or window.image.strides[-1] != 1
    ):
        return product
    best, least = product, float(require_static(plain.steps))
    for folds in (2, 4):
        narrow = SplitKMicrokernel(
            target.isa, accumulator_type=product.accumulator_type, inner=product, folds=folds
        )
        walk = plain._replace(depth=narrow.depth)
        # A short step meets some inputs again with zeros, which would make NaN of an infinity.
        if channels * folds > target.isa.lanes or (
            is_float and require_static(walk.run_length) % walk.depth
        ):
            continue
        if (cost := require_static(walk.steps) + _FOLD_STEPS * (folds // 2)) < least:
            best, least = narrow, cost
    return best


def _walk(window: Window, channels: Dim, product: Microkernel) -> KLoop:
    """A whole row of the filter is one run, if its pixels are next to each other."""
    _, column_stride, channel_stride = window.image.strides[-3:]
    row_axis, column_axis = window.row_axis, window.column_axis
    if column_axis.taps == 1 or column_stride * column_axis.dilation == channels * channel_stride:
        return KLoop(row_axis.taps, 1, column_axis.taps * channels, product.depth)
    return KLoop(row_axis.taps, column_axis.taps, channels, product.depth)


def _in_steps(filters: Array, walk: KLoop) -> Array:
    """As [channel, step, depth], with zeros for what a short last step reads again or lacks."""
    length = require_static(walk.run_length)
    runs = filters.reshape(len(filters), -1, length)
    if rest := length % walk.depth:
        whole = length - rest
        zeros = np.zeros((*runs.shape[:2], walk.depth - rest), runs.dtype)
        parts = [runs[..., :whole], zeros, runs[..., whole:]] if whole else [runs, zeros]
        runs = np.concatenate(parts, axis=2)
    return runs.reshape(len(filters), -1, walk.depth)


def _prefetches(window: Window, tile: Tile, step_bytes: int, *, is_far: bool) -> int:
    """Enough to fetch the next panel, often from DRAM, while the tiles use this one."""
    height, width = window.outputs
    rows = height if isinstance(height, int) else min(LIKELY_DIMS)
    tiles = -(-min(window.band_rows or rows, rows) // tile.rows) * -(
        -require_static(width) // tile.columns
    )
    is_worth_it = tiles > 1 or is_far or not isinstance(height, int)
    return -(-step_bytes // (max(tiles, 1) * CACHE_LINE)) if is_worth_it else 0


def channels_last(weights: View, isa: Isa) -> tuple[View, list[Kernel]]:
    """Run-time weights as [*batch, step, channel], copied only if channels are not neighbours."""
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
