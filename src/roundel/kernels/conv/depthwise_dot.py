"""Implements int8 depthwise convolution on the four-byte dot product (VPDPBUSD or SDOT).

The unit of work is a strip: one vector of output bytes, which is some channels of one pixel or all
the channels of a few. The inputs of four filter taps, a quad, are interleaved so that each 32-bit
lane holds one channel's four, and a dot then does the work of four multiplies. A strip moves down
its column, and keeps in registers the interleaved rows that the next output reuses.

NEON without SDOT uses the same loops, but multiplies the taps as they are, two at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from roundel.kernels.arithmetic.narrowing import Narrowing, VectorGroup
from roundel.kernels.epilogue import Epilogue, contiguous_runs, load_block
from roundel.kernels.expression import Expression, Result, compute
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.images.window import Band, Window
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import I16, I32, U8, Index, Pointer, Value, Variable, concatenate
from roundel.lang.shuffles import interleaved
from roundel.lang.targets.arm import halves, widening_multiply
from roundel.lang.types import lanes_for

#: Up to four (row, column) positions in the filter.
Quad = tuple[tuple[int, int], ...]
#: For each quad, its vectors.
ByQuad = Sequence[Sequence[Value]]


class Strip(NamedTuple):
    """A vector of `pixels` adjacent pixels, each using `channels` of its `pitch` lanes."""

    pixels: int
    channels: int
    pitch: int


@dataclass(frozen=True)
class DepthwiseDot(Windowed):
    """The kernel, with its constants as `depthwise_dot_plan` packs them."""

    quads: tuple[Quad, ...]
    #: How many times a loop applies the quads, each time one filter row lower.
    repeats: int
    #: [strip, repeat, quad, vector, bytes]
    weights: View
    #: This and the views in the expression are [strip, lane].
    bias: View
    #: The negated weight offset, which a second dot applies: [taps in a quad - 1, bytes].
    offsets: View | None
    #: How many of the first strips move along rows. Their filters are packed transposed.
    sideways_strips: int = 0

    def emit(self, builder: KernelBuilder) -> None:
        width, channels = map(builder.size, self.epilogue.output.shape[-2:])
        size, emitter = 4 * builder.isa.lanes, _StripEmitter
        if not builder.isa.dot_input:
            emitter = _MullStripEmitter if builder.isa.registers >= 32 else _StreamingStripEmitter
        for band in self.bands(builder):
            for channel, length in builder.sweep(0, channels, size):
                pitch, kernel, along = lanes_for(length), self, band
                across: tuple[Index, Index] = 0, width
                # The whole strips share one loop, so the first stands for them all.
                strip_number = 0 if length == size else channels // size
                if strip_number < self.sideways_strips:
                    corner = self.window.corner(builder, band, 0, 0)
                    kernel, along = self._transposed(), Band(band.batch, 0, width, corner)
                    across = band.first, band.end
                for place, pixels in builder.sweep(*across, size // pitch):
                    strip = Strip(pixels, length, pitch)
                    emitter(kernel, builder, strip, channel).emit(along, place)

    def _transposed(self) -> DepthwiseDot:
        """Returns the kernel with the roles of rows and columns exchanged."""

        def swapped(view: View) -> View:
            *batch, row, column, channel = range(view.rank)
            return view.transposed([*batch, column, row, channel])

        window, epilogue = self.window, self.epilogue
        window = Window(
            swapped(window.source), window.outputs[::-1], window.column_axis, window.row_axis
        )
        epilogue = Epilogue(swapped(epilogue.output), epilogue.expression)
        return replace(self, window=window, epilogue=epilogue)


class _StripEmitter:
    """Emits the loop that moves one strip down the rows of a band."""

    def __init__(
        self, kernel: DepthwiseDot, builder: KernelBuilder, strip: Strip, channel: Index
    ) -> None:
        self.kernel = kernel
        self.builder = builder
        self.strip = strip
        self.channel = channel
        self.size = 4 * builder.isa.lanes
        self.strip_number = channel // self.size

    def emit(self, band: Band, column: Index) -> None:
        kernel, builder, window = self.kernel, self.builder, self.kernel.window
        # x86 multiplies by memory operands, so weights that would only spill stay where they are.
        is_held = builder.isa.dot_input != U8 or 4 * len(kernel.quads) <= builder.isa.registers // 2
        weights = self._weights(0) if kernel.repeats == 1 and is_held else []
        successors, offsets = self._successors(), self._offsets()
        top = window.corner(builder, band, band.first, column) + self.channel
        carried = {
            number: [builder.variable(v) for v in self._inputs(top, kernel.quads[number])]
            for number in successors
        }
        with builder.loop(band.first, band.end) as row:
            corner = window.corner(builder, band, row, column) + self.channel
            accumulators = [
                builder.variable(self._per_lane(kernel.bias, vector)) for vector in range(4)
            ]
            with builder.loop(0, kernel.repeats) as repeat:
                corner = window.tap(builder, corner, repeat, 0)
                inputs = [
                    [v.value for v in carried[n]] if n in carried else self._inputs(corner, quad)
                    for n, quad in enumerate(kernel.quads)
                ]
                self._accumulate(accumulators, inputs, weights or self._weights(repeat), offsets)
                for number, successor in successors.items():
                    for variable, value in zip(carried[number], inputs[successor], strict=True):
                        variable.value = value
            origin = [*band.batch, row, column, self.channel]
            self._store(
                [accumulator.value for accumulator in accumulators],
                builder.pointer(kernel.epilogue.output, origin),
            )

    def _accumulate(
        self,
        accumulators: Sequence[Variable],
        inputs: ByQuad,
        weights: ByQuad,
        offsets: dict[int, Value],
    ) -> None:
        terms = list(zip(inputs, weights, strict=True))
        if offsets:
            corrections = [[offsets[len(quad)]] * 4 for quad in self.kernel.quads]
            terms += zip(inputs, corrections, strict=True)
        for vectors, factors in terms:
            for accumulator, x, w in zip(accumulators, vectors, factors, strict=True):
                accumulator.value = self.builder.isa.dot(accumulator.value, x, w)

    def _successors(self) -> dict[int, int]:
        """Maps each quad to the quad whose inputs it will need for the next output row."""
        row_axis, quads = self.kernel.window.row_axis, self.kernel.quads
        if row_axis.stride % row_axis.dilation:
            return {}
        lower = [
            tuple((y + row_axis.stride // row_axis.dilation, x) for y, x in quad) for quad in quads
        ]
        return {number: quads.index(quad) for number, quad in enumerate(lower) if quad in quads}

    def _weights(self, repeat: Index) -> list[list[Value]]:
        first = self.builder.pointer(self.kernel.weights, [self.strip_number, repeat])
        return [
            [(first + (4 * quad + vector) * self.size).load(self.size) for vector in range(4)]
            for quad in range(len(self.kernel.quads))
        ]

    def _offsets(self) -> dict[int, Value]:
        """Loads the weight offset's corrections, keyed by the number of taps in a quad."""
        view, counts = self.kernel.offsets, sorted(set(map(len, self.kernel.quads)))
        if view is None:
            return {}
        return {n: self.builder.pointer(view, [n - 1]).load(self.size) for n in counts}

    def _per_lane(self, view: View, vector: int) -> Value:
        lanes = self.builder.isa.lanes
        first = self.builder.pointer(view, [self.strip_number, vector * lanes])
        return load_block(self.builder, view, first, ChannelBlock.of(lanes))

    def _runs(self, pixel_stride: int) -> list[list[int]]:
        """Groups the strip's pixels into runs that lie in memory as they do in the vector."""
        pixels, channels, pitch = self.strip
        # Pixels with spare lanes must each be a run, which any stride but the pitch ensures.
        stride = pixel_stride if channels == pitch else pitch + 1
        return list(contiguous_runs((pixel * stride, pitch) for pixel in range(pixels)))

    def _load(self, first: Pointer) -> Value:
        pixels, channels, pitch = self.strip
        step = require_static(self.kernel.window.offset(0, self.kernel.window.column_axis.stride))
        if len(self._runs(step)) == 1:
            return first.load(pixels * channels, self.size)
        parts = [(first + pixel * step).load(channels, pitch) for pixel in range(pixels)]
        return concatenate(parts).resized(self.size)

    def _taps(self, corner: Pointer, quad: Quad) -> list[Value]:
        window = self.kernel.window
        offsets = [
            window.offset(y * window.row_axis.dilation, x * window.column_axis.dilation)
            for y, x in quad
        ]
        return list(map(self._load, map(self.builder.offsets_from(corner), offsets)))

    def _inputs(self, corner: Pointer, quad: Quad) -> list[Value]:
        """Returns four vectors whose 32-bit lanes each hold a channel's taps, in `narrow_order`."""
        taps = self._taps(corner, quad)
        # The weight of a missing tap is zero, so any bytes will do for it.
        a, b, c, d = (taps[min(place, len(taps) - 1)] for place in range(4))
        pairs = [
            [interleaved(x, y, half).bitcast(I16) for half in (0, 1)] for x, y in ((a, b), (c, d))
        ]
        return [
            interleaved(pairs[0][half], pairs[1][half], quarter).bitcast(a.type.scalar)
            for half in (0, 1)
            for quarter in (0, 1)
        ]

    def _store(self, accumulators: Sequence[Value], first: Pointer) -> None:
        builder, output = self.builder, self.kernel.epilogue.output

        def leaf(vector: int, view: View | Result) -> Value:
            return (
                accumulators[vector] if isinstance(view, Result) else self._per_lane(view, vector)
            )

        def evaluate(expression: Expression) -> list[Value]:
            return [compute(expression, builder.isa, partial(leaf, n)) for n in range(4)]

        narrowing = Narrowing(builder, output, self.kernel.epilogue.expression)
        packed = narrowing.pack(VectorGroup(4, evaluate))
        step = require_static(output.strides[-2])
        for run in self._runs(step):
            length = len(run) * self.strip.channels
            (first + run[0] * step).store(
                packed.lanes_from(run[0] * self.strip.pitch, length), length
            )


