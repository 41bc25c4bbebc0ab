"""Quantizes each row of a float matrix to eight bits, with a scale from the row's own range.

One pass finds the ranges and another rounds. Their float32 operations are those of
`ops.numerics.hybrid`, so that both choose the same integers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from roundel.ir import Dim
from roundel.kernels.arithmetic.formulas import ALMOST_HALF, add_rounding_half, clamp
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.ragged_rows import sweep_blocks
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.rowwise.passes import MAX_BAND
from roundel.kernels.view import View
from roundel.lang import F32, I32, U32, Index, Value, Variable, maximum, minimum, select
from roundel.lang.libm.float_bits import ROUNDER, rounded_integer, times_sign_of
from roundel.lang.shuffles import reduce_each

_SIGN_BIT = 2**31
#: A whole band of rows of this length fits the cache.
_SHORT_ROW = 512


@dataclass(frozen=True)
class FindRowScales(Kernel):
    """Computes each row's scale and zero point from its range, which always includes zero."""

    x: View
    scales: View
    zero_points: View | None
    #: [row, 2]: the inverse of the scale and the zero point, as floats for `RoundRows`.
    factors: View
    asymmetric: bool

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def _ranges(self, builder: KernelBuilder, first_row: Index, count: int) -> tuple[Value, Value]:
        """Returns each row's least and greatest elements. One of them is NaN if any element is.

        As signed integers, the bits of positive floats sort highest. As unsigned ones, those of
        negative floats do. Either way a NaN of that sign comes above infinity.
        """
        lanes = builder.isa.lanes
        lows, highs = (
            [builder.variable(builder.constant(kind.of(lanes), start)) for _ in range(count)]
            for kind, start in ((U32, _SIGN_BIT), (I32, 0))
        )
        for column, length in builder.sweep_vectors(self.x.shape[1], lanes, max(4 // count, 1)):
            for row in range(count):
                first = builder.pointer(self.x, [first_row + row, column])
                parts = [
                    (first + n).load(min(length - n, lanes), lanes) for n in range(0, length, lanes)
                ]
                for extreme, kind in ((lows[row], U32), (highs[row], I32)):
                    extreme.value = ReduceOp.MAX.pairwise(
                        [extreme.value, *(x.bitcast(kind) for x in parts)]
                    )
        least, greatest = (_greatest_of_each(each).bitcast(F32) for each in (lows, highs))
        return least, greatest

    def _rows_together(self, builder: KernelBuilder) -> int:
        """Short rows share their horizontal reductions and divisions, with one row to a lane."""
        rows, width = self.x.shape
        is_short = isinstance(width, int) and width <= _SHORT_ROW and rows != 1
        return (
            min(builder.isa.lanes, MAX_BAND) if is_short and builder.target.has_fast_vectors else 1
        )

    def emit(self, builder: KernelBuilder) -> None:
        for row, count in builder.sweep(builder.start, builder.stop, self._rows_together(builder)):
            least, greatest = self._ranges(builder, row, count)
            if self.asymmetric:
                scale = (greatest - least) / 255.0
                inverse = 1.0 / scale
                zero_point = _rounded(-128.0 - least * inverse, -128)
            else:
                max_abs = ReduceOp.MAX.combine(greatest, -least)
                scale, inverse = max_abs / 127.0, 127.0 / max_abs
                zero_point = builder.constant(I32.of(count), 0)
            builder.pointer(self.scales, [row]).store(scale)
            factors = builder.pointer(self.factors, [row, 0])
            if count == 1:
                factors.store(inverse)
                (factors + 1).store(zero_point.to(F32))
            else:
                pairs = [lane + half for lane in range(count) for half in (0, count)]
                factors.store(inverse.shuffle(pairs, zero_point.to(F32)))
            if view := self.zero_points:
                stored = (zero_point + view.stored_offset).to(view.element)
                builder.pointer(view, [row]).store(stored)


def _greatest_of_each(vectors: Sequence[Variable]) -> Value:
    if len(vectors) == 1:
        return ReduceOp.MAX.across_lanes(vectors[0].value)
    return reduce_each([vector.value for vector in vectors], ReduceOp.MAX.combine)


@dataclass(frozen=True)
class RoundRows(Kernel):
    """Scales and rounds each row by the factors that `FindRowScales` left."""

    x: View
    factors: View
    #: Bytes keep the row's zero point, and int16 have it subtracted.
    values: View
    asymmetric: bool
    #: If not, a fused multiply-add does the rounding, which may differ for a value near a tie.
    is_exact: bool = True

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            self._emit_row(builder, row)

    def _emit_row(self, builder: KernelBuilder, row: Index) -> None:
        inverse, zero_point = (builder.pointer(self.factors, [row, n]).load() for n in (0, 1))
        shifted_zero_point = zero_point + ROUNDER

        def scaled(x: Value) -> Value:
            return x * inverse + zero_point if self.asymmetric else x * inverse

        def round_any(x: Value) -> Value:
            return _rounded(scaled(x), -128 if self.asymmetric else -127)

        def round_finite(x: Value) -> Value:
            if not self.is_exact:
                return rounded_integer(x.muladd(inverse, shifted_zero_point))
            x = scaled(x)
            return (x + times_sign_of(builder.constant(x.type, ALMOST_HALF), x)).to(I32)

        offset = zero_point.to(I32)
        if builder.isa.lanes == 1:
            self._round(builder, row, round_any, offset)
            return
        # Only a row of zeros, or one with an infinity or a NaN, needs guarding against NaN.
        with builder.when((inverse > 0.0) & (inverse < inf)):
            self._round(builder, row, round_finite, offset)
        with builder.otherwise():
            self._round(builder, row, round_any, offset)

    def _round(
        self, builder: KernelBuilder, row: Index, rounded: Callable[[Value], Value], offset: Value
    ) -> None:
        # Packing into bytes saturates, so their clamp costs no instruction of its own.
        is_narrow = self.values.element.bits == 8
        epilogue = Epilogue(self.values, clamp(RESULT, -128, 127) if is_narrow else RESULT)
        width, lanes = builder.size(self.x.shape[1]), builder.isa.lanes
        for column, blocks in sweep_blocks(builder, width, lanes, [self.x]):
            first, vectors = builder.pointer(self.x, [row, column]), []
            for block in blocks:
                values = rounded((first + block.start).load(block.length, block.lanes, block.limit))
                if not is_narrow:
                    values = minimum(maximum(values, -128), 127) - offset
                vectors.append(OutputVector((), block, values))
            EpilogueWriter(builder, epilogue, [row, column]).write(vectors)


def _rounded(x: Value, least: int) -> Value:
    """Clamps to `least`..127 and rounds, with NaN as 0."""
    x = select(x.equals(x), minimum(maximum(x, float(least)), 127.0), 0.0)
    return add_rounding_half(x).to(I32)
