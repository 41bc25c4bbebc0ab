"""Implements max and average pooling. Windows are clipped to the image, so no padding is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir.dims import is_static
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.window import images_in_range
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.fold import CHUNK_LENGTH, ReduceOp, Reducer, loaded_type
from roundel.lang import I32, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.types import lanes_for
from roundel.ops.core.shapes import WindowAxis


class _Patch(NamedTuple):
    """Some channels of one output pixel, and the part of the image that its window covers."""

    output: list[Index]
    corner: list[Index]
    rows: Index
    columns: Index
    blocks: list[ChannelBlock]


@dataclass(frozen=True)
class _Pooling(Windowed):
    @property
    def hoists_addresses(self) -> bool:
        return True

    def _patches(self, builder: KernelBuilder, vectors: int) -> Iterator[_Patch]:
        window, lanes = self.window, builder.isa.lanes
        batches, height, width, channels = window.image.shape
        top, left = builder.size(window.top), builder.size(window.left)
        clips_rows, clips_columns = any(window.padding[:2]), any(window.padding[2:4])
        row_axis, column_axis = window.row_axis, window.column_axis
        heights, widths = builder.size(height), builder.size(width)

        def patches(pixel: list[Index], corner: list[Index], *size: Index) -> Iterator[_Patch]:
            rows, columns = size
            groups = builder.sweep_vectors(channels, lanes, vectors)
            if lanes == 1 and window.image.element.bits == 16:
                # Several scalar channels share the loops over the window, which cost the most.
                groups = builder.sweep(0, builder.size(channels), vectors)
            for channel, length in groups:
                blocks = blocks_of(length, lanes)
                yield _Patch([*pixel, channel], [*corner, channel], rows, columns, blocks)

        def clipped(batch: list[Index], row: Index, column: Index) -> Iterator[_Patch]:
            y, rows = clipped_window(row, row_axis, top, heights, clips_rows)
            x, columns = clipped_window(column, column_axis, left, widths, clips_columns)
            return patches([*batch, row, column], [*batch, y, x], rows, columns)

        for batch, first, end in images_in_range(builder, (batches,), window.outputs[0]):
            with (
                builder.loop(first, end) as row,
                builder.loop(0, builder.size(window.outputs[1])) as column,
            ):
                is_compact = is_static([height, width]) and not builder.target.has_fast_vectors
                if is_compact or window.padding.is_empty:
                    yield from clipped(batch, row, column)
                    continue
                # Windows that lie inside the image get loops of a fixed length, which unroll.
                y = builder.index(row * row_axis.stride - top)
                x = builder.index(column * column_axis.stride - left)
                has_all_rows = (y >= 0) & (y <= heights - row_axis.taps)
                with builder.when(has_all_rows & (x >= 0) & (x <= widths - column_axis.taps)):
                    pixel, corner = [*batch, row, column], [*batch, y, x]
                    yield from patches(pixel, corner, row_axis.taps, column_axis.taps)
                with builder.otherwise():
                    yield from clipped(batch, row, column)

    def _pixel(self, builder: KernelBuilder, patch: _Patch, y: Index, x: Index) -> Pointer:
        row_step, column_step = map(builder.size, self.window.image.strides[1:3])
        return builder.pointer(self.window.image, patch.corner) + y * row_step + x * column_step

    def _load(self, builder: KernelBuilder, patch: _Patch, y: Index, x: Index) -> list[Value]:
        image, pixel = self.window.image, self._pixel(builder, patch, y, x)
        return [load_block(builder, image, pixel + block.start, block) for block in patch.blocks]


@dataclass(frozen=True)
class Pool(_Pooling):
    """Reduces each window. An average counts only the pixels inside the image."""

    reducer: Reducer

    def emit(self, builder: KernelBuilder) -> None:
        on_bytes = self.reducer == Reducer(ReduceOp.MAX) and self.window.image.element.bits == 8
        fold = self._max_of_bytes if on_bytes and builder.isa.packs_bytes else self._fold
        for patch in self._patches(builder, 4):
            count = patch.rows * patch.columns
            results = [
                self.reducer.finish(accumulator, count) for accumulator in fold(builder, patch)
            ]
            vectors = [OutputVector((), *both) for both in zip(patch.blocks, results, strict=True)]
            EpilogueWriter(builder, self.epilogue, patch.output).write(vectors)

    def _max_of_bytes(self, builder: KernelBuilder, patch: _Patch) -> list[Value]:
        """Takes the maximum on one vector of bytes, and widens it only at the end."""
        image, length = self.window.image, sum(block.length for block in patch.blocks)
        best = builder.variable(ReduceOp.MAX.identity(builder, image.element.of(lanes_for(length))))
        with builder.loop(0, patch.rows) as y, builder.loop(0, patch.columns) as x:
            best.value = maximum(best.value, self._pixel(builder, patch, y, x).load(length))
        return [
            best.value.lanes_from(b.start, b.length).to(I32) - image.stored_offset
            for b in patch.blocks
        ]

    def _fold(self, builder: KernelBuilder, patch: _Patch) -> list[Value]:
        window, combine = self.window, self.reducer.fold.combine

        def new_accumulators() -> list[Variable]:
            starts = (self.reducer.start(builder, window.image, b.lanes) for b in patch.blocks)
            return list(map(builder.variable, starts))

        accumulators = new_accumulators()
        by_rows = window.row_axis.taps * window.column_axis.taps > CHUNK_LENGTH
        with builder.loop(0, patch.rows) as y:
            partial = new_accumulators() if by_rows else accumulators
            with builder.loop(0, patch.columns) as x:
                for accumulator, loaded in zip(
                    partial, self._load(builder, patch, y, x), strict=True
                ):
                    term = self.reducer.term_of(builder, window.image, loaded, {})
                    accumulator.value = combine(accumulator.value, term)
            if by_rows:
                for accumulator, part in zip(accumulators, partial, strict=True):
                    accumulator.value = combine(accumulator.value, part.value)
        return [accumulator.value for accumulator in accumulators]


@dataclass(frozen=True)
class PoolWithIndices(_Pooling):
    """Max pooling that also stores the flat index of the first maximum. NaN never wins."""

    indices: Epilogue
    #: Whether indices run through the batch, or start again with each image.
    counts_batch: bool

    def emit(self, builder: KernelBuilder) -> None:
        image, index_type = self.window.image, self.indices.output.element
        height, width, depth = map(builder.size, image.shape[1:])
        for patch in self._patches(builder, 1):
            (block,) = patch.blocks
            batch, top, left, channel = patch.corner
            best = builder.variable(
                ReduceOp.MAX.identity(builder, loaded_type(image).of(block.lanes))
            )
            found = builder.variable(builder.constant(index_type.of(block.lanes), 0))
            with builder.loop(0, patch.rows) as y, builder.loop(0, patch.columns) as x:
                (loaded,) = self._load(builder, patch, y, x)
                wins = loaded > best.value
                best.value = select(wins, loaded, best.value)
                offset = builder.index((y * width + x) * depth).to(index_type)
                found.value = select(wins, offset, found.value)
            row = batch * height + top if self.counts_batch else top
            first = builder.index((row * width + left) * depth + channel).to(index_type)
            lanes = builder.constant(index_type.of(block.lanes), tuple(range(block.lanes)))
            results = (self.epilogue, best.value), (self.indices, found.value + lanes + first)
            for epilogue, result in results:
                EpilogueWriter(builder, epilogue, patch.output).write(
                    [OutputVector((), block, result)]
                )


def clipped_window(
    output: Index, axis: WindowAxis, before: Index, length: Index, is_padded: bool
) -> tuple[Index, Index]:
    """Clips an output's window to the image, and returns its first pixel and its size."""
    start = output * axis.stride - before
    if not is_padded:
        return start, axis.taps
    first = maximum(start, 0)
    return first, minimum(start + axis.taps, length) - first
