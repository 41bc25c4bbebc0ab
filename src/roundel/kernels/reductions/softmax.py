"""Softmax over each row of a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.epilogue import load_block
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.reductions.fold import Fold, loaded_type, stretches
from roundel.kernels.reductions.ordered import OrderedFold
from roundel.kernels.reductions.reduce import lanes_along
from roundel.kernels.view import View
from roundel.lang import F32, Index, Value
from roundel.lang.libm.exponential import exp_of_negative


@dataclass(frozen=True)
class RowKernel(Kernel):
    x: View

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def vectors(
        self, frame: Frame, view: View, row: Index, lanes: int, *stretch: Index
    ) -> Iterator[tuple[Index, Block, Value]]:
        """Yields a whole row, or the stretch of it with the given start and length."""
        start, length = stretch or (0, frame.size(view.shape[1]))
        for offset, count in frame.sweep(0, length, lanes):
            column, block = start + offset, Block(0, count, lanes)
            yield column, block, load_block(frame, view, frame.pointer(view, [row, column]), block)

    def greatest(self, frame: Frame, row: Index) -> Value:
        lanes = lanes_along(frame, self.x)
        greatest = frame.variable(Fold.MAX.identity(frame, loaded_type(self.x).of(lanes)))
        for _, block, x in self.vectors(frame, self.x, row, lanes):
            greatest.value = Fold.MAX.combine(greatest.value, Fold.MAX.masked(x, block.length))
        return Fold.MAX.across_lanes(greatest.value)


@dataclass(frozen=True)
class FloatSoftmax(RowKernel):
    output: View
    beta: float

    def emit(self, frame: Frame) -> None:
        lanes = lanes_along(frame, self.x)
        store_weights = self._store_and_sum_in_order if frame.strict else self._store_and_sum
        with frame.loop(frame.start, frame.stop) as row:
            share = 1.0 / store_weights(frame, row, self.greatest(frame, row))
            for column, block, weights in self.vectors(frame, self.output, row, lanes):
                frame.pointer(self.output, [row, column]).store(weights * share, block.length)

    def _store(
        self, frame: Frame, row: Index, greatest: Value, *stretch: Index
    ) -> Iterator[tuple[Value, int]]:
        """Stores the exponentials of a row or a stretch. Yields each vector and its length."""
        for column, block, x in self.vectors(
            frame, self.x, row, lanes_along(frame, self.x), *stretch
        ):
            weights = exp_of_negative((x - greatest) * self.beta)
            frame.pointer(self.output, [row, column]).store(weights, block.length)
            yield weights, block.length

    def _store_and_sum(self, frame: Frame, row: Index, greatest: Value) -> Value:
        lanes = lanes_along(frame, self.x)
        zeros = frame.constant(F32.of(lanes), 0)
        total = frame.variable(zeros)
        for stretch in stretches(frame, frame.size(self.x.shape[1]), lanes):
            partial = frame.variable(zeros)
            for weights, length in self._store(frame, row, greatest, *stretch):
                partial.value += Fold.SUM.masked(weights, length)
            total.value += partial.value
        return Fold.SUM.across_lanes(total.value)

    def _store_and_sum_in_order(self, frame: Frame, row: Index, greatest: Value) -> Value:
        def stored(column: Index, count: int) -> list[Value]:
            return [frame.pointer(self.output, [row, column]).load(count)]

        list(self._store(frame, row, greatest))
        fold = OrderedFold(frame, Fold.SUM, stored, lanes=frame.target.lanes)
        return fold.over(frame.size(self.x.shape[1]))[0]
