"""Chooses a contraction's product, tile and bands, and puts its weights in the order it reads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from roundel.ir import Array, Dim
from roundel.ir.dims import divide_exactly, example
from roundel.kernels.contract import Contract, PackedWeights, Walk
from roundel.kernels.copy import Copy
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.kernel import Kernel
from roundel.kernels.linear import Linear, byte_offset
from roundel.kernels.tiling import LIKELY_LENGTHS, Tile, choose_tile
from roundel.kernels.view import CACHE_LINE, View, static
from roundel.kernels.window import Window
from roundel.lang import I32
from roundel.lang.targets import Target
from roundel.lang.targets.product import Product
from roundel.lang.targets.product_choice import byte_product, float_product, word_product

#: With no more outputs than this, fetching wider weights costs more than widening them.
_FEW_PIXELS = 4


def contract(
    target: Target, window: Window, linear: Linear, finish: Callable[[Expression], Epilogue]
) -> list[Kernel]:
    """`finish` completes the layer's own expression with what was fused after it."""
    *_, channels, _, _, depth = linear.weights.shape
    groups = static(divide_exactly(window.image.shape[-1], depth) or 1)
    per_group = channels if groups == 1 else static(channels) // groups
    packed = linear.is_packable and 0 not in linear.weights.shape
    product = _choose_product(target, window, linear, packed=packed)
    walk = _walk(window, depth, product)
    outputs = window.outputs_for(target.threads)
    tile = choose_tile(product, *outputs, per_group, example(walk.steps), linear.is_float)
    widened = product.prefers_words and example(window.rows * window.outputs[1]) > _FEW_PIXELS
    stored_bytes = linear.filters.itemsize if packed else linear.weights.element.bytes
    element_bytes = 2 if widened else 1 if product.is_offset else stored_bytes
    weight_bytes = example(channels * walk.steps) * walk.depth * element_bytes
    # Small weights stay cached whatever happens. Large ones are fetched once for each band.
    small = target.cache_bytes // 2
    band_bytes = small if target.frugal else max(small, min(weight_bytes, 8 * target.cache_bytes))
    window = window.banded(band_bytes, tile.rows, product.input_type)

    if not packed:
        matrices, copies = _channels_last(linear.weights)
        matrices = matrices.broadcast((*window.image.shape[:-3], *matrices.shape[-2:]))
        zero_points = (
            linear.input_zero_point + window.bias,
            linear.weight_zero_point + matrices.bias,
        )
        product, epilogue = (
            type(product)(target, *zero_points, linear.summed),
            finish(linear.finished(RESULT)),
        )
        return [
            *copies,
            Contract(window, epilogue, walk, product, tile, groups, matrices, linear.start),
        ]

    filters = linear.filters.astype(np.int16) if widened else linear.filters
    view = View.constant(_panels(product, filters, walk, groups, tile.channels))
    prefetch = target.lanes > 1 and not target.frugal and weight_bytes > small
    span_bytes = product.span * walk.depth * view.element.bytes
    lines = _prefetches(window, tile, span_bytes) if prefetch else 0
    weights = PackedWeights(
        view,
        static(walk.steps) * walk.depth,
        lines,
        product.span,
        tile.channels * product.is_offset,
    )
    bias, expression = linear.folded(target, window.bias)
    divided = groups == 1 and _divides_by_channels(
        target, window, tile, static(channels), weight_bytes
    )
    return [
        Contract(window, finish(expression), walk, product, tile, groups, weights, bias, divided)
    ]


