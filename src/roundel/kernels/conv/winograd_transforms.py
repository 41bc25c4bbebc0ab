"""Implements the filter, input and output transforms of Winograd's F(2, 3) and F(4, 3).

A tile's inputs and a filter are evaluated as polynomials at a few points, multiplied there, and
interpolated back. The points come in pairs of opposite sign, which share their arithmetic. They lie
on both sides of 1, so that their powers, and with them the rounding errors, stay small.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Array, Dim
from roundel.kernels.conv.winograd_accuracy import TileCheck
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import I32, Index, Pointer, Value, Variable, maximum, select

#: The positive interpolation points, by the side of an output tile. Zero and infinity are added.
_PAIRS = {2: (1.0,), 4: (0.75, 1.5)}
TILE_SIDES = tuple(_PAIRS)


def transformed_filters(filters: Array, side: int) -> Array:
    """Computes G g Gᵀ, from [output, 3, 3, input] to [point row, point column, output, input]."""
    points = [0.0, *(sign * point for point in _PAIRS[side] for sign in (1, -1))]
    rows = [np.array([1, p, p * p]) / prod(p - q for q in points if q != p) for p in points]
    matrix = np.array([*rows, [0, 0, 1]])
    both = np.kron(matrix, matrix).astype(np.float32)
    return np.asarray(both @ filters.transpose(1, 2, 0, 3).reshape(9, -1)).reshape(
        side + 2, side + 2, len(filters), -1
    )


def _input_transform(x: Sequence[Value]) -> list[Value]:
    if len(x) == 4:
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


def _output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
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

    def emit(self, builder: KernelBuilder) -> None:
        columns, depth = (
            require_static(self.window.outputs[1]),
            require_static(self.window.image.shape[-1]),
        )
        for band in self.bands(builder):
            with builder.loop(band.first, band.end) as row, builder.loop(0, columns) as column:
                for channel, length in builder.sweep(0, depth, builder.isa.lanes):
                    corner = self.window.corner(builder, band, row, column) + channel
                    into = builder.pointer(
                        self.epilogue.output, [*band.batch, row, column, channel]
                    )
                    self._tile(corner, into, length)

    def _tile(self, corner: Pointer, into: Pointer, length: int) -> None:
        side, depth = self.window.row_axis.taps, require_static(self.window.image.shape[-1])

        def load(y: int, x: int) -> Value:
            return (corner + require_static(self.window.offset(y, x))).load(length)

        for y, row in enumerate(_transform_columns(_input_transform, load, side)):
            for x, value in enumerate(_input_transform(row)):
                (into + (y * side + x) * depth).store(value, length)


@dataclass(frozen=True)
class WinogradOutputTransform(Kernel):
    """Computes Aᵀ m A for each tile m, then the epilogue. Its rows are the rows of tiles."""

    #: [batch, tile row, tile, point × channel]
    products: View
    side: int
    epilogue: Epilogue
    check: TileCheck

    @property
    def rows(self) -> Dim:
        return self.products.shape[0] * self.products.shape[1]

    def emit(self, builder: KernelBuilder) -> None:
        height, width, channels = map(require_static, self.epilogue.output.shape[1:])
        side, lanes = self.side, builder.isa.lanes
        with builder.loop(builder.start, builder.stop) as number:
            batch, row = builder.unravel(number, self.products.shape[:2])
            for column, columns in builder.sweep(0, width, side):
                zeros = builder.constant(I32.of(lanes), 0)
                greatest = [builder.variable(zeros) for _ in range(side * columns + 1)]
                for channel, length in builder.sweep(0, channels, lanes):
                    place, block = [batch, row, column, channel], ChannelBlock(0, length, lanes)
                    self._tile(builder, place, columns, block, greatest)
                magnitudes = [variable.value for variable in greatest]
                # Rows below the image must not affect the check, so they repeat the first.
                for y in range(height % side or side, side):
                    is_inside = builder.index(row * side + y) < height
                    for x in range(columns):
                        own = magnitudes[y * columns + x]
                        magnitudes[y * columns + x] = select(is_inside, own, magnitudes[x])
                self.check.flag_tile(builder, [batch, row, column // side], magnitudes)

    def _tile(
        self,
        builder: KernelBuilder,
        place: Sequence[Index],
        columns: int,
        block: ChannelBlock,
        magnitudes: Sequence[Variable],
    ) -> None:
        """Writes a block of channels, and updates the greatest magnitudes for the check."""
        batch, row, column, channel = place
        height, _, channels = map(require_static, self.epilogue.output.shape[1:])
        first = builder.pointer(self.products, [batch, row, column // self.side, channel])

        def load(y: int, x: int) -> Value:
            return (first + (y * (self.side + 2) + x) * channels).load(block.length, block.lanes)

        rows = [
            _output_transform(values)
            for values in _transform_columns(_output_transform, load, self.side + 2)
        ]
        pixels = [total for sums in rows for total in sums[:columns]]
        found = self.check.magnitudes(builder, channel, block, pixels, load(1, 1))
        for greatest, magnitude in zip(magnitudes, found, strict=True):
            greatest.value = maximum(greatest.value, magnitude)
        top, whole = builder.index(row * self.side), height % self.side or self.side
        for y, sums in enumerate(rows):
            with builder.when(top + y < height) if y >= whole else nullcontext():
                vectors = [
                    OutputVector((x,), block, total) for x, total in enumerate(sums[:columns])
                ]
                EpilogueWriter(builder, self.epilogue, [batch, top + y, column, channel]).write(
                    vectors
                )
