"""Computes the softmax or log-softmax of 8-bit rows in bands, of one row for each vector lane.

The arithmetic is that of `ByteSoftmax` and `ByteLogSoftmax`. The rows of a band share their
horizontal reductions and the long chain of the reciprocal or logarithm, and the exponentials are
looked up one byte plane at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import ceil_div, size_hint
from roundel.kernels.arithmetic.fixed_point_functions import log_of_sum, shifted_half_away
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.reductions.narrow_softmax import narrow_normalizer, narrow_summand
from roundel.kernels.reductions.softmax import RowKernel
from roundel.kernels.view import View, require_static
from roundel.lang import I16, I32, I64, U8, Index, Value, minimum, select
from roundel.lang.shuffles import interleaved, reduce_each
from roundel.lang.targets import Isa, Target
from roundel.ops.nn.softmax import EXPONENT_BITS, SUM_INTEGER_BITS

#: With fewer rows, most lanes of the reciprocal would be idle.
_MIN_ROWS = 4
#: Log-softmax saturates at -16 anyway, and this less a logarithm of up to 12 still fits int32.
_LEAST_EXPONENT = -17 << EXPONENT_BITS


def _translates_bytes(isa: Isa) -> bool:
    return isa.translates_bytes or isa.translates_packed_bytes


def _table_of(isa: Isa, entries: Array) -> View:
    """Returns a table of 256 int32, split into its byte planes if the target looks up bytes."""
    table = entries.reshape(-1).astype("<i4")
    if _translates_bytes(isa):
        table = np.ascontiguousarray(table.view(np.uint8).reshape(-1, 4).T)
    return View.constant(table)


def suits_bands(x: View, target: Target, parts: int = 1) -> bool:
    """Checks that there are several rows, and that the sums of a row's `parts` fit in int32."""
    rows, width = x.shape
    fits = isinstance(width, int) and ceil_div(width, parts) < 2**SUM_INTEGER_BITS
    return target.has_fast_vectors and fits and size_hint(rows) >= _MIN_ROWS


def _scratch_for(isa: Isa, x: View, per_row: int) -> list[View]:
    """Returns `_Banded`'s scratch, followed by `per_row` more vectors with a lane for each row."""
    lanes = isa.lanes
    band = lanes, ceil_div(require_static(x.shape[1]), lanes) * lanes
    shapes = [band, (lanes, lanes), *[(lanes,)] * (1 + per_row)]
    return [View.scratch(DType.UINT8, band), *(View.scratch(DType.INT32, s) for s in shapes)]


