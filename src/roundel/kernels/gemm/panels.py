"""Describes a GEMM's loop over K, and the panels of weights that it reads and prefetches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import Index, Pointer, Variable, maximum, minimum

_STREAM_BYTES = 4096


class KLoop(NamedTuple):
    """The reduction loop over a window: filter rows, contiguous runs in each, and their steps."""

    rows: int
    runs_per_row: int
    run_length: Dim
    #: The inputs in a step. A short last step backs up to stay within its run, and the inputs that
    #: it reads twice meet zero weights.
    depth: int

    @property
    def steps_per_run(self) -> Dim:
        if self.depth == 1:
            return self.run_length
        return ceil_div(require_static(self.run_length), self.depth)

    @property
    def steps(self) -> Dim:
        return self.rows * self.runs_per_row * self.steps_per_run


class PrefetchCursor(NamedTuple):
    #: The byte offset of the next prefetch from the panel's start. Each one adds `stride` to it.
    distance: Variable
    stride: Index


class Panel(NamedTuple):
    """The weights, for all of K, of the output channels that one register tile computes."""

    first: Pointer
    #: The distance between the weights of two K steps.
    stride: Index
    blocks: Sequence[ChannelBlock]
    prefetch_cursor: PrefetchCursor | None = None
    #: Other than 1 only where a block is one channel.
    channel_stride: int = 1

    def prefetch(self, lines: int) -> None:
        """Prefetches the next cache lines of the panel that follows."""
        if cursor := self.prefetch_cursor:
            for _ in range(lines):
                self.first.prefetch(cursor.distance.value)
                cursor.distance.value += cursor.stride


@dataclass(frozen=True)
class PackedWeights:
    """Constant weights, packed into panels in the order that the microkernel reads them."""

    #: [group, one panel after another]
    view: View
    per_channel: int
    #: How many cache lines of the next panel to prefetch in each `span` K steps. It may be zero.
    prefetches: int
    span: int
    #: The channels in a panel, if each panel also has a block for the weight offset, or else 0.
    offset_after: int = 0

    def panel(
        self,
        builder: KernelBuilder,
        k_loop: KLoop,
        origin: Sequence[Index],
        blocks: Sequence[ChannelBlock],
        tiles: Index,
    ) -> Panel:
        """Returns the panel at a (group, channel), set to prefetch the next over `tiles` tiles."""
        group, channel = origin
        lanes, size = sum(block.lanes for block in blocks), self.view.element.bytes
        if self.offset_after:
            channel += channel // self.offset_after * builder.isa.lanes
        first = builder.pointer(self.view, [group, channel * self.per_channel])
        step = lanes * (self.per_channel // require_static(k_loop.steps))
        if not self.prefetches:
            return Panel(first, step, blocks)
        prefetch_count = maximum(tiles, 1) * self.prefetches
        span_bytes = self.span * step * size
        stride = minimum((prefetch_count + (span_bytes - 1)) // prefetch_count, CACHE_LINE)
        # A single tile has no time to prefetch a whole panel, so it stays just ahead of itself.
        is_only_tile = isinstance(tiles, int) and tiles == 1
        ahead = _STREAM_BYTES if is_only_tile else lanes * self.per_channel * size
        distance = builder.variable(builder.index(ahead))
        return Panel(first, step, blocks, PrefetchCursor(distance, stride))
