"""Finds the least and the greatest float of a whole tensor in one pass."""

from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.ir.dims import always_at_most, ceil_div
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import F32, Index, maximum, minimum, select

#: Threads share the elements in chunks of this many.
_CHUNK = 1 << 15
_ACCUMULATORS = 4


@dataclass(frozen=True)
class Extremes(Kernel):
    """Reduces each chunk of a vector to its minimum and maximum, or to NaNs if it holds one."""

    x: View
    #: [chunk]
    least: View
    greatest: View
    #: What the minimum and the maximum start from.
    initial: tuple[float, float]
    #: With None, the whole vector is one chunk.
    chunk: int | None

    @property
    def rows(self) -> Dim:
        return self.least.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        lanes = builder.isa.lanes
        count = _ACCUMULATORS if lanes > 1 else 1
        with builder.loop(builder.start, builder.stop) as row:
            first: Index = row * self.chunk if self.chunk else 0
            length = builder.size(self.x.shape[0])
            length = minimum(length - first, self.chunk) if self.chunk else length
            lows, highs, nans = (
                [builder.variable(builder.constant(F32.of(lanes), start)) for _ in range(count)]
                for start in (*self.initial, 0)
            )
            for offset, size in builder.sweep(0, length, count * lanes, lanes):
                here = builder.pointer(self.x, [first + offset])
                # A short vector's elements are broadcast one by one, so no lane needs a mask.
                whole = range(0, size - size % lanes, lanes)
                vectors = [(here + n).load(lanes) for n in whole]
                vectors += [(here + n).load().splat(lanes) for n in range(whole.stop, size)]
                for number, x in enumerate(vectors):
                    low, high, nan = (group[number % count] for group in (lows, highs, nans))
                    low.value, high.value = minimum(low.value, x), maximum(high.value, x)
                    nan.value = select(x.not_equal(x), x, nan.value)
            any_nan = ReduceOp.SUM.pairwise([nan.value for nan in nans])
            for fold, group, output in (
                (ReduceOp.MIN, lows, self.least),
                (ReduceOp.MAX, highs, self.greatest),
            ):
                vector = fold.pairwise([accumulator.value for accumulator in group])
                result = fold.across_lanes(select(any_nan.not_equal(any_nan), any_nan, vector))
                builder.pointer(output, [row]).store(result)


def extremes(x: View, least: View, greatest: View, initial: tuple[float, float]) -> list[Kernel]:
    """Returns the kernels for a vector x, whose results are vectors of one element."""
    if always_at_most(x.shape[0], _CHUNK):
        return [Extremes(x, least, greatest, initial, None)]
    chunks = ceil_div(x.shape[0], _CHUNK)
    partial = View.scratch(DType.FLOAT32, (chunks, 2))
    return [
        Extremes(x, partial.at(0, 1), partial.at(1, 1), initial, _CHUNK),
        Extremes(partial.reshaped([2 * chunks]), least, greatest, initial, None),
    ]
