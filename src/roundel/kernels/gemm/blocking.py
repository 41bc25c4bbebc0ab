"""Decides how a GEMM meets the caches and the threads: what to prefetch, and what to divide."""

from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.gemm.tiling import LIKELY_DIMS, Tile
from roundel.kernels.images.window import Window
from roundel.kernels.view import CACHE_LINE, require_static
from roundel.lang.targets import Target

#: A model with matrices of this size is unlikely to stay in the L2 cache.
LARGE_MATRIX_BYTES = 256 << 10
#: Weights up to this many times the L1 cache may still be in L2 from the last run.
_CACHED_WEIGHTS = 16


def with_every_height(tile: Tile, window: Window, weight_bytes: int) -> Tile:
    """Gives a sequence of symbolic length a tile for each remainder, if its weights are large."""
    height, width = window.outputs
    is_sequence = width == window.row_axis.taps == 1 and not isinstance(height, int)
    is_worth_it = is_sequence and size_hint(height) > 1 and weight_bytes >= LARGE_MATRIX_BYTES
    return tile._replace(has_every_height=is_worth_it)


def divides_by_channels(
    target: Target, window: Window, grain: int, channels: int, weight_bytes: int
) -> bool:
    """Checks whether threads should split the output channels and not the image rows.

    Threads that split the rows find their inputs in their own caches, but each reads all weights.
    """

    def slowest_share(length: int, piece: int) -> float:
        return min(ceil_div(length, piece * target.options.threads) * piece / length, 1)

    if target.options.threads == 1 or channels <= grain:
        return False
    if not isinstance(window.rows, int):
        # A 1-D convolution has only one row for each signal.
        is_one_row = window.outputs[0] == 1 != window.outputs[1] and size_hint(window.rows) == 1
        return is_one_row or weight_bytes > 4 * target.options.cache_bytes
    by_rows = slowest_share(max(window.rows, 1), 1)
    by_channels = slowest_share(channels, grain)
    is_heavy = weight_bytes > 16 * max(window.image.size_in_bytes, target.options.cache_bytes)
    return by_channels * (0.9 if is_heavy else 1.2) < by_rows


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
