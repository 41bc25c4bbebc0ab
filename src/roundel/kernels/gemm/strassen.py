"""Implements a float GEMM by one level of Strassen's method: seven half-size products for eight.

The pixels go in pairs, and the inputs and each panel's channels in halves. That makes both operands
2×2 block matrices. The weights are stored as they are, and their sums are formed as they are used.

The method adds up unrelated rows and columns, so they must be of one size. The weights are scaled
when compiling (see `balanced_weights`), and each pixel as it is packed. A pixel that cannot be
scaled, such as one with a NaN, counts as zeros for its partner and is itself summed directly.

for each band of pairs
    pack the seven sums of each pair's halves
    for each panel, and each of the seven products
        for each register tile, the first of which also forms the sum of the weights
            run the K loop
            after the last product: combine each pair's seven, and run the epilogue
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import add

from roundel.ir import Dim
from roundel.ir.dims import ceil_div, product
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.balanced_weights import scale_for
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import CACHE_LINE, View, require_static
from roundel.lang import F32, I32, INDEX, Index, Pointer, Value, Variable, minimum, select
from roundel.lang.shuffles import reduce_each

PRODUCTS = 7
#: Each product's weights are one quadrant, plus a multiple of another. The quadrants are numbered
#: by rows, where a row is a half of the inputs and a column is a half of the channels.
_FIRST, _SECOND = (0, 0, 1, 2, 3, 0, 2), (3, 0, 3, 0, 3, 1, 3)
_MULTIPLE = 1.0, 0.0, -1.0, -1.0, 0.0, 1.0, 1.0
_UNROLLED_STEPS = 4


def _input_sums(a11: Value, a12: Value, a21: Value, a22: Value) -> list[Value]:
    return [a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22]


def _output_sums(m: Sequence[Value]) -> list[list[Value]]:
    """Returns the outputs as [pixel of the pair][half of the channels]."""
    return [[m[0] + m[3] - m[4] + m[6], m[2] + m[4]], [m[1] + m[3], m[0] - m[1] + m[2] + m[5]]]


@dataclass(frozen=True)
class StrassenGemm(Kernel):
    """Its rows are the panels if `by_channels`, and otherwise the strips of `tile_pairs` pairs.

    A pair is two consecutive pixels of the whole batch, so the bits do not depend on the threads.
    """

    #: [*pixel, input]
    x: View
    epilogue: Epilogue
    #: [panel, quadrant, step, channel], balanced, and the factor of each input.
    weights: View
    input_scales: View
    tile_pairs: int
    by_channels: bool
    #: Scratch for a band: [product, pair, step], [pair, product, channel] and [pixel]. A pixel that
    #: is summed directly has a negative scale.
    packed: View
    products: View
    pixel_scales: View
    #: Scratch for one product's weights: [step, channel].
    summed_weights: View

    @property
    def rows(self) -> Dim:
        return self.weights.shape[0] if self.by_channels else ceil_div(self._pairs, self.tile_pairs)

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    @property
    def _pixels(self) -> int:
        return require_static(product(self.x.shape[:-1]))

    @property
    def _pairs(self) -> int:
        return ceil_div(self._pixels, 2)

    @property
    def _quadrant(self) -> tuple[int, int]:
        """The steps and the channels in a quadrant of a panel."""
        steps, channels = map(require_static, self.summed_weights.shape)
        return steps, channels

    def emit(self, builder: KernelBuilder) -> None:
        panels: tuple[Index, Index] = builder.start, builder.stop
        start, stop = builder.index(0), builder.index(self._pairs)
        if not self.by_channels:
            panels = 0, builder.size(self.weights.shape[0])
            start = builder.start * self.tile_pairs
            stop = minimum(builder.stop * self.tile_pairs, stop)
        band = require_static(self.products.shape[0])
        with builder.loop(start, stop, band) as first:
            pairs = minimum(stop - first, band)
            with builder.loop(0, pairs) as pair:
                self._pack(builder, 2 * (first + pair), pair)
            with builder.loop(*panels) as panel:
                self._multiply(builder, panel, builder.index(first), pairs)

    def _position(self, builder: KernelBuilder, pixel: Index) -> list[Index]:
        return builder.unravel(pixel, self.x.shape[:-1])

    def _pack(self, builder: KernelBuilder, pixel: Index, pair: Index) -> None:
        """Scales two pixels and stores their sums. An odd last pixel is its own partner."""
        lanes, (steps, _) = builder.isa.lanes, self._quadrant
        partner = minimum(pixel + 1, self._pixels - 1)
        rows = [builder.pointer(self.x, self._position(builder, p)) for p in (pixel, partner)]

        def halves(row: Pointer, step: Index) -> list[Value]:
            factors = builder.pointer(self.input_scales)
            return [(row + k).load(lanes) * (factors + k).load(lanes) for k in (step, step + steps)]

        zeros = builder.constant(F32.of(lanes), 0)
        squares = [[builder.variable(zeros) for _ in range(2)] for _ in rows]
        with builder.loop(0, steps, lanes) as step:
            for row, totals in zip(rows, squares, strict=True):
                for x, total in zip(halves(row, step), totals, strict=True):
                    total.value = x.muladd(x, total.value)
        inverses = []
        for number, (row, (low, high)) in enumerate(zip(rows, squares, strict=True)):
            is_scalable, scale, inverse = scale_for(
                reduce_each([low.value + high.value], add), 2 * steps
            )
            stored = builder.pointer(self.pixel_scales, [2 * pair + number])
            stored.store(scale)
            with builder.when(~is_scalable):
                # A pixel of zeros is common, and a scale of zero gives it exact results.
                total = builder.variable(zeros)
                with builder.loop(0, 2 * steps, lanes) as step:
                    total.value += (row + step).load(lanes).math("fabs")
                stored.store(
                    select(reduce_each([total.value], add).equals(0.0), zeros.lane(0), -1.0)
                )
            keeps = select(is_scalable, builder.constant(I32, -1), 0)
            inverses.append((inverse.splat(lanes), keeps.splat(lanes)))
        with builder.loop(0, steps, lanes) as step:
            quadrants = [
                ((x * inverse).bitcast(I32) & keeps).bitcast(F32)
                for row, (inverse, keeps) in zip(rows, inverses, strict=True)
                for x in halves(row, step)
            ]
            for number, total_of_two in enumerate(_input_sums(*quadrants)):
                builder.pointer(self.packed, [number, pair, step]).store(total_of_two)

    def _multiply(self, builder: KernelBuilder, panel: Index, start: Value, pairs: Value) -> None:
        """Computes a panel's seven products, and prefetches an equal part of the next in each."""
        height, rest = self.tile_pairs, self._pairs % self.tile_pairs
        steps, channels = self._quadrant
        turns = PRODUCTS * (steps // _UNROLLED_STEPS) * ((pairs + (height - 1)) // height)
        stride = minimum((turns + (16 * steps * channels - 1)) // turns, CACHE_LINE)
        prefetch = builder.pointer(self.weights, [panel + 1]), builder.variable(builder.index(0))
        with builder.loop(0, PRODUCTS) as number:
            first, second = (
                builder.pointer(
                    self.weights, [panel, (builder.table(I32, t) + number).load().to(INDEX)]
                )
                for t in (_FIRST, _SECOND)
            )
            multiple = (builder.table(F32, _MULTIPLE) + number).load()
            terms = first, second, multiple
            with builder.loop(0, pairs, height) as pair:
                tile = partial(self._tile, builder, number, pair, prefetch=(*prefetch, stride))
                # A band that is one short strip computes a whole one, of which the rest is unused.
                with builder.when(builder.index(pair).equals(0)):
                    tile(height, terms=terms)
                with builder.otherwise():
                    with builder.when(pairs - pair >= height):
                        tile(height)
                    if rest:
                        with builder.otherwise():
                            tile(rest)
                # Writing a strip at a time lets its stores finish during the next one's K loop.
                with (
                    builder.when(builder.index(number).equals(PRODUCTS - 1)),
                    builder.loop(pair, minimum(pairs, pair + height)) as done,
                ):
                    self._write(builder, 2 * (start + done), done, panel)

    def _tile(
        self,
        builder: KernelBuilder,
        number: Index,
        pair: Index,
        height: int,
        prefetch: tuple[Pointer, Variable, Value],
        terms: tuple[Pointer, Pointer, Value] | None = None,
    ) -> None:
        """Emits a register tile of one product. Given `terms`, it sums and stores the weights."""
        lanes, (steps, channels) = builder.isa.lanes, self._quadrant
        starts, pitch = range(0, channels, lanes), require_static(self.packed.strides[1])
        zeros = builder.constant(F32.of(lanes), 0)
        accumulators = [[builder.variable(zeros) for _ in starts] for _ in range(height)]
        inputs, summed = (
            builder.pointer(self.packed, [number, pair]),
            builder.pointer(self.summed_weights),
        )

        def weights_at(base: Index, offset: int) -> Value:
            if terms is None:
                return (summed + base + offset).load(lanes)
            first, second = ((quadrant + base + offset).load(lanes) for quadrant in terms[:2])
            (summed + base + offset).store(total := second.muladd(terms[2], first))
            return total

        next_panel, distance, stride = prefetch
        with builder.loop(0, steps, _UNROLLED_STEPS) as step:
            next_panel.prefetch(distance.value)
            distance.value += stride
            x, base = inputs + step, step * channels
            for n in range(_UNROLLED_STEPS):
                vectors = [weights_at(base, n * channels + start) for start in starts]
                for row, totals in enumerate(accumulators):
                    broadcast = (x + row * pitch + n).load().splat(lanes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = broadcast.muladd(vector, total.value)
        into = builder.pointer(self.products, [pair, number])
        for row, totals in enumerate(accumulators):
            for start, total in zip(starts, totals, strict=True):
                (into + row * PRODUCTS * channels + start).store(total.value)

    def _write(self, builder: KernelBuilder, pixel: Value, pair: Index, panel: Index) -> None:
        """Combines a pair's products, and runs the epilogue on each of its pixels."""
        lanes, (_, channels) = builder.isa.lanes, self._quadrant
        products = builder.pointer(self.products, [pair])
        combined = [
            _output_sums([(products + n * channels + start).load(lanes) for n in range(PRODUCTS)])
            for start in range(0, channels, lanes)
        ]
        for row in range(2):
            may_be_absent = row == 1 and self._pixels % 2
            with builder.when(pixel + row < self._pixels) if may_be_absent else nullcontext():
                position = self._position(builder, pixel + row)
                scale = builder.pointer(self.pixel_scales, [2 * pair + row]).load()
                sums = [builder.variable(c[row][n] * scale) for n in range(2) for c in combined]
                with builder.when(scale < 0.0):
                    self._sum_directly(builder, builder.pointer(self.x, position), panel, sums)
                blocks = blocks_of(2 * channels, lanes)
                vectors = [OutputVector((), b, s.value) for b, s in zip(blocks, sums, strict=True)]
                origin = [*position, panel * 2 * channels]
                EpilogueWriter(builder, self.epilogue, origin).write(vectors)

    def _sum_directly(
        self, builder: KernelBuilder, x: Pointer, panel: Index, sums: Sequence[Variable]
    ) -> None:
        lanes, (steps, channels) = builder.isa.lanes, self._quadrant
        for total in sums:
            total.value = builder.constant(F32.of(lanes), 0)
        with builder.loop(0, 2) as half, builder.loop(0, steps) as step:
            k = half * steps + step
            scaled = (x + k).load() * builder.pointer(self.input_scales, [k]).load()
            for number, total in enumerate(sums):
                column, start = divmod(number * lanes, channels)
                weights = builder.pointer(self.weights, [panel, 2 * half + column, step, start])
                total.value = weights.load(lanes).muladd(scaled, total.value)
