"""Pooling. Windows are cut to the image, so padding is never read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.gemm.microkernels.base import Block, blocks_of
from roundel.kernels.images.window import images_in_range
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Frame
from roundel.kernels.reductions.fold import STRETCH, Fold, Folding, loaded_type
from roundel.kernels.view import static
from roundel.lang import I32, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.types import lanes_for
from roundel.ops.core.shapes import Slide


class _Patch(NamedTuple):
    """Some channels of one output pixel, and the part of the image that its window covers."""

    output: list[Index]
    corner: list[Index]
    rows: Index
    columns: Index
    blocks: list[Block]


@dataclass(frozen=True)
class _Pooling(Windowed):
    def _patches(self, frame: Frame, vectors: int) -> Iterator[_Patch]:
        window, lanes = self.window, frame.target.lanes
        batches, height, width, channels = window.image.shape
        top, bottom, left, right, _ = window.padding
        for batch, first, end in images_in_range(frame, (batches,), window.outputs[0]):
            with frame.loop(first, end) as row, frame.loop(0, static(window.outputs[1])) as column:
                y, rows = _inside(row, window.down, top, bottom, static(height))
                x, columns = _inside(column, window.across, left, right, static(width))
                for channel, length in frame.sweep_vectors(channels, lanes, vectors):
                    output, corner = [*batch, row, column, channel], [*batch, y, x, channel]
                    yield _Patch(output, corner, rows, columns, blocks_of(length, lanes))

    def _pixel(self, frame: Frame, patch: _Patch, y: Index, x: Index) -> Pointer:
        row_step, column_step = map(frame.size, self.window.image.strides[1:3])
        return frame.pointer(self.window.image, patch.corner) + y * row_step + x * column_step

    def _load(self, frame: Frame, patch: _Patch, y: Index, x: Index) -> list[Value]:
        image, pixel = self.window.image, self._pixel(frame, patch, y, x)
        return [load_block(frame, image, pixel + block.start, block) for block in patch.blocks]


@dataclass(frozen=True)
class Pool(_Pooling):
    """Folds each window. An average is over the pixels that it covers."""

    folding: Folding

    def emit(self, frame: Frame) -> None:
        on_bytes = self.folding == Folding(Fold.MAX) and self.window.image.element.bits == 8
        fold = self._greatest_bytes if on_bytes else self._fold
        for patch in self._patches(frame, 4):
            count = patch.rows * patch.columns
            results = [self.folding.finish(total, count) for total in fold(frame, patch)]
            pieces = [Piece((), *both) for both in zip(patch.blocks, results, strict=True)]
            Writer(frame, self.epilogue, patch.output).write(pieces)

    def _greatest_bytes(self, frame: Frame, patch: _Patch) -> list[Value]:
        """All the blocks fit in one vector, so they are widened only at the end."""
        image, length = self.window.image, sum(block.length for block in patch.blocks)
        best = frame.variable(Fold.MAX.identity(frame, image.element.of(lanes_for(length))))
        with frame.loop(0, patch.rows) as y, frame.loop(0, patch.columns) as x:
            best.value = maximum(best.value, self._pixel(frame, patch, y, x).load(length))
        return [best.value.lanes_from(b.start, b.length).to(I32) - image.bias for b in patch.blocks]

    def _fold(self, frame: Frame, patch: _Patch) -> list[Value]:
        window, combine = self.window, self.folding.fold.combine

        def fresh() -> list[Variable]:
            starts = (self.folding.start(frame, window.image, b.lanes) for b in patch.blocks)
            return list(map(frame.variable, starts))

        totals = fresh()
        by_rows = window.down.taps * window.across.taps > STRETCH
        with frame.loop(0, patch.rows) as y:
            partial = fresh() if by_rows else totals
            with frame.loop(0, patch.columns) as x:
                for total, loaded in zip(partial, self._load(frame, patch, y, x), strict=True):
                    term = self.folding.term_of(frame, window.image, loaded, {})
                    total.value = combine(total.value, term)
            if by_rows:
                for total, part in zip(totals, partial, strict=True):
                    total.value = combine(total.value, part.value)
        return [total.value for total in totals]


@dataclass(frozen=True)
class PoolWithIndices(_Pooling):
    """The first greatest of each window, and its flat index. NaN never wins."""

    indices: Epilogue
    #: Whether indices run through the batch, or start again with each image.
    counts_batch: bool

    def emit(self, frame: Frame) -> None:
        image, index_type = self.window.image, self.indices.output.element
        height, width, depth = map(frame.size, image.shape[1:])
        for patch in self._patches(frame, 1):
            (block,) = patch.blocks
            batch, top, left, channel = patch.corner
            best = frame.variable(Fold.MAX.identity(frame, loaded_type(image).of(block.lanes)))
            found = frame.variable(frame.constant(index_type.of(block.lanes), 0))
            with frame.loop(0, patch.rows) as y, frame.loop(0, patch.columns) as x:
                (loaded,) = self._load(frame, patch, y, x)
                wins = loaded > best.value
                best.value = select(wins, loaded, best.value)
                offset = frame.index((y * width + x) * depth).to(index_type)
                found.value = select(wins, offset, found.value)
            row = batch * height + top if self.counts_batch else top
            first = frame.index((row * width + left) * depth + channel).to(index_type)
            lanes = frame.constant(index_type.of(block.lanes), tuple(range(block.lanes)))
            results = (self.epilogue, best.value), (self.indices, found.value + lanes + first)
            for epilogue, result in results:
                Writer(frame, epilogue, patch.output).write([Piece((), block, result)])


def _inside(
    output: Index, slide: Slide, before: int, after: int, length: int
) -> tuple[Index, Index]:
    """The first pixel of an output's window that is in the image, and how many are."""
    start = output * slide.stride - before
    if not before and not after:
        return start, slide.taps
    first = maximum(start, 0)
    return first, minimum(start + slide.taps, length) - first
