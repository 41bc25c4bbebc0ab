"""Sorts the rows of a matrix lexicographically, by a bottom-up merge sort of their indices."""

from dataclasses import dataclass

from roundel.kernels.indexing.top_k import sort_key
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32, INDEX, Index, Pointer, Value, minimum, select


@dataclass(frozen=True)
class SortRows(Kernel):
    #: [row, column]
    x: View
    #: [row], both. The second is scratch.
    order: View
    merged: View

    def emit(self, builder: KernelBuilder) -> None:
        count = builder.index(builder.size(self.x.shape[0]))
        order, merged = builder.pointer(self.order), builder.pointer(self.merged)
        with builder.loop(0, count) as row:
            (order + row).store(builder.index(row).to(I32))
        run = builder.variable(builder.index(1))
        with builder.while_(lambda: run.value < count):
            with builder.loop(0, (count - 1) // (run.value * 2) + 1) as pair:
                start = run.value * 2 * pair
                middle, end = (minimum(start + run.value * n, count) for n in (1, 2))
                self._merge(builder, order, merged, start, middle, end)
            with builder.loop(0, count) as row:
                (order + row).store((merged + row).load())
            run.value *= 2

    def _merge(
        self, builder: KernelBuilder, source: Pointer, merged: Pointer, *bounds: Value
    ) -> None:
        """Merges two neighbouring runs. Of equal rows, the earlier stays first."""
        start, middle, end = bounds
        left, right = builder.variable(start), builder.variable(middle)
        with builder.loop(start, end) as place:
            a, b = ((source + minimum(side.value, end - 1)).load() for side in (left, right))
            is_less = self._is_less(builder, b.to(INDEX), a.to(INDEX))
            takes_right = (left.value >= middle) | ((right.value < end) & is_less)
            (merged + place).store(select(takes_right, b, a))
            right.value += select(takes_right, 1, 0)
            left.value += select(takes_right, 0, 1)

    def _is_less(self, builder: KernelBuilder, a: Value, b: Value) -> Value:
        def key(row: Value, column: Index) -> Value:
            return sort_key(builder.pointer(self.x, [row, column]).load())

        if self.x.shape[1] == 1:
            return key(a, 0) < key(b, 0)
        column, last = builder.variable(builder.index(0)), builder.size(self.x.shape[1]) - 1
        with builder.while_(
            lambda: (column.value < last) & key(a, column.value).equals(key(b, column.value))
        ):
            column.value += 1
        return key(a, column.value) < key(b, column.value)
