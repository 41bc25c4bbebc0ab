"""Implements direct depthwise convolution, with one channel in each lane.

It serves floats, and integers that `depthwise_dot` cannot take. A register tile of output pixels
shares its input loads. Integers accumulate in float32 where that is exact, to use FMA.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import size_hint
from roundel.kernels.conv.depthwise_dot_plan import depthwise_dot
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.channel_slices import slice_count
from roundel.kernels.images.window import Band, Window
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, Index, Type, Value
from roundel.lang.targets import Target
from roundel.lang.types import F16

#: The share of time that each further pixel of unrolled code must save.
_CODE_PENALTY = 0.02
#: This many accumulators share the requantization's constants, even if the weights then spill.
_RESCALED_TOGETHER = 8
#: A symbolic size is tuned for as if it were at least this.
_LEAST_HINT = 16
#: Each band stages its neighbours' rows too, so bands of one row would stage every row thrice.
_ONE_ROW_TILE_BAND = 4
#: A band should have this many times the rows that it shares with the next.
_HALOS_IN_A_BAND = 4
#: The most bytes of a band, in multiples of the L1 cache.
_L2_SHARE = 12


def depthwise(
    target: Target,
    window: Window,
    operands: GemmOperands,
    make_epilogue: Callable[[Expression], Epilogue],
) -> Kernel:
    """Picks and builds a depthwise kernel. Weights are [channels, height, width, 1]."""
    in_bytes = window.image.element.bits == 8 and operands.output_type is not DType.INT16
    by_dot = in_bytes and operands.multiplier and operands.is_packable
    if by_dot and (kernel := depthwise_dot(target, window, operands, make_epilogue)):
        return kernel
    in_vectors = target.isa.lanes > 1 and not target.options.minimize_ram
    min_accumulators = _RESCALED_TOGETHER if in_vectors and in_bytes and operands.multiplier else 1
    rows, columns, unrolled = _choose_tile(target, window, min_accumulators)
    if operands.is_packable:
        bias, expression = operands.fold_zero_points(target, window.image.stored_offset)
        zero_point = 0
    else:
        bias, expression = operands.initial_accumulators, operands.output_expression(RESULT)
        zero_point = operands.input_zero_point + window.image.stored_offset
    weights, element = operands.weights.transposed([1, 2, 3, 0]), None
    if in_vectors and bias and _accumulators_fit_floats(operands, bias):
        weights, bias, element = _as_floats(weights), _as_floats(bias), F32
    if operands.in_float16:
        weights, element = View.half_constant(weights), F16
    band_multiple = _ONE_ROW_TILE_BAND if target.isa.hoists_loads else rows
    window = window.banded(target, _band_bytes(target, window), band_multiple, element)
    return Depthwise(
        window,
        make_epilogue(expression),
        weights,
        bias,
        zero_point,
        operands.accumulator_type,
        (rows, columns),
        unrolled,
    )


def _band_bytes(target: Target, window: Window) -> int:
    """Sizes a band for L1, or for L2 if it would then consist mostly of its neighbours' rows."""
    cache_bytes, axis = target.options.cache_bytes, window.row_axis
    if target.options.minimize_ram:
        return cache_bytes // 2
    row_bytes = 4 * size_hint(window.column_axis.reach(window.outputs[1]) * window.image.shape[-1])
    wanted = _HALOS_IN_A_BAND * (axis.span - axis.stride) * row_bytes
    return min(max(wanted, cache_bytes // 2), _L2_SHARE * cache_bytes)


def _accumulators_fit_floats(operands: GemmOperands, bias: View) -> bool:
    """Checks that float32 holds every partial sum exactly."""
    if operands.is_float or not operands.is_packable or bias.value is None:
        return False
    return bool((np.abs(bias.value, dtype=np.int64) + operands.accumulator_bound() < 2**24).all())


def _as_floats(constant: View) -> View:
    return View.constant(np.array(constant.value, np.float32))


def _widths(columns: int) -> tuple[int, ...]:
    """Returns the tile widths that cover a symbolic width, the widest first."""
    return tuple(dict.fromkeys((columns, max(columns // 2, 1), 1)))


def _average_parts(length: int, sizes: Sequence[int]) -> list[tuple[int, float]]:
    """Returns each tile size with its mean count, over the remainders of lengths near this."""
    rests = list(range(sizes[0]))
    parts = [(sizes[0], (length - fmean(rests)) / sizes[0])]
    for size in sizes[1:]:
        parts.append((size, fmean(rest // size for rest in rests)))
        rests = [rest % size for rest in rests]
    return parts


def _one_row_tile(target: Target, window: Window, taps: int) -> tuple[int, int, tuple[int, int]]:
    """Returns the widest tile whose inputs and weights for one filter row all fit in registers."""
    axis = window.column_axis

    def fits(columns: int) -> bool:
        inputs = {x * axis.stride + t * axis.dilation for x in range(columns) for t in range(taps)}
        # The last register holds a product.
        return columns + len(inputs) + taps + 1 <= target.isa.registers

    return 1, max(filter(fits, range(1, target.isa.registers)), default=1), (1, taps)


def _choose_tile(
    target: Target, window: Window, min_accumulators: int
) -> tuple[int, int, tuple[int, int]]:
    """Returns the tile's rows and columns with the fewest loads, and the taps to unroll each way.

    A tile may have `min_accumulators` accumulators, or more if the target has the registers.
    """
    row_axis, column_axis = window.row_axis, window.column_axis
    max_taps = max(target.isa.registers // 3, 9)
    tap_columns = column_axis.taps if column_axis.taps <= max_taps else 1
    tap_rows = row_axis.taps if row_axis.taps * column_axis.taps <= max_taps else 1
    if target.isa.hoists_loads:
        return _one_row_tile(target, window, tap_columns)
    taps = tap_rows * tap_columns
    is_sliced = slice_count(window.image.shape) > 0
    outputs = window.outputs if is_sliced else window.outputs_for(target.options.threads)
    height, width = (n if isinstance(n, int) else max(size_hint(n), _LEAST_HINT) for n in outputs)

    # Short tiles are the rule at a symbolic width, so their idle multipliers count in full.
    latency = 4 if isinstance(outputs[1], int) else 8

    def loads(rows: int, columns: int) -> float:
        """Estimates a tile's time, which its loads, its multiplies or their latency bound."""
        ys = {
            y * row_axis.stride + t * row_axis.dilation
            for y, t in itertools.product(range(rows), range(tap_rows))
        }
        xs = {
            x * column_axis.stride + t * column_axis.dilation
            for x, t in itertools.product(range(columns), range(tap_columns))
        }
        return (
            max(len(ys) * len(xs) + taps, rows * columns * taps, latency * taps)
            + len(ys) * len(xs) / 2
            + taps
        )

    def cost(tile: tuple[int, int]) -> float:
        row_parts: list[tuple[int, float]]
        column_parts: list[tuple[int, float]]
        row_parts = [(tile[0], height // tile[0]), (1, height % tile[0])]
        column_parts = [(tile[1], width // tile[1]), (width % tile[1], min(width % tile[1], 1))]
        # The size of the code, in unrolled pixels.
        code = width % tile[1] + tile[1]
        if not isinstance(outputs[0], int):
            row_parts = _average_parts(height, (tile[0], 1))
        if not isinstance(outputs[1], int):
            widths = _widths(tile[1])
            column_parts, code = _average_parts(width, widths), sum(widths)
        parts = [(a * b, r, c) for (r, a), (c, b) in itertools.product(row_parts, column_parts)]
        # A range of rows can always leave single ones, so their code is there even if unused.
        if tile[0] > 1:
            code *= tile[0] + 1
        return sum(count * loads(r, c) for count, r, c in parts) * (1 + _CODE_PENALTY * code)

    free_registers = min(target.isa.registers - taps - 2, 3 * target.isa.unroll_budget // 2 // taps)
    max_accumulators = max(free_registers, min_accumulators)
    tiles = [
        (rows, columns)
        for rows in range(1, min(height, 4) + 1)
        for columns in range(1, min(width, max_accumulators // rows) + 1)
    ]
    return *min(tiles, key=cost), (tap_rows, tap_columns)


@dataclass(frozen=True)
class Depthwise(Windowed):
    #: [height, width, 1, channels]
    weights: View
    bias: View | None
    #: The input's zero point as stored, or 0 if it is folded into the bias.
    zero_point: int
    accumulator_type: Type
    tile: tuple[int, int]
    unrolled_taps: tuple[int, int]

    @property
    def grain(self) -> int:
        return self.tile[0]

    def emit(self, builder: KernelBuilder) -> None:
        *_, width, channels = self.epilogue.output.shape
        lanes = builder.isa.lanes_of(F16) if self.window.source.stored_half else builder.isa.lanes
        for band in self.bands(builder):
            for row, rows in builder.sweep(band.first, band.end, self.tile[0]):
                for column, columns in builder.sweep(
                    0, builder.size(width), *_widths(self.tile[1])
                ):
                    pixels = list(itertools.product(range(rows), range(columns)))
                    for channel, length in builder.sweep(0, require_static(channels), lanes):
                        (block,) = blocks_of(length, lanes)
                        self._emit_tile(builder, band, (row, column, channel), pixels, block)

    def _emit_tile(
        self,
        builder: KernelBuilder,
        band: Band,
        origin: tuple[Index, Index, Index],
        pixels: Sequence[tuple[int, int]],
        block: ChannelBlock,
    ) -> None:
        window = self.window
        row_axis, column_axis = window.row_axis, window.column_axis
        row, column, channel = origin
        accumulators = self.init_accumulators(
            builder, self.bias, self.accumulator_type, channel, [block], len(pixels)
        )
        # Each input is loaded once, and goes to every output of the tile that needs it.
        uses: dict[tuple[int, int], list[tuple[int, tuple[int, int]]]] = {}
        taps = list(itertools.product(range(self.unrolled_taps[0]), range(self.unrolled_taps[1])))
        for (number, (y, x)), tap in itertools.product(enumerate(pixels), taps):
            input_pixel = (
                y * row_axis.stride + tap[0] * row_axis.dilation,
                x * column_axis.stride + tap[1] * column_axis.dilation,
            )
            uses.setdefault(input_pixel, []).append((number, tap))
        is_integer = not self.accumulator_type.is_float
        looped = row_axis.taps // self.unrolled_taps[0], column_axis.taps // self.unrolled_taps[1]
        with builder.nest(looped) as (tap_row, tap_column):
            first = builder.pointer(self.weights, [tap_row, tap_column, 0, channel])
            weights = {
                tap: load_block(
                    builder,
                    self.weights,
                    first + require_static(self.weights.offset_of(tap)),
                    block,
                )
                for tap in taps
            }
            corner = window.corner(builder, band, row, column) + channel
            address = builder.offsets_from(window.tap(builder, corner, tap_row, tap_column))
            for input_pixel in sorted(uses):
                stored = address(window.offset(*input_pixel)).load(block.length, block.lanes)
                value = self._widened(stored)
                for number, tap in uses[input_pixel]:
                    (accumulator,) = accumulators[number]
                    weight = weights[tap].to(value.type)
                    accumulator.value = value.muladd(weight, accumulator.value, may_fuse=is_integer)
        EpilogueWriter(builder, self.epilogue, [*band.batch, *origin]).write(
            [
                OutputVector(pixel, block, accumulator.value)
                for pixel, (accumulator,) in zip(pixels, accumulators, strict=True)
            ]
        )

    def _widened(self, stored: Value) -> Value:
        return (
            stored if stored.type.is_float else stored.to(self.accumulator_type) - self.zero_point
        )
