"""Implements strict float sums and products, whose order is the same for any vector width.

Terms go round-robin to 16 accumulators, which are then combined pairwise. With narrower vectors the
terms are read in several strided passes, each for as many accumulators as there are lanes.
`reference.strict.arithmetic` defines the same order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp, summation_chunks
from roundel.lang import F32, Index, Value, Variable
from roundel.ops.core.strictness import ACCUMULATORS


@dataclass(frozen=True)
class OrderedFold:
    """Folds one axis. Either vectors run along it, or each lane of a term has its own result."""

    builder: KernelBuilder
    fold: ReduceOp
    #: Takes a position on the axis and how many neighbours to load. Gives a value for each result.
    terms: Callable[[Index, int], Sequence[Value]]
    #: The lanes of each result.
    result_lanes: Sequence[int] = (1,)
    #: The lanes along the axis. With more than one, the results are scalars.
    lanes: int = 1

    def over(self, length: Index) -> list[Value]:
        totals = self._accumulators(1)
        for start, count in summation_chunks(self.builder, length, ACCUMULATORS):
            subtotals, interleaved_count = self._accumulators(1), count - count % ACCUMULATORS
            if not isinstance(interleaved_count, int) or interleaved_count:
                joined = self._interleaved(start, start + interleaved_count, self.lanes)
                self._add(
                    subtotals, map(self.fold.across_lanes, joined) if self.lanes > 1 else joined
                )
            if not isinstance(count, int) or count % ACCUMULATORS:
                with self.builder.loop(start + interleaved_count, start + count) as index:
                    self._add(subtotals, self.terms(index, 1))
            self._add(totals, (subtotal.value for subtotal in subtotals))
        return [total.value for total in totals]

    def _interleaved(self, first: Index, end: Index, stride: int) -> list[Value]:
        """Joins the accumulators that are a multiple of `stride` past those of the first term."""
        totals = self._accumulators(self.lanes)
        if stride == ACCUMULATORS:
            with self.builder.loop(first, end, ACCUMULATORS) as index:
                self._add(totals, self.terms(index, self.lanes))
        else:
            with self.builder.loop(0, 2 * stride, stride) as offset:
                self._add(totals, self._interleaved(first + offset, end, 2 * stride))
        return [total.value for total in totals]

    def _accumulators(self, lanes: int) -> list[Variable]:
        types = (F32.of(lanes * result_lanes) for result_lanes in self.result_lanes)
        return [self.builder.variable(self.fold.identity(self.builder, type)) for type in types]

    def _add(self, totals: Sequence[Variable], terms: Iterable[Value]) -> None:
        for total, term in zip(totals, list(terms), strict=True):
            total.value = self.fold.combine(total.value, term)
