"""Plans a `StrassenGemm`, where a cost model expects the eighth product to repay the sums."""

from collections.abc import Callable, Iterator

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, is_static, product
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.balanced_weights import Balance, balance
from roundel.kernels.gemm.blocking import divides_by_panels
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.gemm.strassen import PRODUCTS, StrassenGemm
from roundel.kernels.gemm.tiling import Tile
from roundel.kernels.images.window import Window
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang.targets import Isa, Target

# Costs are counted in multiply-adds of whole vectors.
#: For each vector of inputs, of weights in each band, and of outputs.
_INPUT_COST, _WEIGHT_COST, _OUTPUT_COST = 8, 2, 14
#: The register tiles, for sixteen registers. With fewer pairs than the last figure, a tile waits
#: for the latency of its multiply-adds.
_TILE_VECTORS, _TILE_PAIRS, _BUSY_PAIRS = 2, (6, 5), 4
#: The most that it may cost, as a share of the plain GEMM.
MAX_RELATIVE_COST = 0.96
#: A band's packed inputs take about this many times the L1 cache.
_BAND_SIZE = 12
#: Weights that no cache holds arrive in time if each pass over them serves this many pairs.
_PAIRS_PER_PASS = 48


def strassen_gemm(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> StrassenGemm | None:
    """Returns the kernel for a float layer with packable weights and one group, or declines."""
    if not _applies(target, window):
        return None
    isa, x = target.isa, window.image
    for axis, length, step in zip(
        (-3, -2), window.outputs, (window.row_axis, window.column_axis), strict=True
    ):
        x = x.stepped(x.rank + axis, 0, length, step.stride)
    pixels = require_static(product(x.shape[:-1]))
    channels, _, _, depth = map(require_static, operands.weights.shape[-4:])
    pairs, steps, tile = ceil_div(pixels, 2), depth // 2, _best_tile(isa, pixels, channels)
    if tile is None or depth % (2 * isa.lanes):
        return None
    fitting = _BAND_SIZE * target.options.cache_bytes // (4 * PRODUCTS * steps)
    bands = max(round(pairs / max(fitting, _PAIRS_PER_PASS)), 1)
    band = ceil_div(pairs, bands * tile.rows) * tile.rows
    sums = (pixels * _INPUT_COST + bands * channels * _WEIGHT_COST) * depth
    sums += pixels * channels * _OUTPUT_COST
    multiplies = PRODUCTS * _busy_pairs(pairs, tile.rows) * steps * channels / 2
    if multiplies + sums >= MAX_RELATIVE_COST * pixels * depth * channels:
        return None
    filters = operands.transient_filters()
    scales = balance(filters.reshape(channels, depth))
    drop_pages(filters)
    if scales is None:
        return None
    half = tile.channels // 2
    # An odd number of cache lines spreads the rows over the cache.
    line = CACHE_LINE // 4
    packed = View.scratch(
        DType.FLOAT32, (PRODUCTS, band + 1 | 1, (ceil_div(steps, line) | 1) * line)
    )
    return StrassenGemm(
        x,
        make_epilogue(operands.output_expression(scales.rescaled(RESULT, operands.bias))),
        _packed_quadrants(operands, scales, half),
        scales.input_factors,
        tile.rows,
        divides_by_panels(target, window, tile, channels, 4 * depth * channels),
        packed,
        View.scratch(DType.FLOAT32, (band, PRODUCTS, half)),
        View.scratch(DType.FLOAT32, (2 * band,)),
        View.scratch(DType.FLOAT32, (steps, half)),
    )


def _applies(target: Target, window: Window) -> bool:
    """Checks for a pointwise layer of static shape, on a CPU where the method was found to gain.

    A pixel's last bits depend on its partner. A sequence of symbolic length must not have that, so
    that a language model's results stay the same however its text is cut into runs.
    """
    options = target.options
    is_pointwise = window.row_axis.taps == window.column_axis.taps == 1 and window.padding.is_empty
    is_allowed = target.isa.gains_by_strassen and not (options.strict or options.minimize_ram)
    return is_allowed and is_pointwise and is_static(window.image.shape)


def _busy_pairs(pairs: int, height: int) -> int:
    """Returns the pairs that the tiles could compute in the time that they take."""
    rest = pairs % height
    return pairs - rest + (max(rest, _BUSY_PAIRS) if rest else 0)


def _best_tile(isa: Isa, pixels: int, channels: int) -> Tile | None:
    """Returns a tile of `rows` pairs. Its `channels` are a panel's, of which it computes half."""
    pairs, panel = ceil_div(pixels, 2), 2 * _TILE_VECTORS * isa.lanes
    heights = [rows for rows in _TILE_PAIRS if rows <= pairs and channels % panel == 0]
    best = min(heights, key=lambda rows: _busy_pairs(pairs, rows), default=None)
    return Tile(best, 1, panel) if best else None


def _packed_quadrants(operands: GemmOperands, scales: Balance, half: int) -> View:
    channels, depth = len(scales.channel_scales), len(scales.input_scales)

    def make() -> Iterator[Array]:
        filters = operands.transient_filters()
        for first in range(0, channels, 2 * half):
            panel = scales.applied(filters.reshape(channels, depth), slice(first, first + 2 * half))
            yield np.ascontiguousarray(panel.reshape(2, half, 2, -1).transpose(2, 0, 3, 1))
        drop_pages(filters)

    shape = channels // (2 * half), 4, depth // 2, half
    return View.dense(DeferredConstant("", DType.FLOAT32, shape, make=make))
