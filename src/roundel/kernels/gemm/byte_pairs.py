"""Implements an exact int8 GEMM on VPMADDUBSW, for x86 without VNNI.

That instruction needs a quarter to a third fewer operations than inputs widened to int16, but can
saturate. The weights that could are taken out and applied apart: see `byte_pair_weights`. A vector
of channels would nearly always hold some, so here the lanes are pixels and the weights are
broadcast. A correction then costs one step of one channel. From the outside in:

for each band of output rows
    pack its windows, transposed, into strips of two vectors of pixels
    for each panel of channels, and each strip
        for each register tile of channels: run the K loop, and store the sums
        add the panel's corrections to the sums
        transpose them, and run the epilogue on each pixel
"""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.gemm.panels import KLoop
from roundel.kernels.images.window import Band, PixelCursor
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import UNSIGNED_OFFSET, View, require_static
from roundel.lang import I8, I16, I32, INDEX, U8, Index, Pointer, Value, Variable, minimum, select
from roundel.lang.shuffles import transposed
from roundel.lang.targets import Isa

#: The vectors of pixels in a strip, and the K steps in one turn of the loop.
STRIP_VECTORS = UNROLLED_STEPS = 2
#: A correction is the offset of its inputs in a strip, that of its sums, and its word.
CORRECTION_LENGTH = 3


def tile_channels(isa: Isa) -> int:
    """Returns the channels of a register tile, whose accumulators take half of the registers."""
    return isa.registers // 2 // STRIP_VECTORS