def _divides_by_channels(
    target: Target, window: Window, tile: Tile, channels: int, weight_bytes: int
) -> bool:
    """Threads that divide the rows find inputs in their own caches, but all read all weights."""

    def slowest_share(length: int, grain: int) -> float:
        return min(-(-length // (grain * target.threads)) * grain / length, 1)

    if target.threads == 1 or channels <= tile.channels:
        return False
    if not isinstance(window.rows, int):
        return weight_bytes > 4 * target.cache_bytes
    by_rows = slowest_share(max(window.rows, 1), 1)
    by_channels = slowest_share(channels, tile.channels)
    is_heavy = weight_bytes > 16 * max(window.image.size_in_bytes, target.cache_bytes)
    return by_channels * (0.9 if is_heavy else 1.2) < by_rows


def _choose_product(target: Target, window: Window, linear: Linear, *, packed: bool) -> Product:
    if linear.is_float and window.image.strides[-1] == 1:
        return float_product(target)
    if not packed or linear.summed != I32 or window.image.strides[-1] != 1:
        return Product(target, summed=linear.summed)
    filters = linear.filters
    if window.image.element.bits == 8 and filters.itemsize <= 2:
        rows, runs, length, _ = _walk(window, filters.shape[-1], Product(target))
        pixels = window.rows * window.outputs[1]
        pixels = pixels if isinstance(pixels, int) else min(LIKELY_LENGTHS)
        product = byte_product(target, pixels=pixels, runs=rows * runs, length=static(length))
        if product.least_weight <= filters.min() and filters.dtype == np.int8:
            return product
        if product.depth >= 4 and byte_offset(filters, product.least_weight) is not None:
            return replace(product, is_offset=True)
    return word_product(target) if filters.itemsize <= 2 else Product(target)


def _panels(product: Product, filters: Array, walk: Walk, groups: int, channels: int) -> Array:
    """As [group, one panel after another]."""
    offset = byte_offset(filters, product.least_weight) if product.is_offset else None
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


def _walk(window: Window, channels: Dim, product: Product) -> Walk:
    """A whole row of the filter is one run, if its pixels are next to each other."""
    _, column_stride, channel_stride = window.image.strides[-3:]
    down, across = window.down, window.across
    if across.taps == 1 or column_stride * across.dilation == channels * channel_stride:
        return Walk(down.taps, 1, across.taps * channels, product.depth)
    return Walk(down.taps, across.taps, channels, product.depth)


def _in_steps(filters: Array, walk: Walk) -> Array:
    """As [channel, step, depth], with zeros for what a short last step reads again or lacks."""
    length = static(walk.run_length)
    runs = filters.reshape(len(filters), -1, length)
    if rest := length % walk.depth:
        whole = length - rest
        zeros = np.zeros((*runs.shape[:2], walk.depth - rest), runs.dtype)
        parts = [runs[..., :whole], zeros, runs[..., whole:]] if whole else [runs, zeros]
        runs = np.concatenate(parts, axis=2)
    return runs.reshape(len(filters), -1, walk.depth)


def _prefetches(window: Window, tile: Tile, bytes_per_channel: int) -> int:
    """Enough to fetch the next panel, often from DRAM, while the tiles use this one."""
    height, width = window.outputs
    rows = height if isinstance(height, int) else min(LIKELY_LENGTHS)
    tiles = -(-min(window.band_rows or rows, rows) // tile.rows) * -(-static(width) // tile.columns)
    if tiles <= 1:
        return int(not isinstance(height, int))
    return -(-tile.channels * bytes_per_channel // (tiles * CACHE_LINE))


def _channels_last(weights: View) -> tuple[View, list[Kernel]]:
    """Run-time weights as [*batch, step, channel], copied only if channels are not neighbours."""
    *batch, channels, height, width, depth = weights.shape
    rank = len(batch)
    moved = weights.transposed([*range(rank), rank + 1, rank + 2, rank + 3, rank])
    matrix = (height * width * depth, channels)
    if height == width == 1 and (moved.strides[-1] == 1 or channels == 1):
        return moved.restrided((*batch, *matrix), (*moved.strides[:rank], moved.strides[-2], 1)), []
    for axis in range(rank):
        if moved.strides[axis] == 0:
            moved = moved.sliced(axis, 0, 1)
    copy = View.scratch(moved.dtype, moved.shape)
    return copy.reshaped((*moved.shape[:rank], *matrix)), [] if 0 in matrix else [
        Copy.of(moved, copy)
    ]
