"""Contract: convolution and matrix product, a tile of pixels by channels at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim
from roundel.kernels.epilogue import EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock, Microkernel
from roundel.kernels.gemm.tiling import Tile
from roundel.kernels.images.window import Band
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import Index, Pointer, Variable, maximum, minimum

_STREAM_BYTES = 4096


class KLoop(NamedTuple):
    """The order in which a window's inputs are read: runs of neighbours, a step at a time."""

    rows: int
    runs_per_row: int
    run_length: Dim
    #: The inputs in a step. A short last step backs up, so that it stays within its run.
    depth: int

    @property
    def steps_per_run(self) -> Dim:
        return (
            self.run_length
            if self.depth == 1
            else -(-require_static(self.run_length) // self.depth)
        )

    @property
    def steps(self) -> Dim:
        return self.rows * self.runs_per_row * self.steps_per_run


class Lookahead(NamedTuple):
    #: How many bytes past a panel's first the next prefetch goes, and how that grows with each.
    distance: Variable
    stride: Index


class Panel(NamedTuple):
    """The weights of the output channels that a tile computes."""

    first: Pointer
    #: How far apart the weights of two steps are.
    stride: Index
    blocks: Sequence[ChannelBlock]
    lookahead: Lookahead | None = None
    #: Other than 1 only where a block is one channel.
    channel_stride: int = 1


@dataclass(frozen=True)
class PackedWeights:
    #: [group, one panel after another]
    view: View
    per_channel: int
    #: How many lines of the next panel a span of steps asks for, which may be none.
    prefetches: int
    span: int
    #: The channels of a panel, if each is followed by the block of an offset product.
    offset_after: int = 0

    def panel(
        self,
        builder: KernelBuilder,
        walk: KLoop,
        place: Sequence[Index],
        blocks: Sequence[ChannelBlock],
        tiles: Index,
    ) -> Panel:
        """At a group and a channel. The next is fetched while the tiles use this one."""
        group, channel = place
        lanes, size = sum(block.lanes for block in blocks), self.view.element.bytes
        if self.offset_after:
            channel += channel // self.offset_after * builder.isa.lanes
        first = builder.pointer(self.view, [group, channel * self.per_channel])
        if not self.prefetches:
            return Panel(first, lanes * walk.depth, blocks)
        shares = maximum(tiles, 1) * self.prefetches
        span_bytes = self.span * lanes * walk.depth * size
        stride = minimum((shares + (span_bytes - 1)) // shares, CACHE_LINE)
        # A lone tile has no time to fetch a whole panel ahead, and keeps just ahead of itself.
        is_alone = isinstance(tiles, int) and tiles == 1
        ahead = _STREAM_BYTES if is_alone else lanes * self.per_channel * size
        distance = builder.variable(builder.index(ahead))
        return Panel(first, lanes * walk.depth, blocks, Lookahead(distance, stride))


@dataclass(frozen=True)
class ConvGemm(Windowed):
    walk: KLoop
    product: Microkernel
    tile: Tile
    groups: int
    #: A plain view is [*batch, step, channel].
    weights: PackedWeights | View
    bias: View | None
    #: Whether its rows are the groups or else the panels, so that a thread reads fewer weights.
    by_channels: bool = False

    @property
    def rows(self) -> Dim:
        if not self.by_channels:
            return super().rows
        channels = require_static(self.epilogue.output.shape[-1])
        return self.groups if self.groups > 1 else -(-channels // self.tile.channels)

    @property
    def grain(self) -> int:
        return 1 if self.by_channels else self.tile.rows

    @property
    def by_image_rows(self) -> bool:
        return not self.by_channels

    def emit(self, builder: KernelBuilder) -> None:
        tile, window = self.tile, self.window
        *_, height, width, channels = self.epilogue.output.shape
        per_group = builder.size(channels) // self.groups
        groups = (
            (builder.start, builder.stop)
            if self.by_channels and self.groups > 1
            else (0, self.groups)
        )
        every_row = 0, builder.size(window.rows)
        for band in window.bands(builder, every_row) if self.by_channels else self.bands(builder):
            is_known = isinstance(height, int)
            in_band = (
                window.band_rows or require_static(height) if is_known else band.end - band.first
            )
            tiles = (
                (in_band + (tile.rows - 1)) // tile.rows * -(-require_static(width) // tile.columns)
            )
            with builder.loop(*groups) as group:
                for in_group, length in self._panels(builder, per_group):
                    channel, blocks = group * per_group + in_group, self.product.blocks(length)
                    blocks = self.product.with_offset(blocks)
                    if isinstance(self.weights, View):
                        first = builder.pointer(self.weights, [*band.batch, 0, channel])
                        panel = Panel(first, builder.size(self.weights.strides[-2]), blocks)
                        spacing = require_static(self.weights.strides[-1]) // self.walk.depth
                        panel = panel._replace(channel_stride=spacing)
                    else:
                        panel = self.weights.panel(
                            builder, self.walk, (group, in_group), blocks, tiles
                        )
                    for row, rows in builder.sweep(band.first, band.end, *tile.heights(height)):
                        for column, columns in builder.sweep(
                            0, require_static(width), tile.columns
                        ):
                            pixels = list(itertools.product(range(rows), range(columns)))
                            self._emit_tile(
                                builder, band, panel, group, (row, column, channel), pixels
                            )

    def _panels(self, builder: KernelBuilder, channels: Index) -> Iterator[tuple[Index, int]]:
        """Yields, inside loops, the first channel and the number of them."""
        size = self.tile.channels
        if not self.by_channels or self.groups > 1:
            yield from builder.sweep(0, channels, size, builder.isa.lanes)
            return
        assert isinstance(channels, int)
        whole, rest = divmod(channels, size)
        with builder.loop(builder.start, minimum(builder.stop, whole)) as panel:
            yield panel * size, size
        if rest:
            with builder.when(builder.stop > whole):
                yield whole * size, rest

    def _emit_tile(
        self,
        builder: KernelBuilder,
        band: Band,
        panel: Panel,
        group: Index,
        origin: tuple[Index, Index, Index],
        pixels: Sequence[tuple[int, int]],
    ) -> None:
        window, product = self.window, self.product
        blocks = panel.blocks[: len(panel.blocks) - product.has_weight_offset]
        row, column, channel = origin
        starts = self.starts(builder, self.bias, product.accumulator_type, channel, blocks)
        starts += [builder.constant(starts[0].type, 0)] * product.has_weight_offset
        sums = product.start(starts, len(pixels))
        corner = window.corner(builder, band, row, column)
        if self.groups > 1:
            corner += group * (require_static(window.image.shape[-1]) // self.groups)
        offsets = [
            builder.size(window.offset(y * window.row_axis.stride, x * window.column_axis.stride))
            for y, x in pixels
        ]
        packed = self.weights if isinstance(self.weights, PackedWeights) else None
        # On NEON one pixel's loads leave no slots for prefetches, and the CPU follows one stream.
        has_slots = len(pixels) > 1 or not builder.isa.has_lane_multiply
        for inputs, available, weights in self._steps(builder, corner, panel, len(pixels)):
            if packed and has_slots and (lookahead := panel.lookahead):
                for _ in range(-(-packed.prefetches * len(weights) // product.span)):
                    panel.first.prefetch(lookahead.distance.value)
                    lookahead.distance.value += lookahead.stride
            each = [inputs + offset for offset in offsets]
            spaced = [b._replace(start=b.start * panel.channel_stride) for b in panel.blocks]
            product.steps(sums, each, weights, spaced, available=available, padded=bool(packed))
        pieces = []
        for pixel, totals in zip(pixels, product.all_totals(sums, len(pixels)), strict=True):
            if product.has_weight_offset:
                totals = [total - totals[-1].resized(total.lanes) for total in totals[:-1]]
            pieces += [OutputVector(pixel, *each) for each in zip(blocks, totals, strict=True)]
        EpilogueWriter(builder, self.epilogue, [*band.batch, *origin]).write(pieces)

    def _steps(
        self, builder: KernelBuilder, corner: Pointer, panel: Panel, pixels: int
    ) -> Iterator[tuple[Pointer, int, list[Pointer]]]:
        """Yields, inside loops, the inputs of a few steps, how many there are, and the weights."""
        window, walk, depth = self.window, self.walk, self.walk.depth
        length = builder.size(walk.run_length)
        whole = length // depth
        span = self.product.span
        spans = max(builder.isa.unroll_budget // (span * pixels * len(panel.blocks)), 1)
        if isinstance(whole, int) and whole // span > spans:
            # A loop is needed anyway, so a shorter body that leaves no remainder will do.
            spans = max(n for n in range(1, max(spans // 2, 1) + 1) if whole // span % n == 0)
        input_stride = depth * builder.size(window.source.strides[-1])
        with builder.nest([walk.rows, walk.runs_per_row]) as (row, run):
            inputs = window.tap(builder, corner, row, run)
            steps_before = (row * walk.runs_per_row + run) * builder.size(walk.steps_per_run)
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
    """Whole ones, and then their halves and quarters."""
    first = 0
    while first < steps:
        while first + span > steps:
            span //= 2
        yield range(first, first + span)
        first += span
