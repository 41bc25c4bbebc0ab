"""Decides how a GEMM meets the caches and the threads: what to prefetch, and what to divide."""

from collections.abc import Callable
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, product, size_hint
from roundel.kernels.gemm.tiling import LIKELY_DIMS, Tile
from roundel.kernels.images.channel_slices import is_small_and_deep
from roundel.kernels.images.window import Window
from roundel.kernels.view import CACHE_LINE, require_static
from roundel.lang.targets import Target

#: A model with matrices of this size is unlikely to stay in the L2 cache.
LARGE_MATRIX_BYTES = 256 << 10
#: Weights up to this many times the L1 cache may still be in L2 from the last run.
_CACHED_WEIGHTS = 16
#: The rates at which a core reads from the last cache, and from another core's.
_WEIGHT_BYTES_PER_CYCLE, _MOVED_BYTES_PER_CYCLE = 8, 4
#: Symbolic rows are split only if each thread gets so many tiles of them.
_LEAST_TILES_EACH = 2


def with_every_height(tile: Tile, window: Window, weight_bytes: int) -> Tile:
    """Gives a sequence of symbolic length a tile for each remainder, if its weights are large."""
    height, width = window.outputs
    is_sequence = width == window.row_axis.taps == 1 and not isinstance(height, int)
    is_worth_it = is_sequence and size_hint(height) > 1 and weight_bytes >= LARGE_MATRIX_BYTES
    return tile._replace(has_every_height=is_worth_it)


class Channels(NamedTuple):
    """The output channels of a layer."""

    number: int
    groups: int
    bytes_each: int


class Division(NamedTuple):
    tile: Tile
    #: Whether threads split the output channels, and not the image rows.
    by_channels: bool = False
    #: Where the rows are symbolic, they are split after all if a run has this many, unless it is 0.
    rows_from: int = 0


def divide_among_threads(
    target: Target,
    window: Window,
    output: Channels,
    weight_bytes: int,
    tile_for: Callable[[Dim, int], Tile],
) -> Division:
    """Chooses the axis that threads split, and the best tile for one thread's part.

    Threads that split the rows find their inputs in their own caches, but each reads all weights.
    `tile_for` takes the rows of a part, and its channels in one group.
    """
    threads, lanes, (channels, groups, _) = target.options.threads, target.isa.lanes, output
    by_rows = Division(tile_for(window.outputs_for(threads)[0], channels // groups))
    if threads == 1 or channels <= lanes:
        return by_rows
    # These are estimates of cycles.
    reading_weights = weight_bytes / _WEIGHT_BYTES_PER_CYCLE
    moving_by_rows, moving = _moving_cycles(window, output, threads)
    if not isinstance(window.rows, int):
        # A 1-D convolution has only one row for each signal.
        is_one_row = window.outputs[0] == 1 != window.outputs[1] and size_hint(window.rows) == 1
        is_heavy = weight_bytes > 4 * target.options.cache_bytes
        if channels <= by_rows.tile.channels or not (is_one_row or is_heavy):
            return by_rows
        break_even = size_hint(window.rows) * reading_weights * (1 - 1 / threads) / max(moving, 1)
        rows_from = max(round(break_even), _LEAST_TILES_EACH * threads * by_rows.tile.rows)
        return Division(by_rows.tile, True, rows_from if groups == 1 else 0)

    def slowest_share(length: int, piece: int) -> float:
        return min(ceil_div(length, piece * threads) * piece / length, 1)

    # A cycle multiplies two vectors of weights.
    arithmetic = window.rows * size_hint(window.outputs[1]) * weight_bytes / (8 * lanes)
    rows_cost = (
        arithmetic * slowest_share(max(window.rows, 1), 1) + reading_weights + moving_by_rows
    )
    if (arithmetic + reading_weights) / threads + moving >= rows_cost:
        return by_rows
    vectors = ceil_div(channels, threads * lanes)
    # Cores of unequal speed need several panels each.
    vectors = max((n for n in range(2, vectors // 3 + 1) if vectors % n == 0), default=vectors)
    each = channels // groups if groups > 1 else vectors * lanes
    tile = tile_for(window.outputs[0], each)
    share = slowest_share(channels, each if groups > 1 else tile.channels)
    is_better = (arithmetic + reading_weights) * share + moving < rows_cost
    return Division(tile, True) if is_better else by_rows


def divides_by_panels(
    target: Target, window: Window, tile: Tile, channels: int, weight_bytes: int
) -> bool:
    """Checks whether threads should split the output channels of a kernel whose tile is fixed."""
    output = Channels(channels, 1, 4)
    return divide_among_threads(target, window, output, weight_bytes, lambda *_: tile).by_channels


def _moving_cycles(window: Window, output: Channels, threads: int) -> tuple[float, float]:
    """Estimates the time to move inputs and outputs between cores: by rows, and by channels."""
    # To divide a tensor the other way, most of a thread's part goes to others and later returns.
    exchanged = 2 * (1 - 1 / threads) / threads
    shape = (window.rows, window.outputs[1], output.number)
    inputs, outputs = window.image.size_in_bytes, size_hint(product(shape)) * output.bytes_each
    is_image = window.outputs[1] != 1
    holds_inputs, holds_outputs = (
        is_image and is_small_and_deep(each) for each in (window.image.shape, shape)
    )
    by_rows = by_channels = 0.0
    if holds_inputs:
        by_rows += inputs * exchanged
    if output.groups == 1:
        by_channels += inputs
    elif not holds_inputs:
        by_channels += inputs * exchanged
    if holds_outputs:
        by_rows += outputs * exchanged
    else:
        by_channels += outputs * exchanged
    return by_rows / _MOVED_BYTES_PER_CYCLE, by_channels / _MOVED_BYTES_PER_CYCLE


def prefetch_lines(
    target: Target, window: Window, tile: Tile, span_bytes: int, weight_bytes: int
) -> int:
    """Returns the cache lines to prefetch per span, so that the next panel arrives just in time.

    `span_bytes` are those of one channel's weights.
    """
    cache_bytes, step_bytes = target.options.cache_bytes, tile.channels * span_bytes
    if target.isa.lanes == 1 or target.options.minimize_ram or weight_bytes <= cache_bytes // 2:
        return 0
    height, width = window.outputs
    if not isinstance(width, int):
        pixels = min(size_hint(window.band_rows or height), size_hint(height)) * size_hint(width)
        return ceil_div(step_bytes, max(pixels // (tile.columns or tile.gathered), 1) * CACHE_LINE)
    rows = height if isinstance(height, int) else min(LIKELY_DIMS)
    tiles = ceil_div(min(size_hint(window.band_rows or rows), rows), tile.rows)
    tiles *= ceil_div(require_static(width), tile.columns)
    is_in_dram = weight_bytes > _CACHED_WEIGHTS * cache_bytes
    is_worth_it = tiles > 1 or is_in_dram or not isinstance(height, int)
    return ceil_div(step_bytes, max(tiles, 1) * CACHE_LINE) if is_worth_it else 0
