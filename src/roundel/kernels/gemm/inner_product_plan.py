"""Plans an `InnerProductGemm`, where a cost model expects it to repay packing its inputs."""

from collections.abc import Callable, Iterator

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.ir.dims import ceil_div, maximum, minimum, size_hint
from roundel.ir.mapping import drop_pages
from roundel.kernels.deferred_constant import DeferredConstant
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.balanced_weights import Balance, balance
from roundel.kernels.gemm.blocking import (
    Channels,
    divide_among_threads,
    prefetch_lines,
    with_every_height,
)
from roundel.kernels.gemm.inner_product import (
    InnerProductGemm,
    InnerProductMicrokernel,
    interleaved_steps,
    packed_length,
)
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.gemm.panels import KLoop, PackedWeights
from roundel.kernels.gemm.tiling import Tile, choose_tile
from roundel.kernels.images.window import Window
from roundel.kernels.view import View, require_static
from roundel.lang.targets import Target

#: With fewer pixels, a layer waits for its weights whatever the arithmetic.
_MIN_PIXELS = 12
#: The cycles to pack one window: for each vector of inputs, and for its scale and term.
_PACKING_CYCLES, _WINDOW_CYCLES = 5, 20
#: The further cycles for each vector of outputs.
_OUTPUT_CYCLES = 5
#: The most that it may cost, as a share of the plain GEMM.
_MAX_RELATIVE_COST = 0.95
#: The least and the most bytes of a band's packed windows, in multiples of the L1 cache.
_BAND_SIZES = 0.75, 12
#: Weights that no cache holds arrive in time if each pass over them serves this many pixels.
_PIXELS_PER_PASS = 128


def inner_product_gemm(
    target: Target,
    window: Window,
    window_loop: KLoop,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> InnerProductGemm | None:
    """Returns the kernel for a float layer with packable weights and one group, or declines."""
    steps, channels = map(require_static, (window_loop.steps, operands.weights.shape[-4]))
    if not _is_faster(target, window, steps, channels):
        return None
    filters = operands.transient_filters()
    scales = balance(filters.reshape(channels, steps))
    drop_pages(filters)
    if scales is None:
        return None
    microkernel, weight_bytes = InnerProductMicrokernel(target.isa), 4 * steps * channels

    def tile_for(rows: Dim, length: int) -> Tile:
        shape = rows, window.outputs[1], length
        return choose_tile(microkernel, *shape, steps // 3, True, target.isa.registers)

    division = divide_among_threads(
        target, window, Channels(channels, 1, 4), weight_bytes, tile_for
    )
    tile = with_every_height(division.tile, window, weight_bytes)
    length = packed_length(steps, target.isa.lanes)
    window = _banded(target, window, 4 * length, weight_bytes, tile.band_multiple)
    lines = prefetch_lines(target, window, tile, 4 * microkernel.span, weight_bytes)
    panels = _packed_panels(microkernel, operands, scales, tile.channels)
    sums = scales.rescaled(RESULT, operands.bias)
    rows = minimum(window.band_rows or window.outputs[0], window.outputs[0])
    return InnerProductGemm(
        window,
        make_epilogue(operands.output_expression(sums)),
        KLoop(1, 1, steps + 1, 1),
        microkernel,
        tile,
        1,
        PackedWeights(panels, steps + 1, lines, microkernel.span),
        None,
        division.by_channels,
        division.rows_from,
        window_loop=window_loop,
        input_scales=scales.input_factors,
        packed=View.scratch(DType.FLOAT32, (rows, window.outputs[1], length)),
        is_paired=View.scratch(DType.FLOAT32, (target.isa.lanes,)),
    )


def _is_faster(target: Target, window: Window, steps: int, channels: int) -> bool:
    """Compares the cycles for one pixel, at two multiplies in each."""
    lanes, options = target.isa.lanes, target.options
    if not target.isa.has_separate_adders or options.strict or options.minimize_ram:
        return False
    height, width = map(size_hint, window.outputs)
    if height * width < _MIN_PIXELS or 4 * steps * width > _BAND_SIZES[1] * options.cache_bytes:
        return False
    vectors, multiplies = ceil_div(channels, lanes), steps - interleaved_steps(steps, lanes) / 3
    packing = _WINDOW_CYCLES + _PACKING_CYCLES * steps / lanes
    return (
        vectors * (multiplies / 2 + _OUTPUT_CYCLES) + packing
        < _MAX_RELATIVE_COST * vectors * steps / 2
    )


def _banded(
    target: Target, window: Window, pixel_bytes: int, weight_bytes: int, multiple: int
) -> Window:
    """Sets the rows of a band. Each band reads all the weights, so large ones get large bands."""
    least, most = (int(size * target.options.cache_bytes) for size in _BAND_SIZES)
    band_bytes = min(max(weight_bytes, least), most)
    if weight_bytes > most:
        band_bytes = max(most, _PIXELS_PER_PASS * pixel_bytes)
    row_bytes = maximum(pixel_bytes * window.outputs[1], 1)
    rows = maximum(band_bytes // (row_bytes * multiple), 1) * multiple
    height = window.outputs[0]
    if isinstance(height, int) and isinstance(rows, int):
        # Bands of equal size, and none for only a few rows.
        rows = ceil_div(height, max(round(height / rows), 1) * multiple) * multiple
    return window.with_band_rows(rows, None)


def _packed_panels(
    microkernel: InnerProductMicrokernel, operands: GemmOperands, scales: Balance, size: int
) -> View:
    """Returns panels of `size` channels: each one's negated term, and then its balanced weights."""
    channels, steps = len(scales.channel_scales), len(scales.input_scales)
    lanes = microkernel.isa.lanes
    interleaved, order = interleaved_steps(steps, lanes), np.arange(steps)
    order[:interleaved] = order[:interleaved].reshape(-1, 3, lanes).swapaxes(1, 2).ravel()

    def make() -> Iterator[Array]:
        filters = operands.transient_filters()
        matrix = filters.reshape(channels, steps)
        for first in range(0, channels, size):
            balanced = scales.applied(matrix, slice(first, first + size))
            panel = microkernel.pack(balanced[..., np.newaxis]).reshape(steps, -1)[order]
            pairs = panel[:interleaved:3] * panel[1:interleaved:3]
            yield -pairs.sum(axis=0, dtype=np.float64).astype(np.float32)
            yield panel
        drop_pages(filters)

    length = ceil_div(channels, lanes) * lanes * (steps + 1)
    return View.dense(DeferredConstant("", DType.FLOAT32, (1, length), make=make))
