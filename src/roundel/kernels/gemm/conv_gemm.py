"""Emits the GEMM loop nest for convolution and matrix multiplication, with implicit im2col.

M is the output pixels, N the output channels, and K the filter's rows, columns and input channels.
No im2col matrix is built: the K loop reads each pixel's window straight from the padded NHWC image.
A matmul is the case of an image that is one pixel wide. From the outside in:

for each band of output rows whose input fits the cache
    for each group, and each panel of packed weights
        for each register tile of pixels
            set the accumulators to the bias
            for each K step: run the microkernel, and prefetch the next panel
            run the epilogue (requantization, activation, fused operators) and store

At a symbolic width, the columns that whole tiles leave over go to gathered tiles: see `tiling`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, is_negative, size_hint
from roundel.kernels.epilogue import EpilogueWriter, OutputVector
from roundel.kernels.gemm.blocking import LARGE_MATRIX_BYTES
from roundel.kernels.gemm.microkernels.base import ChannelBlock, Microkernel
from roundel.kernels.gemm.panels import KLoop, PackedWeights, Panel
from roundel.kernels.gemm.tiling import Tile
from roundel.kernels.images.window import Band, PixelCursor
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Pointer, Value, minimum, select


@dataclass(frozen=True)
class ConvGemm(Windowed):
    """A convolution or matmul as a tiled GEMM. `conv_gemm_plan.conv_gemm` builds it."""

    k_loop: KLoop
    microkernel: Microkernel
    tile: Tile
    groups: int
    #: Weights that come at run time are a plain view: [*batch, K step, channel].
    weights: PackedWeights | View
    bias: View | None
    #: Whether threads split the groups or panels, and not the image rows, to read fewer weights.
    by_channels: bool = False
    #: Unless it is 0, a run with this many image rows splits those after all, by whole tiles.
    rows_from: int = 0

    @property
    def rows(self) -> Dim:
        if not self.by_channels:
            return super().rows
        channels = require_static(self.epilogue.output.shape[-1])
        parts = self.groups if self.groups > 1 else ceil_div(channels, self.tile.channels)
        if not self.rows_from:
            return parts
        has_few_rows = is_negative(self.window.rows - self.rows_from)
        tiles = ceil_div(self.window.rows, self.tile.rows)
        return has_few_rows * parts + (1 - has_few_rows) * tiles

    @property
    def grain(self) -> int:
        return 1 if self.by_channels else self.tile.rows

    @property
    def by_image_rows(self) -> bool:
        return not self.by_channels

    def relative_cost(self, rows: int) -> float:
        """Rows that whole tiles leave over get tiles of one row, which load more."""
        if not self.microkernel.is_in_order:
            return rows
        height, width, channels = self.tile[:3]
        blocks = self.microkernel.blocks(channels)
        single, whole = (self.microkernel.cycles(n * width, blocks) / n for n in (1, height))
        return rows + rows % height * (single / whole - 1)

    def emit(self, builder: KernelBuilder) -> None:
        microkernel = self.microkernel
        per_group = builder.size(self.epilogue.output.shape[-1]) // self.groups
        groups: tuple[Index, Index] = 0, self.groups
        if self.by_channels and self.groups > 1:
            groups = builder.start, builder.stop
        for band in self._bands(builder):
            tiles = self._tiles_in(builder, band)
            with builder.loop(*groups) as group:
                for in_group, count in self._panels(builder, per_group):
                    channel = group * per_group + in_group
                    blocks = microkernel.with_offset(microkernel.blocks(count))
                    if isinstance(self.weights, View):
                        panel = self._unpacked_panel(builder, self.weights, band, channel, blocks)
                    else:
                        place = group, in_group
                        panel = self.weights.panel(builder, self.k_loop, place, blocks, tiles)
                    if self.tile.columns:
                        self._emit_tiles(builder, band, panel, group, channel)
                    if self.tile.gathered:
                        self._emit_gathered_tiles(builder, band, panel, group, channel)

    def _bands(self, builder: KernelBuilder) -> Iterator[Band]:
        if not self.by_channels:
            return self.bands(builder)
        span: tuple[Index, Index] = 0, builder.size(self.window.rows)
        if self.rows_from:
            own = builder.start * self.tile.rows, minimum(builder.stop * self.tile.rows, span[1])
            span = self._by_row_count(builder, span, own)
        return self.window.bands(builder, span)

    def _by_row_count(
        self, builder: KernelBuilder, if_few: tuple[Index, Index], if_many: tuple[Index, Index]
    ) -> tuple[Value, Value]:
        """Selects one of two ranges, by whether the run has `rows_from` rows."""
        is_few = builder.index(builder.size(self.window.rows)) < self.rows_from
        start, stop = (
            select(is_few, builder.index(a), builder.index(b))
            for a, b in zip(if_few, if_many, strict=True)
        )
        return start, stop

    def _pixel_offset(self, row: int, column: int) -> Dim:
        """Returns the offset between the inputs of two outputs that lie this far apart."""
        window = self.window
        return window.offset(row * window.row_axis.stride, column * window.column_axis.stride)

    def _tiled_width(self, builder: KernelBuilder) -> Index:
        """Returns the columns that rectangular tiles cover. Gathered tiles take the others."""
        width = builder.size(self.window.outputs[1])
        if not self.tile.gathered:
            return width
        return width - width % self.tile.columns if self.tile.columns else 0

    def _tiles_in(self, builder: KernelBuilder, band: Band) -> Index:
        """Returns how many register tiles use each panel in one band."""
        *_, height, width, _ = self.epilogue.output.shape
        if not isinstance(width, int):
            pixels = self.tile.columns or self.tile.gathered
            return ((band.end - band.first) * builder.size(width) + (pixels - 1)) // pixels
        rows: Index
        if isinstance(height, int):
            rows = require_static(self.window.band_rows or height)
        else:
            rows = band.end - band.first
        tile_rows = (rows + (self.tile.rows - 1)) // self.tile.rows
        return tile_rows * ceil_div(width, self.tile.columns)

    def _unpacked_panel(
        self,
        builder: KernelBuilder,
        weights: View,
        band: Band,
        channel: Index,
        blocks: Sequence[ChannelBlock],
    ) -> Panel:
        """Returns a panel that reads run-time weights in place."""
        first = builder.pointer(weights, [*band.batch, 0, channel])
        channel_stride = require_static(weights.strides[-1]) // self.k_loop.depth
        return Panel(first, builder.size(weights.strides[-2]), blocks, None, channel_stride)

    def _panels(self, builder: KernelBuilder, channels: Index) -> Iterator[tuple[Index, int]]:
        """Yields, inside loops, each panel's first channel and its number of channels."""
        size = self.tile.channels
        if not self.by_channels or self.groups > 1:
            yield from builder.sweep(0, channels, size, builder.isa.lanes)
            return
        assert isinstance(channels, int)
        whole, rest = divmod(channels, size)
        start, stop = builder.start, builder.stop
        if self.rows_from:
            start, stop = self._by_row_count(builder, (start, stop), (0, whole + 1))
        with builder.loop(start, minimum(stop, whole)) as panel:
            yield panel * size, size
        if rest:
            with builder.when(stop > whole):
                yield whole * size, rest

    def _emit_tiles(
        self, builder: KernelBuilder, band: Band, panel: Panel, group: Index, channel: Index
    ) -> None:
        """Emits the loops over a band's rectangular tiles, whose pixels have fixed offsets."""
        heights = self.tile.heights(self.epilogue.output.shape[-3])
        for row, rows in builder.sweep(band.first, band.end, *heights):
            for column, columns in self._columns(builder):
                pixels = list(itertools.product(range(rows), range(columns)))
                offsets = [self._pixel_offset(*pixel) for pixel in pixels]
                origin = row, column, channel
                by_pixel = self._accumulate(builder, band, panel, group, origin, offsets)
                vectors = [
                    OutputVector(pixel, block, result)
                    for pixel, results in zip(pixels, by_pixel, strict=True)
                    for block, result in results
                ]
                EpilogueWriter(builder, self.epilogue, [*band.batch, *origin]).write(vectors)

    def _columns(self, builder: KernelBuilder) -> Iterator[tuple[Index, int]]:
        """Yields, inside loops, each rectangular tile's first column and its width."""
        if self.tile.gathered:
            with builder.loop(0, self._tiled_width(builder), self.tile.columns) as column:
                yield column, self.tile.columns
        else:
            yield from builder.sweep(0, self._tiled_width(builder), self.tile.columns)

    def _emit_gathered_tiles(
        self, builder: KernelBuilder, band: Band, panel: Panel, group: Index, channel: Index
    ) -> None:
        """Emits the loop over the pixels that no rectangular tile covers, in row-major order."""
        window, size = self.window, self.tile.gathered
        left, width = self._tiled_width(builder), builder.size(window.outputs[1])
        zero = builder.index(0)
        cursor = PixelCursor(builder, band.first, left, width)
        row_step = builder.size(self._pixel_offset(1, 0))
        column_step = builder.size(self._pixel_offset(0, 1))
        with builder.loop(0, (band.end - band.first) * (width - left), size):
            pixels = [cursor.take() for _ in range(size)]
            # Pixels past the end of the band read its first, and are not stored. The select also
            # keeps LLVM from splitting each offset and moving its arithmetic into the K loop.
            offsets = [
                select(row < band.end, (row - band.first) * row_step + column * column_step, zero)
                for row, column in pixels
            ]
            origin = band.first, 0, channel
            by_pixel = self._accumulate(builder, band, panel, group, origin, offsets)
            for (row, column), results in zip(pixels, by_pixel, strict=True):
                with builder.when(row < band.end):
                    place = [*band.batch, row, column, channel]
                    vectors = [OutputVector((), block, result) for block, result in results]
                    EpilogueWriter(builder, self.epilogue, place).write(vectors)

    def _accumulate(
        self,
        builder: KernelBuilder,
        band: Band,
        panel: Panel,
        group: Index,
        origin: tuple[Index, Index, Index],
        pixels: Sequence[Dim | Value],
    ) -> list[list[tuple[ChannelBlock, Value]]]:
        """Emits one register tile's K loop, and returns the sums of each pixel's blocks.

        `pixels` are the offsets of the pixels' windows from that of `origin`.
        """
        window, microkernel = self.window, self.microkernel
        blocks = panel.blocks[:-1] if microkernel.has_weight_offset else panel.blocks
        row, column, channel = origin
        initial = self.load_bias(builder, self.bias, microkernel.accumulator_type, channel, blocks)
        zero = builder.constant(initial[0].type, 0)
        if microkernel.has_weight_offset:
            initial.append(zero)
        accumulators = microkernel.init_accumulators(initial, len(pixels))
        corner = window.corner(builder, band, row, column)
        if self.groups > 1:
            corner += group * (require_static(window.image.shape[-1]) // self.groups)
        offsets = [p if isinstance(p, Value) else builder.size(p) for p in pixels]
        spaced = [b._replace(start=b.start * panel.channel_stride) for b in panel.blocks]
        packed = self.weights if isinstance(self.weights, PackedWeights) else None
        # One pixel's loads leave few slots for prefetches, and the CPU follows one stream. So only
        # large weights get them, and none on NEON.
        is_large = packed is not None and size_hint(packed.view.size_in_bytes) >= LARGE_MATRIX_BYTES
        has_slots = len(pixels) > 1 or (is_large and not builder.isa.has_lane_multiply)
        for inputs, available, weights in self._k_steps(builder, corner, panel, len(pixels)):
            if packed and has_slots:
                panel.prefetch(ceil_div(packed.prefetches * len(weights), microkernel.span))
            pixel_inputs = [inputs + offset for offset in offsets]
            microkernel.emit_steps(
                accumulators,
                pixel_inputs,
                weights,
                spaced,
                available=available,
                padded=bool(packed),
            )
        by_pixel = []
        for results in microkernel.results(accumulators, len(pixels)):
            if microkernel.has_weight_offset:
                # The last block holds what the weight offset added to every channel.
                results = [result - results[-1].resized(result.lanes) for result in results[:-1]]
            by_pixel.append(list(zip(blocks, results, strict=True)))
        return by_pixel

    def _k_steps(
        self, builder: KernelBuilder, corner: Pointer, panel: Panel, pixels: int
    ) -> Iterator[tuple[Pointer, int, list[Pointer]]]:
        """Emits the unrolled K loop. Yields the inputs, how many are readable, and the weights."""
        window, k_loop, depth = self.window, self.k_loop, self.k_loop.depth
        length = builder.size(k_loop.run_length)
        whole = length // depth
        span = self.microkernel.span
        spans = max(builder.isa.unroll_budget // (span * pixels * len(panel.blocks)), 1)
        if isinstance(whole, int) and whole // span > spans:
            # A loop is needed anyway, so a shorter body that leaves no remainder will do.
            spans = max(n for n in range(1, max(spans // 2, 1) + 1) if whole // span % n == 0)
        input_stride = depth * builder.size(window.source.strides[-1])
        with builder.nest([k_loop.rows, k_loop.runs_per_row]) as (row, run):
            inputs = window.tap(builder, corner, row, run)
            steps_before = (row * k_loop.runs_per_row + run) * builder.size(k_loop.steps_per_run)
            weights = panel.first + steps_before * panel.stride
            for first, count in builder.sweep(0, whole, spans * span):
                x, w = inputs + first * input_stride, weights + first * panel.stride
                for steps in _in_spans(count, span):
                    places = [w + step * panel.stride for step in steps]
                    yield x + steps.start * input_stride, depth * len(steps), places
            if isinstance(length, int) and length % depth:
                yield (
                    inputs + max(length - depth, 0),
                    min(length, depth),
                    [weights + whole * panel.stride],
                )


def _in_spans(steps: int, span: int) -> Iterator[range]:
    """Splits K steps into whole spans, and the rest into halves and quarters of a span."""
    first = 0
    while first < steps:
        while first + span > steps:
            span //= 2
        yield range(first, first + span)
        first += span
