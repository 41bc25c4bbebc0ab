"""Computes a fused elementwise expression, with broadcasting."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, product, size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder, views_in
from roundel.kernels.ragged_rows import (
    FULL_RUN,
    ROW_WIDTH,
    as_ragged_rows,
    row_length,
    sweep_blocks,
)
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View, as_rows, merge_axes
from roundel.lang import Index, Value
from roundel.lang.targets.microcontroller import Microcontroller

#: The channel count that fills vectors well enough.
_MANY_CHANNELS = 32
_REGISTERS_PER_STREAM = 8


@dataclass(frozen=True)
class Map(Kernel):
    """A kernel that consists of an epilogue alone."""

    epilogue: Epilogue
    #: The elements in the last two axes together, if the last row may be short.
    ragged_length: Dim | None = None

    @classmethod
    def of(cls, epilogue: Epilogue) -> "Map":
        views, length = as_ragged_rows(views_in(epilogue))
        return cls(epilogue.rearranged(lambda _: views), length)

    @classmethod
    def in_full_vectors(cls, epilogue: Epilogue) -> "Map":
        """Repeats per-channel constants, so that even few channels fill whole vectors."""
        views, length = _tile_channel_constants(views_in(epilogue))
        tiled = epilogue.rearranged(lambda _: views)
        return cls.of(tiled) if length is None else cls(tiled, length)

    @classmethod
    def by_image_rows(cls, epilogue: Epilogue) -> "Map":
        """Uses image rows as the kernel's rows, so that it can be interleaved with convolutions."""
        width = size_hint(product(epilogue.output.shape[2:]))
        return cls(epilogue.rearranged(partial(as_rows, widths=[width] if width >= 16 else ())))

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[0]

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    @property
    def hoists_addresses(self) -> bool:
        return True

    def row_footprints(self) -> list[RowFootprint]:
        return [RowFootprint.of(view, 1) for view in views_in(self.epilogue)]

    def emit(self, builder: KernelBuilder) -> None:
        output = self.epilogue.output
        *outer, width = output.shape
        lanes = builder.isa.lanes if output.strides[-1] == 1 else 1
        uniform = self._uniform_operands(builder)
        with builder.nest(outer, ranged=True) as position:
            end = row_length(builder, position[-1], width, self.ragged_length)
            for column, blocks in sweep_blocks(builder, end, lanes, views_in(self.epilogue)):
                self._write(builder, [*position, column], blocks, uniform)

    def _uniform_operands(self, builder: KernelBuilder) -> dict[View, Value]:
        """Loads scalars before the loops. A C compiler cannot, since a store may alias them."""
        if not isinstance(builder.isa, Microcontroller) or 0 in self.epilogue.output.shape:
            return {}
        scalars = [view for view in self.epilogue.operands if not any(view.strides)]
        one = ChannelBlock(0, 1, 1)
        return {view: load_block(builder, view, builder.pointer(view), one) for view in scalars}

    def _write(
        self,
        builder: KernelBuilder,
        origin: Sequence[Index],
        blocks: Sequence[ChannelBlock],
        uniform: Mapping[View, Value],
    ) -> None:
        vectors = [OutputVector((), block) for block in blocks]
        if not (self.epilogue.output.element.is_float and builder.target.has_fast_vectors):
            writer = EpilogueWriter(builder, self.epilogue, origin)
            for (view, value), block in itertools.product(uniform.items(), blocks):
                writer.loaded[view, 0, block._replace(start=0)] = value.splat(block.lanes)
            writer.write(vectors)
            return
        # Each vector has its own writer, since interleaved code cannot share loads.
        results = interleave_streams(
            builder,
            [partial(EpilogueWriter(builder, self.epilogue, origin).evaluate, v) for v in vectors],
        )
        EpilogueWriter(builder, Epilogue(self.epilogue.output), origin).write(
            [OutputVector((), *both) for both in zip(blocks, results, strict=True)]
        )


def interleave_streams(
    builder: KernelBuilder, streams: Sequence[Callable[[], Value]]
) -> list[Value]:
    """Interleaves as many polynomials or other long chains at a time as the registers hold."""
    count = max(builder.isa.registers // _REGISTERS_PER_STREAM, 1)
    groups = (streams[first : first + count] for first in range(0, len(streams), count))
    return [result for group in groups for result in builder.interleave(group)]


def _tile_channel_constants(views: Sequence[View]) -> tuple[Sequence[View], Dim | None]:
    """Merges pixels into the channel axis, by tiling constants such as an image's mean.

    Also returns the length of the merged axes, if their last row may be short.
    """
    merged = merge_axes(views)
    if merged[0].rank < 2:
        return views, None
    *outer, pixels, channels = merged[0].shape
    if not isinstance(channels, int) or channels >= _MANY_CHANNELS:
        return views, None
    period = FULL_RUN // gcd(channels, FULL_RUN)
    if isinstance(pixels, int):
        count, length = gcd(pixels, period), None
    else:
        count, length = period * ceil_div(ROW_WIDTH, period * channels), pixels * channels
    shape, joined = (*outer, ceil_div(pixels, count), count * channels), []
    for view in merged:
        *others, pixel_stride, channel_stride = view.strides
        if pixel_stride == channel_stride * channels:
            joined.append(view.restrided(shape, (*others, pixel_stride * count, channel_stride)))
        elif set(view.strides[:-1]) == {0} and (value := view.value) is not None and value.size:
            joined.append(
                View.constant(np.tile(value[(0,) * (view.rank - 1)], count)).broadcast(shape)
            )
        else:
            return views, None
    return joined, length
