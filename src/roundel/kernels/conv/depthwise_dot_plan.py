"""Plans a `DepthwiseDot`: groups the filter's taps in fours, and packs its constants by strips."""

from collections.abc import Callable, Sequence

import numpy as np

from roundel.ir import Array
from roundel.ir.dims import is_static
from roundel.kernels.conv.depthwise_dot import DepthwiseDot, Quad
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.expression import RESULT, Expression, with_result
from roundel.kernels.gemm.microkernels.neon import NeonInt8MullMicrokernel
from roundel.kernels.gemm.operands import GemmOperands, byte_offset
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import map_views
from roundel.kernels.view import View, require_static
from roundel.lang import I8, U8
from roundel.lang.targets import Isa, Target
from roundel.lang.types import lanes_for

#: Larger filters get a loop, with one filter row in each iteration.
_MAX_UNROLLED_QUADS = 10
#: The accumulators, and the vectors that are being interleaved.
_WORKING_REGISTERS = 12


def _quads(isa: Isa, window: Window) -> tuple[tuple[Quad, ...], int]:
    """Groups the taps in fours. Also returns how often a loop repeats them down the filter."""
    height, width = window.row_axis.taps, window.column_axis.taps

    def in_fours(taps: Sequence[tuple[int, int]]) -> list[Quad]:
        return [tuple(taps[first : first + 4]) for first in range(0, len(taps), 4)]

    rows = [[(y, x) for x in range(width)] for y in range(height)]
    by_row = [quad for row in rows for quad in in_fours(row)]
    mixed = in_fours([tap for row in rows for tap in row])
    if len(by_row) <= min(len(mixed), 3):
        return tuple(by_row), 1
    # A quad within one row serves several outputs down the strip, if registers can keep it.
    leading = [tuple(row[:4]) for row in rows]
    by_row = leading + in_fours([tap for row in rows for tap in row[4:]])
    can_keep = isa.dot_input == U8 and 4 * height + _WORKING_REGISTERS <= isa.registers
    if can_keep and len(by_row) == len(mixed) <= _MAX_UNROLLED_QUADS:
        return tuple(by_row), 1
    if len(mixed) <= _MAX_UNROLLED_QUADS:
        return tuple(mixed), 1
    return tuple(in_fours(rows[0])), height


def _sideways_strips(target: Target, window: Window) -> int:
    """Returns how many strips should move along rows, which suits a thread's few rows.

    Down a column, the CPU's prefetcher would run on into the rows of the next thread. A narrow last
    strip still goes that way, since it needs many adjacent pixels to fill its vector.
    """
    is_square = window.row_axis.taps == window.column_axis.taps
    if target.options.threads == 1 or not is_square or not is_static(window.image.shape[-2:]):
        return 0
    size = 4 * target.isa.lanes
    whole, rest = divmod(require_static(window.image.shape[-1]), size)
    return whole + (rest > size // 2)


def _weight_offset(isa: Isa, operands: GemmOperands) -> int | None:
    """Returns the offset that brings the weights into the instruction's range, if any does."""
    filters = operands.filters
    least = -128 if isa.dot_input else NeonInt8MullMicrokernel.min_weight
    return 0 if filters.dtype == np.int8 and filters.min() >= least else byte_offset(filters, least)


def _lane_channels(isa: Isa, channels: int) -> Array:
    """Returns the channel of each 32-bit lane, as [strip, lane]. Unused lanes get `channels`."""
    size = 4 * isa.lanes
    order = np.array(isa.narrow_order)
    strips = []
    for first in range(0, channels, size):
        length = min(size, channels - first)
        within = order % lanes_for(length)
        strips.append(np.where(within < length, first + within, channels))
    return np.array(strips)


def _packed_weights(isa: Isa, by_strip: Array, quads: Sequence[Quad], repeats: int) -> View:
    """Packs filters that are [strip, lane, row, column] as `DepthwiseDot.weights`."""
    strips, lanes, *_ = by_strip.shape
    weights = np.zeros((strips, repeats, len(quads), lanes, 4), np.int8)
    for number, quad in enumerate(quads):
        for place, (row, column) in enumerate(quad):
            taps = by_strip[:, :, row : row + repeats, column]
            weights[:, :, number, :, place] = taps.transpose(0, 2, 1)
    if not isa.dot_input:
        # Without a dot product the taps are not interleaved, so each has a vector of its own.
        weights = weights.swapaxes(3, 4)
    return View.constant(weights.reshape(*weights.shape[:3], 4, -1))


def depthwise_dot(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> DepthwiseDot | None:
    """Returns the kernel for a layer of bytes, or None if the target or filter does not suit."""
    isa = target.isa
    has_instruction = isa.dot_input or isa.has_lane_multiply
    if not has_instruction or window.column_axis.taps > 4 * _MAX_UNROLLED_QUADS:
        return None
    offset = _weight_offset(isa, operands)
    # The offset is undone by a product with its negation, which must fit int8.
    if offset is None or offset == -128:
        return None
    # A strip touches only its own channels, so a band can be larger than the cache.
    window = window.banded(target, 4 * target.options.cache_bytes, 4, isa.dot_input or I8)
    quads, repeats = _quads(isa, window)
    # Unused lanes take one more filter, of zeros.
    filters = np.pad(operands.filters[..., 0] + np.int16(offset), [(0, 1), (0, 0), (0, 0)])
    lanes = _lane_channels(isa, len(filters) - 1)
    sideways, by_strip = _sideways_strips(target, window), filters[lanes]
    if sideways:
        by_strip[:sideways] = by_strip[:sideways].swapaxes(2, 3).copy()
    weights = _packed_weights(isa, by_strip, quads, repeats)

    def by_lane(view: View) -> View:
        assert view.value is not None
        return View.constant(np.take(view.value, lanes, mode="clip"))

    bias, expression = operands.fold_zero_points(target, window.stored_offset)
    assert bias is not None
    # Only a lookup may be fused after the layer, so its parameters are the same for all lanes.
    fused = make_epilogue(RESULT)
    lookup = map_views(fused.expression, lambda view: view.restrided(lanes.shape, (0, 0)))
    epilogue = Epilogue(fused.output, with_result(lookup, map_views(expression, by_lane)))
    by_taps = np.tile(np.tri(4, dtype=np.int8) * np.int8(-offset), isa.lanes)
    offsets = View.constant(by_taps) if offset else None
    return DepthwiseDot(window, epilogue, quads, repeats, weights, by_lane(bias), offsets, sideways)