class _MullStripEmitter(_StripEmitter):
    """Uses SMULL and SMLAL. No weight is -128, so the products of two taps add up in 16 bits."""

    def _inputs(self, corner: Pointer, quad: Quad) -> list[Value]:
        return self._taps(corner, quad)

    def _accumulate(
        self,
        accumulators: Sequence[Variable],
        inputs: ByQuad,
        weights: ByQuad,
        offsets: dict[int, Value],
    ) -> None:
        taps = [
            (halves(x), halves(w))
            for vectors, factors in zip(inputs, weights, strict=True)
            for x, w in zip(vectors, factors, strict=False)
        ]
        for half in (0, 1):
            half_accumulators = accumulators[2 * half : 2 * half + 2]
            for first in range(0, len(taps), 2):
                pair = [widening_multiply(x[half], w[half]) for x, w in taps[first : first + 2]]
                for accumulator, part in zip(
                    half_accumulators, halves(sum(pair[1:], pair[0])), strict=True
                ):
                    accumulator.value += part.to(I32)
            if offsets:
                widened = [x[half].to(I16) for x, _ in taps]
                self._undo_offset(half_accumulators, sum(widened[1:], widened[0]), offsets)

    def _undo_offset(
        self, accumulators: Sequence[Variable], input_sums: Value, offsets: dict[int, Value]
    ) -> None:
        """Takes from two accumulators what the weight offset added for their eight lanes."""
        offset = next(iter(offsets.values())).lane(0).to(I16).splat(4)
        for accumulator, part in zip(accumulators, halves(input_sums), strict=True):
            accumulator.value += widening_multiply(part, offset)


