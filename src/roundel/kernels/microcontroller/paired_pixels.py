"""Multiplies two pixels at once in a 32-bit register (SWAR), for int8 convolution on Cortex-M0.

Inputs and weights are made unsigned by adding 128, so a product fits 16 bits. One word holds the
inputs x and y of two pixels, and one multiplication by a weight w gives wx + 2**16 wy. Summing such
words would carry from one half into the other, so the upper halves are also summed apart:

    total = sum(wx) + 2**16 sum(wy), modulo 2**32, and upper = sum(wy).

Then sum(wx) is total - 2**16 upper. That takes five instructions for two multiply-accumulates, the
weight's load included. The bias takes up the inputs' offset. The weights' offset adds 128 times the
sum of a pixel's inputs to every channel, which is found while they are packed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import ceil_div, shape_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.images.window import Band, PixelCursor, Window
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View, require_static
from roundel.lang import I32, U32, Index, Pointer, Value, select
from roundel.lang.targets import Target

#: The channels in a tile. Two accumulators for each, an input, a product and two pointers fill the
#: eight low registers.
_CHANNELS = 2
#: The K steps in one iteration. A byte load reaches 31 bytes past its pointer.
_UNROLL = 16
#: The channels whose sums wait in scratch for the epilogue, which then has every register.
_CHUNK = 32


@dataclass(frozen=True)
class PairedPixelConvolution(Windowed):
    #: [pair of channels, K step, channel], unsigned.
    weights: View
    bias: View
    #: The packed inputs of two pixels' windows.
    patch: View
    #: [channel, pixel]
    sums: View

    @classmethod
    def of(
        cls,
        target: Target,
        window: Window,
        operands: GemmOperands,
        make_epilogue: Callable[[Expression], Epilogue],
    ) -> Self:
        flat = operands.filters.reshape(len(operands.filters), -1)
        even = np.pad(flat, [(0, -len(flat) % _CHANNELS), (0, 0)]).view(np.uint8) ^ UNSIGNED_OFFSET
        weights = even.reshape(-1, _CHANNELS, flat.shape[1]).transpose(0, 2, 1)
        bias, expression = operands.fold_zero_points(target, UNSIGNED_OFFSET)
        assert bias is not None
        return cls(
            window.banded(target, target.options.cache_bytes // 2, 2, None),
            make_epilogue(expression),
            View.constant(np.ascontiguousarray(weights)),
            bias,
            View.scratch(DType.UINT32, flat.shape[1:]),
            View.scratch(DType.UINT32, (min(len(even), _CHUNK), 2)),
        )

    @property
    def grain(self) -> int:
        return 1 + require_static(self.window.outputs[1]) % 2

    def relative_cost(self, rows: int) -> float:
        width = require_static(self.window.outputs[1])
        return 2 * ceil_div(rows * width, 2) / width

    def emit(self, builder: KernelBuilder) -> None:
        width, channels = shape_hint(self.epilogue.output.shape[-2:])
        for band in self.bands(builder):
            cursor = PixelCursor(builder, band.first, 0, width)
            with builder.loop(0, (band.end - band.first) * width, 2):
                first, second = cursor.take(), cursor.take()
                # A last pixel that has no partner is paired with itself, and stored once.
                has_second = second[0] < band.end
                row, column = (select(has_second, b, a) for a, b in zip(first, second, strict=True))
                corners = [self.window.corner(builder, band, *p) for p in (first, (row, column))]
                excess = self._pack(builder, *corners)
                for start, count in builder.sweep(0, channels, _CHUNK):
                    with builder.loop(0, ceil_div(count, _CHANNELS)) as pair:
                        self._multiply(builder, start // _CHANNELS + pair, pair * _CHANNELS)
                    self._store(builder, band, (*first, start), count, 0, excess[0])
                    with builder.when(has_second):
                        self._store(builder, band, (*second, start), count, 1, excess[1])

    def _pack(self, builder: KernelBuilder, first: Pointer, second: Pointer) -> list[Value]:
        """Packs two windows into the patch, and returns what the weights' offset adds to each."""
        window = self.window
        depth = require_static(window.image.shape[-1])
        runs = 1 if window.column_axis.dilation == 1 else window.column_axis.taps
        length = window.column_axis.taps * depth // runs
        totals = [builder.variable(builder.constant(I32, 0)) for _ in range(2)]
        with builder.nest([window.row_axis.taps, runs]) as (row, run):
            sources = [window.tap(builder, corner, row, run) for corner in (first, second)]
            into = builder.pointer(self.patch, [(row * runs + run) * length])
            with builder.loop(0, length) as step:
                x, y = ((source + step).load().to(I32) + UNSIGNED_OFFSET for source in sources)
                totals[0].value += x
                totals[1].value += y
                (into + step).store((x + (y << 16)).bitcast(U32))
        return [total.value * UNSIGNED_OFFSET for total in totals]

    def _multiply(self, builder: KernelBuilder, pair: Index, place: Index) -> None:
        """Multiplies the patch by a pair of filters, and stores the four sums from `place` on."""
        zero = builder.constant(U32, 0)
        totals, uppers = ([builder.variable(zero) for _ in range(_CHANNELS)] for _ in range(2))
        starts = builder.pointer(self.patch), builder.pointer(self.weights, [pair])
        cursors = [builder.variable(start.value) for start in starts]
        steps = require_static(self.patch.shape[0])
        # A loop with no remainder is shorter, and GCC then keeps its sums in the low registers.
        divisors = (n for n in range(_UNROLL, _UNROLL // 2 - 1, -1) if steps % n == 0)
        for _, count in builder.sweep(0, steps, next(divisors, _UNROLL)):
            inputs, weights = (Pointer(cursor.value) for cursor in cursors)
            for step in range(count):
                x = (inputs + step).load()
                builder.schedule_barrier(x)
                for channel, (total, upper) in enumerate(zip(totals, uppers, strict=True)):
                    product = (weights + (step * _CHANNELS + channel)).load().to(U32) * x
                    builder.schedule_barrier(product)
                    total.value += product
                    builder.schedule_barrier(total.value)
                    upper.value += product >> 16
                    builder.schedule_barrier(upper.value)
            cursors[0].value = (inputs + count).value
            cursors[1].value = (weights + count * _CHANNELS).value
        sums = builder.pointer(self.sums, [place])
        for channel, (total, upper) in enumerate(zip(totals, uppers, strict=True)):
            (sums + 2 * channel).store(total.value - (upper.value << 16))
            (sums + (2 * channel + 1)).store(upper.value)

    def _store(
        self,
        builder: KernelBuilder,
        band: Band,
        origin: tuple[Index, Index, Index],
        count: int,
        pixel: int,
        excess: Value,
    ) -> None:
        row, column, start = origin
        with builder.loop(0, count) as place:
            channel = start + place
            total = builder.pointer(self.sums, [place, pixel]).load().bitcast(I32)
            total += builder.pointer(self.bias, [channel]).load() - excess
            writer = EpilogueWriter(builder, self.epilogue, [*band.batch, row, column, channel])
            writer.write([OutputVector((), ChannelBlock.of(1), total)])
