"""Resizes images of few channels, with vectors along the rows.

An input row is staged in a line of scratch. The inputs for one vector of outputs lie close together
in it, so a few loads and variable permutes fetch them, which is much faster than a gather.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from roundel.ir import DType
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.resize import Bilinear, Nearest, source_indices
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.view import View, require_static
from roundel.lang import I32, INDEX, Index, Pointer, Value, minimum, select

MAX_UNROLLED_VECTORS = 4


@dataclass(frozen=True)
class FillRowTaps(Kernel):
    """Turns a resize's tables for each column into `RowTaps`, which has them for each element."""

    #: Both [tap, column]. Nearest-neighbour resizing has no weights.
    columns: View
    weights: View | None
    channels: int
    taps: "RowTaps"

    def emit(self, builder: KernelBuilder) -> None:
        lanes = builder.isa.lanes
        taps = self.taps
        last_tap = require_static(self.columns.shape[0]) - 1
        last = builder.size(self.columns.shape[1] * self.channels) - 1

        def column_of(element: Index) -> Value:
            return builder.index(minimum(element, last)) // self.channels

        def pixel_at(tap: int, element: Index) -> Value:
            stored = builder.pointer(self.columns, [tap, column_of(element)]).load()
            return stored.to(I32) * self.channels

        with builder.loop(0, builder.size(taps.spans.shape[0])) as vector:
            first = vector * lanes
            start, end = pixel_at(0, first), pixel_at(last_tap, first + (lanes - 1)) + self.channels
            for place, number in enumerate((start, end - start)):
                builder.pointer(taps.spans, [vector, place]).store(number)
            with builder.loop(first, first + lanes) as element:
                channel = (builder.index(element) % self.channels).to(I32)
                for tap in range(last_tap + 1):
                    offset = pixel_at(tap, element) + channel - start
                    builder.pointer(taps.offsets, [tap, element]).store(offset)
                    if self.weights and taps.weights:
                        weight = builder.pointer(self.weights, [tap, column_of(element)]).load()
                        builder.pointer(taps.weights, [tap, element]).store(weight)


