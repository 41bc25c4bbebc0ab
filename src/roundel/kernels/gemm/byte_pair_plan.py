"""Plans a `BytePairGemm`, where a cost model expects it to repay its transposes and corrections."""

from collections.abc import Callable, Iterator
from math import gcd

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, maximum, minimum, size_hint
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.blocking import divides_by_panels
from roundel.kernels.gemm.byte_pair_weights import Corrections, corrections_for
from roundel.kernels.gemm.byte_pairs import (
    CORRECTION_LENGTH,
    STRIP_VECTORS,
    BytePairGemm,
    tile_channels,
)
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.gemm.panels import KLoop
from roundel.kernels.gemm.tiling import Tile
from roundel.kernels.images.window import Window
from roundel.kernels.view import UNSIGNED_OFFSET, View, require_static
from roundel.lang import I8
from roundel.lang.targets import Target

# Costs are counted in vector instructions, for one vector of pixels.
#: One step of one channel: by the steps that are summed in int16, and with widened inputs.
_STEP_COST, _WIDENED_STEP_COST = {1: 3.0, 2: 2.5}, 4
_CORRECTION_COST = 6
#: To transpose one step's inputs, and one channel's sums.
_PACKING_COST, _OUTPUT_COST = 5, 12
#: The most that it may cost, as a share of the GEMM on widened inputs.
MAX_RELATIVE_COST = 0.95
#: The corrections are counted in about this many channels.
_SAMPLED_CHANNELS = 32
#: Four vectors of sums narrow to one of bytes.
_PANEL_VECTORS = 4
#: The least and the most bytes of a band's strips, in multiples of the L1 cache.
_BAND_SIZES = 2, 12
#: In a band of this many strips, one that is partly idle costs little.
_MANY_STRIPS = 8


def byte_pair_gemm(
    target: Target,
    window: Window,
    window_loop: KLoop,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> BytePairGemm | None:
    """Returns the kernel for a layer of bytes with packable weights and one group, or declines."""
    if not target.isa.multiplies_byte_pairs or target.options.minimize_ram:
        return None
    if operands.filter_type != np.int8:
        return None
    window_loop, filters = window_loop._replace(depth=4), operands.filters
    summed_steps = _cheapest_summed_steps(target, window, window_loop, filters)
    if summed_steps is None:
        return None
    channels, steps = len(filters), require_static(window_loop.steps)
    strip, panel = STRIP_VECTORS * target.isa.lanes, _PANEL_VECTORS * target.isa.lanes
    window = _banded(target, window, 4 * steps, filters.size)
    rows = minimum(window.band_rows or window.outputs[0], window.outputs[0])
    offset = window.stored_offset + (UNSIGNED_OFFSET if window.source.element == I8 else 0)
    bias, expression = operands.fold_zero_points(target, offset)
    assert bias is not None
    corrections = corrections_for(_words(filters, window_loop), summed_steps)
    return BytePairGemm(
        window,
        make_epilogue(expression),
        window_loop,
        summed_steps,
        _packed_tiles(filters, window_loop, bias, corrections, tile_channels(target.isa)),
        *_packed_corrections(corrections, channels, panel, strip),
        View.scratch(DType.INT32, (ceil_div(rows * window.outputs[1], strip), steps, strip)),
        View.scratch(DType.INT32, (panel, strip)),
        View.scratch(DType.INT32, (strip, panel)),
        divides_by_panels(target, window, Tile(strip, 1, panel), channels, filters.size),
    )


def _cheapest_summed_steps(
    target: Target, window: Window, window_loop: KLoop, filters: Array
) -> int | None:
    """Returns how many steps to sum in int16, or None if widening the inputs is as fast."""
    lanes, channels, steps = target.isa.lanes, len(filters), require_static(window_loop.steps)
    height, width = map(size_hint, window.outputs)
    sample = _words(filters[:: ceil_div(channels, _SAMPLED_CHANNELS)], window_loop)
    tiled = ceil_div(channels, tile_channels(target.isa)) * tile_channels(target.isa)

    def cost(summed_steps: int) -> float:
        corrections = len(corrections_for(sample, summed_steps).words) / len(sample)
        each = steps * _STEP_COST[summed_steps] + corrections * _CORRECTION_COST + _OUTPUT_COST
        return ceil_div(height * width, lanes) * (tiled * each + steps * _PACKING_COST)

    costs = {summed: cost(summed) for summed in _STEP_COST if steps % summed == 0}
    widened = height * width * ceil_div(channels, lanes) * filters[0].size / 4 * _WIDENED_STEP_COST
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < MAX_RELATIVE_COST * widened else None


def _banded(target: Target, window: Window, pixel_bytes: int, weight_bytes: int) -> Window:
    """Sets the rows of a band. Each band reads all the weights, so large ones get large bands."""
    least, most = (size * target.options.cache_bytes for size in _BAND_SIZES)
    width, strip = window.outputs[1], STRIP_VECTORS * target.isa.lanes
    rows = maximum(min(max(weight_bytes, least), most) // maximum(pixel_bytes * width, 1), 1)
    if isinstance(width, int):
        # Only an image's last band should end in a strip that is partly idle.
        multiple = strip // gcd(strip, width)
        if width == 1 or size_hint(rows) * width < _MANY_STRIPS * strip:
            rows = ceil_div(rows, multiple) * multiple
    return window.with_band_rows(rows, None)


def _words(filters: Array, window_loop: KLoop) -> Array:
    """Returns the weights as int32 [channel, step], with zeros to end each run's last step."""
    runs = filters.reshape(len(filters), -1, require_static(window_loop.run_length))
    if spare := -runs.shape[2] % 4:
        runs = np.pad(runs, [(0, 0), (0, 0), (0, spare)])
    return np.ascontiguousarray(runs).reshape(len(filters), -1).view(np.int32)


def _packed_tiles(
    filters: Array, window_loop: KLoop, bias: View, corrections: Corrections, width: int
) -> View:
    shape = ceil_div(len(filters), width), 1 + require_static(window_loop.steps), width

    def make() -> Iterator[Array]:
        dense = corrections.removed_from(_words(filters, window_loop))
        matrix = np.zeros((shape[0] * width, shape[1]), np.int32)
        matrix[: len(dense), 0], matrix[: len(dense), 1:] = np.asarray(bias.value), dense
        yield np.ascontiguousarray(matrix.reshape(-1, width, shape[1]).swapaxes(1, 2))

    return View.dense(DeferredConstant("", DType.INT32, shape, make=make))


def _packed_corrections(
    corrections: Corrections, channels: int, panel: int, strip: int
) -> tuple[View, View]:
    """Returns the corrections and where each panel's start.

    A panel's are in the order of K, so that one seldom waits for the sums of the one before.
    """
    panels, in_panel = np.divmod(corrections.channels, panel)
    order = np.argsort(panels << 32 | corrections.steps)
    columns = corrections.steps * strip, in_panel * strip, corrections.words
    # A spare row keeps the constant from being empty.
    table = np.pad(np.stack(columns, axis=1, dtype=np.int32)[order], [(0, 1), (0, 0)])
    starts = np.searchsorted(panels[order], np.arange(ceil_div(channels, panel) + 1))
    # The first element alone keeps the number of corrections out of the kernel's cache key.
    first = View.constant(table.reshape(-1)).at(0)
    return first, View.constant((CORRECTION_LENGTH * starts).astype(np.int32))
