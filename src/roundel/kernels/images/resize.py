"""Resizes images, by tables of the input rows and columns for each output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import product, size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.images.window import images_in_range
from roundel.kernels.kernel import Kernel, KernelBuilder, views_in
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View, require_static
from roundel.lang import I32, I64, INDEX, Index, Pointer, Value
from roundel.ops.nn.resize import WEIGHT_BITS


@dataclass(frozen=True)
class _Resize(Kernel):
    """The base of the resize kernels, whose rows are the output rows of all images in the batch."""

    image: View
    epilogue: Epilogue
    #: Both [taps, outputs].
    input_rows: View
    input_columns: View

    @property
    def rows(self) -> Dim:
        return product(self.epilogue.output.shape[:2])

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    @property
    def hoists_addresses(self) -> bool:
        return True

    def row_footprints(self) -> list[RowFootprint]:
        if (taps := self.input_rows.value) is None:
            return []
        output, *operands = (RowFootprint.of(view, 2) for view in views_in(self.epilogue))
        tensor, firsts, ends = RowFootprint.of(self.image, 2)
        images = np.arange(0, len(firsts), size_hint(self.image.shape[1]))
        first, last = (np.add.outer(images, row).ravel() for row in (taps.min(0), taps.max(0)))
        return [output, RowFootprint(tensor, firsts[first], ends[last]), *operands]

    def _rows(self, builder: KernelBuilder) -> Iterator[tuple[Index, Index]]:
        batches, height, *_ = self.epilogue.output.shape
        for (batch,), first, end in images_in_range(builder, (batches,), height):
            with builder.loop(first, end) as row:
                yield batch, row

    def _write_pixel(
        self,
        builder: KernelBuilder,
        pixel: Sequence[Index],
        result: Callable[[Index, ChannelBlock], Value],
    ) -> None:
        lanes = builder.isa.lanes
        for channel, length in builder.sweep_vectors(self.image.shape[3], lanes):
            vectors = [
                OutputVector((), b, result(channel + b.start, b)) for b in blocks_of(length, lanes)
            ]
            EpilogueWriter(builder, self.epilogue, [*pixel, channel]).write(vectors)


def _taps(builder: KernelBuilder, table: View, output: Index) -> list[Value]:
    return [
        builder.pointer(table, [tap, output]).load()
        for tap in range(require_static(table.shape[0]))
    ]


def source_indices(builder: KernelBuilder, table: View, output: Index) -> list[Value]:
    return [place.to(INDEX) for place in _taps(builder, table, output)]


@dataclass(frozen=True)
class Nearest(_Resize):
    def emit(self, builder: KernelBuilder) -> None:
        for batch, row in self._rows(builder):
            (y,) = source_indices(builder, self.input_rows, row)
            with builder.loop(0, builder.size(self.input_columns.shape[1])) as column:
                (x,) = source_indices(builder, self.input_columns, column)
                pixel = builder.pointer(self.image, [batch, y, x])
                self._write_pixel(
                    builder, [batch, row, column], partial(self._load, builder, pixel)
                )

    def _load(
        self, builder: KernelBuilder, pixel: Pointer, channel: Index, block: ChannelBlock
    ) -> Value:
        return load_block(builder, self.image, pixel + channel, block)


@dataclass(frozen=True)
class Bilinear(_Resize):
    """Separable bilinear resizing: blends two input rows into scratch, then two columns."""

    #: Both [2, outputs], in float32 or in fixed point.
    row_weights: View
    column_weights: View
    #: [lines, width * channels + a vector]. One line holds the sum of the two rows. Two keep
    #: them apart, for when the four terms must be rounded and added in a fixed order.
    lines: View
    #: False to leave a blend of integers in float32, for an epilogue that rescales it.
    rounds: bool

    def emit(self, builder: KernelBuilder) -> None:
        depth = builder.size(self.image.shape[3])
        lines = [
            builder.pointer(self.lines, [n]) for n in range(require_static(self.lines.shape[0]))
        ]
        # Whole vectors are read from the lines, so the memory after them is zeroed.
        for line in lines:
            (line + builder.size(self.image.shape[2]) * depth).store(0, builder.isa.lanes)
        for batch, row in self._rows(builder):
            self._weigh_rows(builder, batch, row, lines)
            self._blend_columns(builder, batch, row, lines)

    def _blend_columns(
        self, builder: KernelBuilder, batch: Index, row: Index, lines: list[Pointer]
    ) -> None:
        depth = builder.size(self.image.shape[3])
        with builder.loop(0, builder.size(self.input_columns.shape[1])) as column:
            places = source_indices(builder, self.input_columns, column)
            weights = _taps(builder, self.column_weights, column)
            terms = [
                (line + place * depth, weight)
                for place, weight in zip(places, weights, strict=True)
                for line in lines
            ]

            def blended(channel: Index, block: ChannelBlock) -> Value:
                return self._blend([((at + channel).load(block.lanes), w) for at, w in terms])

            self._write_pixel(builder, [batch, row, column], blended)

    def _weigh_rows(
        self, builder: KernelBuilder, batch: Index, row: Index, lines: list[Pointer]
    ) -> None:
        rows = [
            builder.pointer(self.image, [batch, y])
            for y in source_indices(builder, self.input_rows, row)
        ]
        weights = _taps(builder, self.row_weights, row)
        length = builder.size(product(self.image.shape[2:]))
        for start, count in builder.sweep(0, length, builder.isa.lanes):
            block = ChannelBlock.of(count)
            top, bottom = (
                load_block(builder, self.image, first + start, block).to(self.lines.element)
                * weight
                for first, weight in zip(rows, weights, strict=True)
            )
            parts = [top + bottom] if len(lines) == 1 else [top, bottom]
            for line, part in zip(lines, parts, strict=True):
                (line + start).store(part, count)

    def _blend(self, loaded: list[tuple[Value, Value]]) -> Value:
        """Sums the products of values from the lines and their weights."""
        if not self.lines.element.is_float:
            wide = I32 if self.image.element.bits == 8 else I64
            left, right = (value.to(wide) * weight.to(wide) for value, weight in loaded)
            total, bits = left + right, 2 * WEIGHT_BITS
            # Ties go away from zero, since a negative sum is first made one less.
            return ((total + (1 << (bits - 1)) + (total >> (wide.bits - 1))) >> bits).to(I32)
        if len(loaded) > 2:
            first, *others = (value * weight for value, weight in loaded)
            blend = sum(others, first)
            return (blend + 0.5).to(I32) if self.rounds else blend
        (left, left_weight), (right, right_weight) = loaded
        if self.image.element.is_float:
            return left.muladd(left_weight, right * right_weight)
        return left.muladd(left_weight, right.muladd(right_weight, 0.5)).to(I32)