@dataclass(frozen=True)
class BytePairGemm(Windowed):
    """A convolution or matmul of bytes. `byte_pair_plan.byte_pair_gemm` builds it."""

    #: The loop over a window of the image, in steps of four bytes.
    window_loop: KLoop
    #: The K steps whose products are summed in int16, one or two.
    summed_steps: int
    #: [tile, step, channel] of words, where the first step holds the bias.
    weights: View
    #: The first correction, and for each panel the offset of its own. One more offset ends them.
    corrections: View
    correction_starts: View
    #: Scratch: [strip, step, pixel] of words, and a panel's sums for a strip, both ways round.
    strips: View
    sums_by_channel: View
    sums_by_pixel: View
    #: Whether threads split the panels, and not the image rows, to read fewer weights.
    by_channels: bool

    @property
    def rows(self) -> Dim:
        return ceil_div(self._channels, self._panel_channels) if self.by_channels else super().rows

    @property
    def grain(self) -> int:
        is_matrix = self.window.outputs[1] == 1 and not self.by_channels
        return self._strip_pixels if is_matrix else 1

    @property
    def by_image_rows(self) -> bool:
        return not self.by_channels

    @property
    def _channels(self) -> int:
        return require_static(self.epilogue.output.shape[-1])

    @property
    def _panel_channels(self) -> int:
        return require_static(self.sums_by_channel.shape[0])

    @property
    def _strip_pixels(self) -> int:
        return require_static(self.strips.shape[2])

    def emit(self, builder: KernelBuilder) -> None:
        panels: tuple[Index, Index] = 0, ceil_div(self._channels, self._panel_channels)
        bands = self.bands(builder)
        if self.by_channels:
            panels = builder.start, builder.stop
            bands = self.window.bands(builder, (0, builder.size(self.window.rows)))
        width = builder.size(self.window.outputs[1])
        for band in bands:
            pixels = builder.index((band.end - band.first) * width)
            self._pack(builder, band, pixels)
            with builder.loop(*panels) as panel:
                self._emit_panel(builder, band, pixels, panel)

    def _pack(self, builder: KernelBuilder, band: Band, pixels: Value) -> None:
        """Fills the strips. Lanes beyond the band repeat its first pixel."""
        window, lanes, size = self.window, builder.isa.lanes, self._strip_pixels
        rows, runs, run_length, depth = self.window_loop
        cursor = PixelCursor(builder, band.first, 0, builder.size(window.outputs[1]))
        row_step = builder.size(window.offset(window.row_axis.stride, 0))
        column_step = builder.size(window.offset(0, window.column_axis.stride))
        with builder.loop(0, pixels, lanes) as first:
            offsets = [
                select(row < band.end, (row - band.first) * row_step + column * column_step, 0)
                for row, column in [cursor.take() for _ in range(lanes)]
            ]
            vector = builder.pointer(self.strips, [first // size, 0, first % size])
            with builder.nest([rows, runs]) as (row, run):
                tap = window.tap(builder, band.corner, row, run)
                steps_before = (row * runs + run) * require_static(self.window_loop.steps_per_run)
                for start, length in builder.sweep(0, require_static(run_length), depth * lanes):
                    loaded = [(tap + start + at).load(length, depth * lanes) for at in offsets]
                    into = vector + (steps_before + start // depth) * size
                    steps = transposed([x.bitcast(I32) for x in loaded])[: ceil_div(length, depth)]
                    for step, words in enumerate(steps):
                        if tap.element == I8:
                            words = (words.bitcast(U8) ^ UNSIGNED_OFFSET).bitcast(I32)
                        (into + step * size).store(words)

    def _emit_panel(self, builder: KernelBuilder, band: Band, pixels: Value, panel: Index) -> None:
        size, lanes = self._strip_pixels, builder.isa.lanes
        cursor = PixelCursor(builder, band.first, 0, builder.size(self.window.outputs[1]))
        # Each strip prefetches an equal part of the next panel.
        strips = (pixels + (size - 1)) // size
        prefetched = builder.variable(builder.index(0))
        turn_bytes = 4 * UNROLLED_STEPS * tile_channels(builder.isa)
        with builder.loop(0, pixels, size) as first:
            strip, count = builder.pointer(self.strips, [first // size]), pixels - first
            prefetch = prefetched, (strips + (turn_bytes - 1)) // strips
            with builder.when(count > lanes):
                self._multiply(builder, strip, STRIP_VECTORS, panel, *prefetch)
            with builder.otherwise():
                self._multiply(builder, strip, 1, panel, *prefetch)
            self._write(builder, band, cursor, minimum(count, size), panel * self._panel_channels)

    def _multiply(
        self,
        builder: KernelBuilder,
        strip: Pointer,
        vectors: int,
        panel: Index,
        prefetched: Variable,
        prefetch_stride: Value,
    ) -> None:
        """Computes a panel's sums for the first `vectors` of a strip."""
        isa, size, steps = builder.isa, self._strip_pixels, require_static(self.strips.shape[1])
        width, starts = tile_channels(isa), range(0, vectors * isa.lanes, isa.lanes)
        first_tile = panel * (self._panel_channels // width)
        next_panel = builder.pointer(self.weights, [first_tile + self._panel_channels // width])
        channels = minimum(self._channels - panel * self._panel_channels, self._panel_channels)
        with builder.loop(0, channels, width) as channel:
            tile = builder.pointer(self.weights, [first_tile + channel // width])
            biases = [(tile + n).load().splat(isa.lanes) for n in range(width)]
            accumulators = [[builder.variable(bias) for _ in starts] for bias in biases]
            for step, count in builder.sweep(0, steps, UNROLLED_STEPS):
                next_panel.prefetch(prefetched.value)
                prefetched.value += prefetch_stride
                x, w = strip + step * size, tile + (step + 1) * width
                for n in range(0, count, self.summed_steps):
                    self._emit_steps(isa, accumulators, x + n * size, w + n * width)
            for number, totals in enumerate(accumulators):
                sums = builder.pointer(self.sums_by_channel, [channel]) + number * size
                for start, total in zip(starts, totals, strict=True):
                    (sums + start).store(total.value)
        self._correct(builder, strip, starts, panel)

    def _emit_steps(
        self, isa: Isa, accumulators: Sequence[Sequence[Variable]], inputs: Pointer, words: Pointer
    ) -> None:
        """Adds the steps that are summed in int16 to the accumulators, [channel][vector]."""
        steps = range(self.summed_steps)
        vectors = [
            [(inputs + n * self._strip_pixels + number * isa.lanes).load(isa.lanes) for n in steps]
            for number in range(len(accumulators[0]))
        ]
        for channel, totals in enumerate(accumulators):
            weights = [(words + n * len(accumulators) + channel).load() for n in steps]
            for total, vector in zip(totals, vectors, strict=True):
                total.value = _dot(isa, total.value, vector, weights)

    def _correct(self, builder: KernelBuilder, strip: Pointer, starts: range, panel: Index) -> None:
        bounds = builder.pointer(self.correction_starts, [panel])
        first, end = ((bounds + n).load().to(INDEX) for n in range(2))
        with builder.loop(first, end, CORRECTION_LENGTH) as place:
            correction = builder.pointer(self.corrections) + place
            step, channel, word = ((correction + n).load() for n in range(CORRECTION_LENGTH))
            inputs, sums = strip + step, builder.pointer(self.sums_by_channel) + channel
            for start in starts:
                total, x = ((each + start).load(starts.step) for each in (sums, inputs))
                (sums + start).store(_dot(builder.isa, total, [x], [word]))

    def _write(
        self, builder: KernelBuilder, band: Band, cursor: PixelCursor, pixels: Value, channel: Index
    ) -> None:
        """Transposes the sums of a strip's first `pixels`, and runs the epilogue on them."""
        lanes, whole = builder.isa.lanes, self._panel_channels
        channels = builder.index(minimum(self._channels - channel, whole))
        with builder.loop(0, pixels, lanes) as pixel, builder.loop(0, channels, lanes) as block:
            source = builder.pointer(self.sums_by_channel, [block, pixel])
            into = builder.pointer(self.sums_by_pixel, [pixel, block])
            rows = [(source + n * self._strip_pixels).load(lanes) for n in range(lanes)]
            for n, sums in enumerate(transposed(rows)):
                (into + n * whole).store(sums)
        for length in {min(self._channels, whole), self._channels % whole} - {0}:
            with builder.when(channels.equals(length)), builder.loop(0, pixels) as pixel:
                first = builder.pointer(self.sums_by_pixel, [pixel])
                vectors = [
                    OutputVector((), block, (first + block.start).load(block.lanes))
                    for block in blocks_of(length, lanes, min_lanes=4)
                ]
                origin = [*band.batch, *cursor.take(), channel]
                EpilogueWriter(builder, self.epilogue, origin).write(vectors)


def _dot(isa: Isa, sums: Value, inputs: Sequence[Value], words: Sequence[Value]) -> Value:
    """Adds the products of some steps' inputs and words, which are first summed in int16."""
    pairs = sums.builder.constant(I16.of(2 * sums.lanes), 0)
    for x, word in zip(inputs, words, strict=True):
        pairs = isa.small_pair_dot(pairs, x.bitcast(U8), word.splat(sums.lanes).bitcast(I8))
    return isa.pair_dot(sums, pairs, sums.builder.constant(pairs.type, 1))
