"""Computes the softmax of 8-bit rows a band at a time, with as many rows as a vector has lanes.

It has `ByteSoftmax`'s arithmetic. The rows of a band share their horizontal reductions and the long
chain of the reciprocal, and the exponentials are looked up one byte plane at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.reductions.narrow_softmax import narrow_normalizer, narrow_summand
from roundel.kernels.reductions.softmax import RowKernel
from roundel.kernels.view import View, require_static
from roundel.lang import I16, I32, U8, Index, Value, minimum, select
from roundel.lang.shuffles import interleaved, reduce_each
from roundel.lang.targets import Isa, Target
from roundel.ops.nn.softmax import SUM_INTEGER_BITS

#: With fewer rows, most lanes of the reciprocal would be idle.
_MIN_ROWS = 4


def _translates_bytes(isa: Isa) -> bool:
    return isa.translates_bytes or isa.translates_packed_bytes


@dataclass(frozen=True)
class BandedByteSoftmax(RowKernel):
    epilogue: Epilogue
    #: The exponential of each distance below the greatest, in Q0.31, or its four byte planes.
    table: View
    #: The rest is scratch. [row of the band, column], in whole vectors.
    distances: View
    exponentials: View
    #: [row of the band, lane]: a maximum or a sum that is yet to be reduced.
    partial: View
    #: [row of the band]
    maxima: View
    reciprocals: View
    shifts: View

    @staticmethod
    def suits(x: View, target: Target) -> bool:
        """Checks that there are several rows, and that the sum of one fits in int32."""
        rows, width = x.shape
        fits = isinstance(width, int) and width < 2**SUM_INTEGER_BITS
        return target.has_fast_vectors and fits and size_hint(rows) >= _MIN_ROWS

    @classmethod
    def of(cls, isa: Isa, x: View, epilogue: Epilogue, exponentials: Array) -> "BandedByteSoftmax":
        table, lanes = exponentials.reshape(-1).astype("<i4"), isa.lanes
        if _translates_bytes(isa):
            table = np.ascontiguousarray(table.view(np.uint8).reshape(-1, 4).T)
        band = lanes, ceil_div(require_static(x.shape[1]), lanes) * lanes
        shapes = band, (lanes, lanes), (lanes,), (lanes,), (lanes,)
        scratch = (View.scratch(DType.INT32, shape) for shape in shapes)
        return cls(x, epilogue, View.constant(table), View.scratch(DType.UINT8, band), *scratch)

    @property
    def grain(self) -> int:
        return require_static(self.maxima.shape[0])

    def emit(self, builder: KernelBuilder) -> None:
        lanes = builder.isa.lanes
        with builder.loop(builder.start, builder.stop, lanes) as first:
            count = minimum(builder.stop - first, lanes)
            maxima = self._reduce_rows(builder, ReduceOp.MAX, self.x, first, count)
            builder.pointer(self.maxima).store(maxima)
            with builder.loop(0, count) as n:
                greatest = builder.pointer(self.maxima, [n]).load()
                for column, _, x in self.vectors(builder, self.x, first + n, lanes):
                    builder.pointer(self.distances, [n, column]).store((greatest - x).to(U8))
            self._look_up(builder, count)
            sums = self._reduce_rows(builder, ReduceOp.SUM, self._unpadded, 0, count)
            reciprocals, shifts = narrow_normalizer(builder.isa, sums, self.epilogue.output)
            # A longer shift than a vector can do would leave nothing.
            builder.pointer(self.reciprocals).store(select(shifts < 32, reciprocals, 0))
            builder.pointer(self.shifts).store(minimum(shifts, 31) - 1)
            with builder.loop(0, count) as n:
                self._normalize(builder, first + n, n)

    @property
    def _unpadded(self) -> View:
        return self.exponentials.sliced(1, 0, self.x.shape[1])

    def _reduce_rows(
        self, builder: KernelBuilder, fold: ReduceOp, view: View, first: Index, count: Index
    ) -> Value:
        """Returns each row's maximum, or its sum of summands, with one row to a lane."""
        lanes = builder.isa.lanes
        with builder.loop(0, count) as n:
            total = builder.variable(fold.identity(builder, I32.of(lanes)))
            for _, block, x in self.vectors(builder, view, first + n, lanes):
                term = narrow_summand(x) if fold is ReduceOp.SUM else x
                total.value = fold.combine(total.value, fold.masked(term, block.length))
            builder.pointer(self.partial, [n]).store(total.value)
        # The lanes past a short band's end repeat its last row.
        rows = (builder.pointer(self.partial, [minimum(count - 1, n)]) for n in range(lanes))
        return reduce_each([row.load(lanes) for row in rows], fold.combine)

    def _look_up(self, builder: KernelBuilder, rows: Index) -> None:
        """Turns the band's distances into exponentials. Any byte of padding is a valid distance."""
        isa = builder.isa
        step = 4 * isa.lanes if _translates_bytes(isa) else isa.lanes
        with builder.loop(0, rows * builder.size(self.distances.shape[1]), step) as start:
            distances = (builder.pointer(self.distances) + start).load(step)
            if _translates_bytes(isa):
                vectors = list(self._by_planes(builder, distances))
            else:
                vectors = [isa.look_up(builder.pointer(self.table), distances.to(I32))]
            for number, vector in enumerate(vectors):
                (builder.pointer(self.exponentials) + start + number * isa.lanes).store(vector)

    def _by_planes(self, builder: KernelBuilder, distances: Value) -> Iterator[Value]:
        """Looks up each byte of the entries, and interleaves the four into int32 vectors."""
        isa = builder.isa
        codes = distances.shuffle(np.argsort(isa.narrow_order).tolist())
        planes = [isa.translate_bytes(builder.pointer(self.table, [n]), codes) for n in range(4)]
        for half in (0, 1):
            low, high = (interleaved(planes[n], planes[n + 1], half).bitcast(I16) for n in (0, 2))
            for quarter in (0, 1):
                yield interleaved(low, high, quarter).bitcast(I32)

    def _normalize(self, builder: KernelBuilder, row: Index, place: Index) -> None:
        isa = builder.isa
        reciprocal, shift = (
            builder.pointer(view, [place]).load() for view in (self.reciprocals, self.shifts)
        )
        for column, blocks in sweep_blocks(builder, builder.size(self.x.shape[1]), isa.lanes, []):
            first, vectors = builder.pointer(self.exponentials, [place, column]), []
            for block in blocks:
                product = isa.high_multiply((first + block.start).load(isa.lanes), reciprocal)
                probabilities = ((product >> shift) + 1) >> 1
                vectors.append(OutputVector((), block, probabilities.resized(block.lanes)))
            EpilogueWriter(builder, self.epilogue, [row, column]).write(vectors)
