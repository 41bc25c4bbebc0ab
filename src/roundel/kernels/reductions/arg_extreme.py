"""The index of the first greatest or least element along an axis. NaN never wins."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.kernels.epilogue import Epilogue, Piece, Writer, load_block
from roundel.kernels.gemm.microkernels.base import Block
from roundel.kernels.kernel import Frame, Kernel
from roundel.kernels.reductions.fold import Fold, loaded_type
from roundel.kernels.reductions.reduce import lanes_along
from roundel.kernels.view import View
from roundel.lang import I32, Index, Value, maximum, minimum, select

#: An index of this many bits fits in an int32 below a value of 16.
_INDEX_BITS = 15
_INDEX_MASK = (1 << _INDEX_BITS) - 1


@dataclass(frozen=True)
class ArgExtreme(Kernel):
    #: [outer, inner, the axis]
    x: View
    #: [outer, inner]
    epilogue: Epilogue
    #: MAX or MIN.
    fold: Fold

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, frame: Frame) -> None:
        _, inner, length = self.x.shape
        is_short = isinstance(length, int) and length <= _INDEX_MASK
        with frame.loop(frame.start, frame.stop) as row:
            for column, count in frame.sweep(0, frame.size(inner), frame.target.lanes):
                block = Block.of(count)
                if inner != 1:
                    found = self._side_by_side(frame, row, column, block)
                elif is_short and self.x.element.bits <= 16:
                    found = self._packed(frame, row)
                else:
                    found = self._in_two_passes(frame, row)
                Writer(frame, self.epilogue, [row, column]).write([Piece((), block, found)])

    def _load(self, frame: Frame, view: View, position: list[Index], block: Block) -> Value:
        loaded = load_block(frame, view, frame.pointer(view, position), block)
        return minimum(loaded, 1) if view.dtype is DType.BOOL else loaded

    def _beats(self, x: Value, best: Value) -> Value:
        return x > best if self.fold is Fold.MAX else x < best

    def _side_by_side(self, frame: Frame, row: Index, column: Index, block: Block) -> Value:
        """Each lane has an output of its own."""
        view = self.x.transposed([0, 2, 1])
        best = frame.variable(self.fold.identity(frame, loaded_type(view).of(block.lanes)))
        found = frame.variable(frame.constant(I32.of(block.lanes), 0))
        with frame.loop(0, frame.size(view.shape[1])) as index:
            x = self._load(frame, view, [row, index, column], block)
            wins = self._beats(x, best.value)
            best.value = select(wins, x, best.value)
            found.value = select(wins, frame.index(index).to(I32), found.value)
        return found.value

    def _vectors(self, frame: Frame, row: Index) -> Iterator[tuple[Value, Value, int]]:
        """Yields a row's elements, their indices, and how many lanes hold them."""
        lanes = lanes_along(frame, self.x)
        offsets = frame.constant(I32.of(lanes), tuple(range(lanes)))
        for start, count in frame.sweep(0, frame.size(self.x.shape[2]), lanes):
            x = self._load(frame, self.x, [row, 0, start], Block(0, count, lanes))
            yield x, offsets + frame.index(start).to(I32), count

    def _packed(self, frame: Frame, row: Index) -> Value:
        """Each index rides in the low bits of its value, where it settles ties."""
        flip = _INDEX_MASK if self.fold is Fold.MAX else 0
        best = frame.variable(self.fold.identity(frame, I32.of(lanes_along(frame, self.x))))
        for x, indices, count in self._vectors(frame, row):
            keys = self.fold.masked((x << _INDEX_BITS) | (indices ^ flip), count)
            best.value = self.fold.combine(best.value, keys)
        return (self.fold.across_lanes(best.value) & _INDEX_MASK) ^ flip

    def _in_two_passes(self, frame: Frame, row: Index) -> Value:
        """Finds the extreme, and then the first place that has it."""
        lanes = lanes_along(frame, self.x)
        worst = self.fold.identity(frame, loaded_type(self.x).of(lanes))
        best = frame.variable(worst)
        keep = maximum if self.fold is Fold.MAX else minimum
        for x, _, count in self._vectors(frame, row):
            best.value = keep(best.value, self.fold.masked(x, count))
        extreme = self.fold.across_lanes(best.value)
        found = frame.variable(Fold.MIN.identity(frame, I32.of(lanes)))
        for x, indices, count in self._vectors(frame, row):
            places = select(keep(worst, x).equals(extreme), indices, found.value)
            found.value = minimum(found.value, Fold.MIN.masked(places, count))
        return Fold.MIN.across_lanes(found.value)