class _StreamingStripEmitter(_MullStripEmitter):
    """Loads each pair of taps as it is multiplied. Of 16 registers, kept operands would spill."""

    def emit(self, band: Band, column: Index) -> None:
        kernel, builder, window = self.kernel, self.builder, self.kernel.window
        with builder.loop(band.first, band.end) as row:
            corner = window.corner(builder, band, row, column) + self.channel
            accumulators = [builder.variable(self._per_lane(kernel.bias, n)) for n in range(4)]
            with builder.loop(0, kernel.repeats) as repeat:
                weights = builder.pointer(kernel.weights, [self.strip_number, repeat])
                self._stream(accumulators, window.tap(builder, corner, repeat, 0), weights)
            output = builder.pointer(
                kernel.epilogue.output, [*band.batch, row, column, self.channel]
            )
            self._store([total.value for total in accumulators], output)

    def _stream(self, accumulators: Sequence[Variable], corner: Pointer, weights: Pointer) -> None:
        taps = [
            (tap, weights + (4 * number + place) * self.size)
            for number, quad in enumerate(self.kernel.quads)
            for place, tap in enumerate(quad)
        ]
        input_sums = [self.builder.constant(I16.of(8), 0)] * 2
        for first in range(0, len(taps), 2):
            positions, places = zip(*taps[first : first + 2], strict=True)
            inputs = self._taps(corner, positions)
            self._accumulate(accumulators, [inputs], [[p.load(self.size) for p in places]], {})
            if self.kernel.offsets:
                for x in inputs:
                    pairs = zip(input_sums, halves(x), strict=True)
                    input_sums = [total + half.to(I16) for total, half in pairs]
            self.builder.schedule_barrier(*(total.value for total in accumulators))
        if offsets := self._offsets():
            for half, sums in enumerate(input_sums):
                self._undo_offset(accumulators[2 * half : 2 * half + 2], sums, offsets)
