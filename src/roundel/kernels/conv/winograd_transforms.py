"""Implements the filter, input and output transforms of Winograd's F(2, 3) and F(4, 3).

A tile's inputs and a filter are evaluated as polynomials at a few points, multiplied there, and
interpolated back. The points come in pairs of opposite sign, which share their arithmetic. They lie
on both sides of 1, so that their powers, and with them the rounding errors, stay small.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from roundel.ir import Array, Dim, DType
from roundel.kernels.conv.winograd_accuracy import TileCheck
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.images.window import Band
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Index, Pointer, Value, Variable, maximum, select

#: The positive interpolation points, by the side of an output tile. Zero and infinity are added.
_PAIRS = {2: (1.0,), 4: (0.75, 1.5)}
TILE_SIDES = tuple(_PAIRS)


@dataclass(frozen=True)
class Transforms:
    """The transforms in float32, for output tiles of one side."""

    side: int

    #: The types of the transformed operands and of their products.
    operand_type: ClassVar[DType] = DType.FLOAT32
    product_type: ClassVar[DType] = DType.FLOAT32

    @property
    def filter_matrix(self) -> Array:
        """G, which has a row for each point."""
        points = [0.0, *(sign * point for point in _PAIRS[self.side] for sign in (1, -1))]
        rows = [np.array([1, p, p * p]) / prod(p - q for q in points if q != p) for p in points]
        return np.array([*rows, [0, 0, 1]])

    def filters(self, filters: Array) -> Array:
        """Computes G g Gᵀ, from [output, 3, 3, input] to [point, output × input]."""
        taps = filters.transpose(1, 2, 0, 3).astype(np.float32, order="C").reshape(9, -1)
        both = np.kron(self.filter_matrix, self.filter_matrix).astype(np.float32)
        return np.asarray(both @ taps, self.operand_type.numpy)

    def inputs(self, x: Sequence[Value]) -> list[Value]:
        """Applies Bᵀ to a row or a column of a tile."""
        if self.side == 2:
            return [x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]]
        a, b = _PAIRS[4]
        first, last = (
            x[n].muladd(a * a * b * b, x[n + 2].muladd(-a * a - b * b, x[n + 4])) for n in (0, 1)
        )
        paired = []
        for own, other in ((a, b), (b, a)):
            even, odd = (x[n].muladd(-other * other, x[n + 2]) for n in (2, 1))
            paired += [odd.muladd(own, even), odd.muladd(-own, even)]
        return [first, *paired, last]

    def outputs(self, m: Sequence[Value]) -> list[Value]:
        """Applies Aᵀ to a row or a column of products."""
        if self.side == 2:
            return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
        a, b = _PAIRS[4]
        evens, odds = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
        return [
            m[0] + evens[0] + evens[1],
            odds[0].muladd(a, odds[1] * b),
            evens[0].muladd(a**2, evens[1] * b**2),
            odds[0].muladd(a**3, odds[1].muladd(b**3, m[5])),
        ]


def _transform_columns(
    transform: Callable[[Sequence[Value]], list[Value]], load: Callable[[int, int], Value], n: int
) -> list[tuple[Value, ...]]:
    """Applies a 1-D transform to each column of an n × n tile, and returns the rows."""
    return list(zip(*(transform([load(y, x) for y in range(n)]) for x in range(n)), strict=True))


@dataclass(frozen=True)
class WinogradInputTransform(Windowed):
    """Computes Bᵀ d B for each tile d. The output is [batch, tile row, tile, point × channel]."""

    transforms: Transforms

    def emit(self, builder: KernelBuilder) -> None:
        columns = builder.size(self.window.outputs[1])
        for band in self.bands(builder):
            with builder.loop(band.first, band.end) as row, builder.loop(0, columns) as column:
                self.emit_tile(builder, band, row, column, [*band.batch, row, column])

    def emit_tile(
        self, builder: KernelBuilder, band: Band, row: Index, column: Index, slot: Sequence[Index]
    ) -> None:
        """Transforms one tile of the image into the position `slot` of the output."""
        depth = require_static(self.window.image.shape[-1])
        lanes = builder.isa.lanes_of(self.epilogue.output.element)
        for channel, length in builder.sweep(0, depth, lanes):
            corner = self.window.corner(builder, band, row, column) + channel
            into = builder.pointer(self.epilogue.output, [*slot, channel])
            self._block(builder, corner, into, length)

    def _block(self, builder: KernelBuilder, corner: Pointer, into: Pointer, length: int) -> None:
        side, depth = self.window.row_axis.taps, require_static(self.window.image.shape[-1])
        address = builder.offsets_from(corner)

        def load(y: int, x: int) -> Value:
            return address(self.window.offset(y, x)).load(length).to(into.element)

        for y, row in enumerate(_transform_columns(self.transforms.inputs, load, side)):
            for x, value in enumerate(self.transforms.inputs(row)):
                (into + (y * side + x) * depth).store(value, length)


@dataclass(frozen=True)
class OutputTransform(Kernel):
    """Computes Aᵀ m A for each tile m, then the epilogue. Its rows are the rows of tiles."""

    #: [batch, tile row, tile, point × channel]
    products: View
    transforms: Transforms
    epilogue: Epilogue

    @property
    def side(self) -> int:
        return self.transforms.side

    @property
    def rows(self) -> Dim:
        return self.products.shape[0] * self.products.shape[1]

    def emit(self, builder: KernelBuilder) -> None:
        width, side = self.epilogue.output.shape[2], self.side
        with builder.loop(builder.start, builder.stop) as number:
            batch, row = builder.unravel(number, self.products.shape[:2])
            if isinstance(width, int):
                for column, columns in builder.sweep(0, width, side):
                    self.emit_tile(builder, [batch, row, column], (columns, columns))
            else:
                with builder.loop(0, builder.size(width), side) as column:
                    self.emit_tile(builder, [batch, row, column], (1, side))

    def emit_tile(
        self,
        builder: KernelBuilder,
        place: Sequence[Index],
        widths: tuple[int, int],
        slot: Sequence[Index] | None = None,
    ) -> None:
        """Writes the tile at (image, tile row, first column), less what is outside.

        `widths` are the least and the most of its columns that are in the image. `slot` is its
        position in `products`, if that does not hold every tile.
        """
        raise NotImplementedError

    def write_row(
        self,
        builder: KernelBuilder,
        origin: Sequence[Index],
        block: ChannelBlock,
        sums: Sequence[Value],
        inside: int,
    ) -> None:
        """Writes a row of a tile. Pixels after the first `inside` may lie beyond the image."""
        column, width = origin[2], builder.size(self.epilogue.output.shape[2])
        writer = EpilogueWriter(builder, self.epilogue, origin)
        vectors = [OutputVector((x,), block, total) for x, total in enumerate(sums)]
        writer.write(vectors[:inside])
        with ExitStack() as tests:
            for x in range(inside, len(sums)):
                # The tests nest, so that each pixel can reuse what those before it loaded.
                tests.enter_context(builder.when(builder.index(column + x) < width))
                writer.write([vectors[x]])


@dataclass(frozen=True)
class WinogradOutputTransform(OutputTransform):
    """The output transform in float, which also checks each tile's accuracy."""

    check: TileCheck

    def emit_tile(
        self,
        builder: KernelBuilder,
        place: Sequence[Index],
        widths: tuple[int, int],
        slot: Sequence[Index] | None = None,
    ) -> None:
        (batch, row, column), (inside, columns) = place, widths
        height, width, channels = map(builder.size, self.epilogue.output.shape[1:])
        side, lanes = self.side, builder.isa.lanes
        zeros = builder.constant(I32.of(lanes), 0)
        greatest = [builder.variable(zeros) for _ in range(side * columns + 1)]
        for channel, length in builder.sweep(0, channels, lanes):
            source = [*(slot or [batch, row, column // side]), channel]
            first, block = builder.pointer(self.products, source), ChannelBlock(0, length, lanes)
            self._block(builder, first, [*place, channel], widths, block, greatest)
        magnitudes = [variable.value for variable in greatest]
        # Pixels outside the image must not affect the check, so they repeat others.
        for x in range(inside, columns):
            is_inside = builder.index(column + x) < width
            for y in range(side):
                own = magnitudes[y * columns + x]
                magnitudes[y * columns + x] = select(is_inside, own, magnitudes[y * columns])
        for y in range(self._rows_always_inside, side):
            is_inside = builder.index(row * side + y) < height
            for x in range(columns):
                own = magnitudes[y * columns + x]
                magnitudes[y * columns + x] = select(is_inside, own, magnitudes[x])
        self.check.flag_tile(builder, [batch, row, column // side], magnitudes)

    @property
    def _rows_always_inside(self) -> int:
        height = self.epilogue.output.shape[1]
        if not isinstance(height, int):
            return 1
        return height % self.side or self.side

    def _block(
        self,
        builder: KernelBuilder,
        first: Pointer,
        place: Sequence[Index],
        widths: tuple[int, int],
        block: ChannelBlock,
        magnitudes: Sequence[Variable],
    ) -> None:
        """Writes a block of channels, and updates the greatest magnitudes for the check."""
        (batch, row, column, channel), (inside, columns) = place, widths
        height, _, channels = map(builder.size, self.epilogue.output.shape[1:])

        def load(y: int, x: int) -> Value:
            return (first + (y * (self.side + 2) + x) * channels).load(block.length, block.lanes)

        rows = [
            self.transforms.outputs(values)
            for values in _transform_columns(self.transforms.outputs, load, self.side + 2)
        ]
        pixels = [total for sums in rows for total in sums[:columns]]
        found = self.check.magnitudes(builder, channel, block, pixels, load(1, 1))
        for greatest, magnitude in zip(magnitudes, found, strict=True):
            greatest.value = maximum(greatest.value, magnitude)
        top, whole = builder.index(row * self.side), self._rows_always_inside
        for y, sums in enumerate(rows):
            with builder.when(top + y < height) if y >= whole else nullcontext():
                origin = batch, top + y, column, channel
                self.write_row(builder, origin, block, sums[:columns], inside)