@dataclass(frozen=True)
class _Banded(RowKernel):
    """Sums each row's exponentials. A subclass makes the results from the sums."""

    epilogue: Epilogue
    #: The exponential of each distance below the greatest, in Q0.31, as `_table_of` stores it.
    table: View
    #: The rest is scratch. [row of the band, column], in whole vectors: the distances, and what a
    #: table gives for them.
    distances: View
    entries: View
    #: [row of the band, lane]: a maximum or a sum that is yet to be reduced.
    partial: View
    #: [row of the band]
    maxima: View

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
            self._look_up(builder, self.table, count)
            sums = self._reduce_rows(builder, ReduceOp.SUM, self._unpadded, 0, count)
            self._normalize(builder, sums, first, count)

    def _normalize(self, builder: KernelBuilder, sums: Value, first: Index, count: Index) -> None:
        """Writes the results of a band of `count` rows, whose sums are one to a lane."""
        raise NotImplementedError

    @property
    def _unpadded(self) -> View:
        return self.entries.sliced(1, 0, self.x.shape[1])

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
        is_long = require_static(view.shape[1]) >= 2**SUM_INTEGER_BITS
        kind = I64 if is_long and fold is ReduceOp.SUM else I32
        return reduce_each([row.load(lanes).to(kind) for row in rows], fold.combine)

    def _look_up(self, builder: KernelBuilder, table: View, rows: Index) -> None:
        """Looks the band's distances up in a table. Any byte of padding is a valid distance."""
        isa = builder.isa
        step = 4 * isa.lanes if _translates_bytes(isa) else isa.lanes
        with builder.loop(0, rows * builder.size(self.distances.shape[1]), step) as start:
            distances = (builder.pointer(self.distances) + start).load(step)
            if _translates_bytes(isa):
                vectors = list(self._by_planes(builder, table, distances))
            else:
                vectors = [isa.look_up(builder.pointer(table), distances.to(I32))]
            for number, vector in enumerate(vectors):
                (builder.pointer(self.entries) + start + number * isa.lanes).store(vector)

    def _by_planes(self, builder: KernelBuilder, table: View, distances: Value) -> Iterator[Value]:
        """Looks up each byte of the entries, and interleaves the four into int32 vectors."""
        isa = builder.isa
        codes = distances.shuffle(np.argsort(isa.narrow_order).tolist())
        planes = [isa.translate_bytes(builder.pointer(table, [n]), codes) for n in range(4)]
        for half in (0, 1):
            low, high = (interleaved(planes[n], planes[n + 1], half).bitcast(I16) for n in (0, 2))
            for quarter in (0, 1):
                yield interleaved(low, high, quarter).bitcast(I32)

    def _write_row(
        self, builder: KernelBuilder, row: Index, place: Index, result: Callable[[Value], Value]
    ) -> None:
        """Writes a function of the entries that are at `place` in the band."""
        lanes = builder.isa.lanes
        for column, blocks in sweep_blocks(builder, builder.size(self.x.shape[1]), lanes, []):
            first = builder.pointer(self.entries, [place, column])
            vectors = [
                OutputVector((), b, result((first + b.start).load(lanes)).resized(b.lanes))
                for b in blocks
            ]
            EpilogueWriter(builder, self.epilogue, [row, column]).write(vectors)


@dataclass(frozen=True)
class BandedByteSoftmax(_Banded):
    #: Scratch: [row of the band]
    reciprocals: View
    shifts: View

    @classmethod
    def of(cls, isa: Isa, x: View, epilogue: Epilogue, exponentials: Array) -> "BandedByteSoftmax":
        return cls(x, epilogue, _table_of(isa, exponentials), *_scratch_for(isa, x, 2))

    def _normalize(self, builder: KernelBuilder, sums: Value, first: Index, count: Index) -> None:
        isa = builder.isa
        reciprocals, shifts = narrow_normalizer(isa, sums, self.epilogue.output)
        # A longer shift than a vector can do would leave nothing.
        builder.pointer(self.reciprocals).store(select(shifts < 32, reciprocals, 0))
        builder.pointer(self.shifts).store(minimum(shifts, 31) - 1)
        with builder.loop(0, count) as n:
            reciprocal = builder.pointer(self.reciprocals, [n]).load()
            shift = builder.pointer(self.shifts, [n]).load()

            def probabilities(exponentials: Value) -> Value:
                return ((isa.high_multiply(exponentials, reciprocal) >> shift) + 1) >> 1

            self._write_row(builder, first + n, n, probabilities)


@dataclass(frozen=True)
class BandedByteLogSoftmax(_Banded):
    #: Scratch: [row of the band]
    logarithms: View
    #: The exponent of each distance, in Q5.26, as `_table_of` stores it.
    exponents: View

    @classmethod
    def of(
        cls, isa: Isa, x: View, epilogue: Epilogue, exponentials: Array, exponents: Array
    ) -> "BandedByteLogSoftmax":
        raised = _table_of(isa, np.maximum(exponents, _LEAST_EXPONENT))
        others = [*_scratch_for(isa, x, 1), raised]
        return cls(x, epilogue, _table_of(isa, exponentials), *others)

    def _normalize(self, builder: KernelBuilder, sums: Value, first: Index, count: Index) -> None:
        builder.pointer(self.logarithms).store(log_of_sum(sums.to(I64)).to(I32))
        self._look_up(builder, self.exponents, count)
        with builder.loop(0, count) as n:
            logarithm = builder.pointer(self.logarithms, [n]).load()

            def sixteenths(exponents: Value) -> Value:
                return shifted_half_away(exponents - logarithm, EXPONENT_BITS - 4)

            self._write_row(builder, first + n, n, sixteenths)
