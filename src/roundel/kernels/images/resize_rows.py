"""Resizes images of few channels, with vectors along the rows.

An input row is staged in a line of scratch. The inputs for one vector of outputs lie close together
in it, so a few loads and variable permutes fetch them, which is much faster than a gather.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.resize import Bilinear, Nearest, source_indices
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Pointer, Value, select
from roundel.lang.targets import Isa

_MAX_PERMUTED_VECTORS = 4


def by_element(table: Array, channels: int, lanes: int) -> Array:
    """Repeats each column's entry for its channels, and pads the last axis to whole vectors."""
    repeated = np.repeat(table, channels, axis=1)
    return np.pad(repeated, [(0, 0), (0, -repeated.shape[1] % lanes)], "edge")


@dataclass(frozen=True)
class RowTaps:
    """Says where in the line each element of an output row has its inputs."""

    #: [vector of outputs]
    starts: View
    #: [tap, element], from its vector's start.
    offsets: View
    #: How many vectors from a start cover its offsets, or 0 to look up each element alone.
    vectors: int

    @classmethod
    def of(cls, columns: Array, channels: int, isa: Isa) -> "RowTaps":
        """`columns` holds the input column for each [tap, output column]."""
        elements = (columns[..., None] * channels + np.arange(channels)).reshape(len(columns), -1)
        offsets = by_element(elements.astype(np.int32), 1, isa.lanes)
        starts = offsets.reshape(len(offsets), -1, isa.lanes).min((0, 2))
        offsets = offsets - np.repeat(starts, isa.lanes)
        vectors = ceil_div(int(offsets.max()) + 1, isa.lanes)
        permutes = vectors <= _MAX_PERMUTED_VECTORS and 2**isa.pick_bits == isa.lanes
        return cls(View.constant(starts), View.constant(offsets), vectors if permutes else 0)

    def fetch(self, builder: KernelBuilder, line: Pointer, tap: int, element: Index) -> Value:
        """Returns one tap's inputs for the whole vector of outputs that begins at `element`."""
        isa = builder.isa
        vector = element // isa.lanes
        first = line.to(I32) + builder.pointer(self.starts, [vector]).load().to(INDEX)
        offsets = builder.pointer(self.offsets, [tap, element]).load(isa.lanes)
        found = (isa.pick if self.vectors else isa.look_up)(first, offsets)
        for start in range(isa.lanes, self.vectors * isa.lanes, isa.lanes):
            found = select(offsets >= start, isa.pick(first + start, offsets), found)
        return found.bitcast(line.element)


def _tiles(
    builder: KernelBuilder, epilogue: Epilogue
) -> Iterator[tuple[Index, list[ChannelBlock]]]:
    lanes = builder.isa.lanes
    for start, length in builder.sweep_vectors(epilogue.output.shape[3], lanes):
        yield start, blocks_of(length, lanes, lanes)


@dataclass(frozen=True)
class NearestByRows(Nearest):
    taps: RowTaps
    line: View

    def emit(self, builder: KernelBuilder) -> None:
        line, length = builder.pointer(self.line), self.image.shape[2] * self.image.shape[3]
        as_row = self.image.restrided([length], [1])
        for batch, row in self._rows(builder):
            (y,) = source_indices(builder, self.input_rows, row)
            source = builder.pointer(self.image, [batch, y])
            for start, blocks in sweep_blocks(builder, builder.size(length), builder.isa.lanes, []):
                for block in blocks:
                    loaded = load_block(builder, as_row, source + start + block.start, block)
                    (line + start + block.start).store(loaded)
            for start, blocks in _tiles(builder, self.epilogue):
                vectors = [
                    OutputVector((), block, self.taps.fetch(builder, line, 0, start + block.start))
                    for block in blocks
                ]
                EpilogueWriter(builder, self.epilogue, [batch, row, 0, start]).write(vectors)


@dataclass(frozen=True)
class BilinearByRows(Bilinear):
    """Its `column_weights` have an entry for each element of an output row."""

    taps: RowTaps

    def _blend_columns(
        self, builder: KernelBuilder, batch: Index, row: Index, lines: list[Pointer]
    ) -> None:
        def blended(element: Index) -> Value:
            weights = (builder.pointer(self.column_weights, [tap, element]) for tap in (0, 1))
            return self._blend(
                [
                    (self.taps.fetch(builder, line, tap, element), weight.load(builder.isa.lanes))
                    for tap, weight in enumerate(weights)
                    for line in lines
                ]
            )

        for start, blocks in _tiles(builder, self.epilogue):
            vectors = [OutputVector((), block, blended(start + block.start)) for block in blocks]
            EpilogueWriter(builder, self.epilogue, [batch, row, 0, start]).write(vectors)