@dataclass(frozen=True)
class RowTaps:
    """Says where in the line each element of an output row has its inputs."""

    #: [vector of outputs, 2]: the start and the length of the part of the line that it reads.
    spans: View
    #: Both [tap, element]. An offset counts from its vector's start.
    offsets: View
    weights: View | None
    #: How many vectors cover any span, if that is known and few.
    vectors: int | None

    @classmethod
    def filled(cls, columns: View, weights: View | None, channels: int, lanes: int) -> FillRowTaps:
        """Returns the kernel that fills new tables, from those for each column."""
        taps, width = columns.shape
        count, vectors = ceil_div(width * channels, lanes), None
        if (known := columns.value) is not None:
            firsts = np.arange(0, known.shape[1] * channels, lanes)
            lasts = np.minimum((firsts + lanes - 1) // channels, known.shape[1] - 1)
            longest = (known[-1, lasts] - known[0, firsts // channels]).max(initial=0) + 1
            vectors = ceil_div(int(longest) * channels, lanes)
        tables = cls(
            View.scratch(DType.INT32, (count, 2)),
            View.scratch(DType.INT32, (taps, count * lanes)),
            weights and View.scratch(weights.dtype, (taps, count * lanes)),
            vectors if vectors and vectors <= MAX_UNROLLED_VECTORS else None,
        )
        return FillRowTaps(columns, weights, channels, tables)

    def fetch(self, builder: KernelBuilder, line: Pointer, element: Index) -> list[Value]:
        """Returns each tap's inputs for the whole vector of outputs that begins at `element`."""
        isa, span = builder.isa, builder.pointer(self.spans, [element // builder.isa.lanes])
        first = line.to(I32) + span.load().to(INDEX)
        offsets = [
            builder.pointer(self.offsets, [tap, element]).load(isa.lanes)
            for tap in range(require_static(self.offsets.shape[0]))
        ]
        if 2**isa.pick_bits != isa.lanes:
            return [isa.look_up(first, some).bitcast(line.element) for some in offsets]
        found = [builder.variable(isa.pick(first, some)) for some in offsets]

        def pick_from(start: Index) -> None:
            for some, inputs in zip(offsets, found, strict=True):
                is_beyond = some >= builder.index(start).to(I32)
                inputs.value = select(is_beyond, isa.pick(first + start, some), inputs.value)

        if self.vectors:
            for vector in range(1, self.vectors):
                pick_from(vector * isa.lanes)
        else:
            with builder.loop(isa.lanes, (span + 1).load().to(INDEX), isa.lanes) as start:
                pick_from(start)
        return [inputs.value.bitcast(line.element) for inputs in found]


def _write_row(
    builder: KernelBuilder,
    epilogue: Epilogue,
    row: list[Index],
    result: Callable[[Index], Value],
    spare: Pointer,
) -> None:
    """Writes an output row from whole vectors of results. `spare` is scratch for one."""

    def write(start: Index, blocks: list[ChannelBlock], results: list[Value]) -> None:
        vectors = [OutputVector((), *both) for both in zip(blocks, results, strict=True)]
        EpilogueWriter(builder, epilogue, [*row, 0, start]).write(vectors)

    lanes, length = builder.isa.lanes, builder.size(epilogue.output.shape[3])
    is_fixed = isinstance(length, int)
    end = length if is_fixed else length - length % lanes
    for start, size in builder.sweep(0, end, 2 * lanes, lanes):
        blocks = blocks_of(size, lanes, lanes)
        # A sweep ends with single elements, of which whole vectors leave none.
        if is_fixed or size > 1:
            write(start, blocks, [result(start + block.start) for block in blocks])
    if is_fixed:
        return
    with builder.when(builder.index(length) > end):
        last = result(end)
        spare = spare.to(last.type.scalar)
        spare.store(last)
        with builder.loop(end, length) as element:
            write(element, [ChannelBlock.of(1)], [(spare + (element - end)).load()])


@dataclass(frozen=True)
class NearestByRows(Nearest):
    taps: RowTaps
    #: [width * channels + `MAX_UNROLLED_VECTORS` vectors]
    line: View

    def emit(self, builder: KernelBuilder) -> None:
        line, length = builder.pointer(self.line), self.image.shape[2] * self.image.shape[3]
        as_row, spare = self.image.restrided([length], [1]), line + builder.size(length)
        for batch, row in self._rows(builder):
            (y,) = source_indices(builder, self.input_rows, row)
            source = builder.pointer(self.image, [batch, y])
            for start, blocks in sweep_blocks(builder, builder.size(length), builder.isa.lanes, []):
                for block in blocks:
                    loaded = load_block(builder, as_row, source + start + block.start, block)
                    (line + start + block.start).store(loaded)
            _write_row(
                builder,
                self.epilogue,
                [batch, row],
                lambda at: self.taps.fetch(builder, line, at)[0],
                spare,
            )


@dataclass(frozen=True)
class BilinearByRows(Bilinear):
    taps: RowTaps

    def _blend_columns(
        self, builder: KernelBuilder, batch: Index, row: Index, lines: list[Pointer]
    ) -> None:
        def blended(element: Index) -> Value:
            assert self.taps.weights
            by_line = [self.taps.fetch(builder, line, element) for line in lines]
            weights = [
                builder.pointer(self.taps.weights, [tap, element]).load(builder.isa.lanes)
                for tap in range(2)
            ]
            return self._blend([(x[tap], weights[tap]) for tap in range(2) for x in by_line])

        spare = lines[0] + builder.size(self.image.shape[2] * self.image.shape[3])
        _write_row(builder, self.epilogue, [batch, row], blended, spare)
