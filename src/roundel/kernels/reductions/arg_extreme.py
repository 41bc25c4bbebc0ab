"""Implements argmax and argmin. The first extreme element wins, and NaN never does."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.ir.dims import size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector, load_block
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp, loaded_type
from roundel.kernels.reductions.narrow_rows import ROWS_TOGETHER, is_narrow, load_classes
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
    fold: ReduceOp

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    @property
    def grain(self) -> int:
        is_tall = self.x.shape[1] == 1 and size_hint(self.rows) >= ROWS_TOGETHER**2
        return ROWS_TOGETHER if is_tall else 1

    def emit(self, builder: KernelBuilder) -> None:
        _, inner, length = self.x.shape
        if inner == 1 and self._has_few_classes(builder):
            self._emit_by_classes(builder)
            return
        is_short = isinstance(length, int) and length <= _INDEX_MASK
        with builder.loop(builder.start, builder.stop) as row:
            for column, count in builder.sweep(0, builder.size(inner), builder.isa.lanes):
                block = ChannelBlock.of(count)
                if inner != 1:
                    found = self._side_by_side(builder, row, column, block)
                elif is_short and self.x.element.bits <= 16:
                    found = self._packed(builder, row)
                else:
                    found = self._in_two_passes(builder, row)
                EpilogueWriter(builder, self.epilogue, [row, column]).write(
                    [OutputVector((), block, found)]
                )

    def _has_few_classes(self, builder: KernelBuilder) -> bool:
        rows = self.x.at(0, 1)
        is_dense = rows.strides == (rows.shape[1], 1) and self.epilogue.output.strides[0] == 1
        return is_dense and is_narrow(rows, builder.target)

    def _emit_by_classes(self, builder: KernelBuilder) -> None:
        """Deinterleaves short rows, so that each has a lane and needs no horizontal reduction."""
        rows = self.x.at(0, 1)
        epilogue = self.epilogue.changed(lambda view: view.at(0, 1))
        for row, count in builder.sweep(builder.start, builder.stop, builder.isa.lanes):
            best = self.fold.identity(builder, loaded_type(rows).of(count))
            found = builder.constant(I32.of(count), 0)
            for index, loaded in enumerate(load_classes(builder, rows, row, count)):
                x = self._comparable(loaded)
                wins = self._beats(x, best)
                best, found = select(wins, x, best), select(wins, index, found)
            vector = OutputVector((), ChannelBlock.of(count), found)
            EpilogueWriter(builder, epilogue, [row]).write([vector])

    def _comparable(self, x: Value) -> Value:
        return minimum(x, 1) if self.x.dtype is DType.BOOL else x

    def _load(
        self, builder: KernelBuilder, view: View, position: list[Index], block: ChannelBlock
    ) -> Value:
        return self._comparable(load_block(builder, view, builder.pointer(view, position), block))

    def _beats(self, x: Value, best: Value) -> Value:
        return x > best if self.fold is ReduceOp.MAX else x < best

    def _side_by_side(
        self, builder: KernelBuilder, row: Index, column: Index, block: ChannelBlock
    ) -> Value:
        """Vectorizes over the outputs, with one in each lane."""
        view = self.x.transposed([0, 2, 1])
        best = builder.variable(self.fold.identity(builder, loaded_type(view).of(block.lanes)))
        found = builder.variable(builder.constant(I32.of(block.lanes), 0))
        with builder.loop(0, builder.size(view.shape[1])) as index:
            x = self._load(builder, view, [row, index, column], block)
            wins = self._beats(x, best.value)
            best.value = select(wins, x, best.value)
            found.value = select(wins, builder.index(index).to(I32), found.value)
        return found.value

    def _vectors(self, builder: KernelBuilder, row: Index) -> Iterator[tuple[Value, Value, int]]:
        """Yields a row's elements, their indices, and how many lanes hold them."""
        lanes = lanes_along(builder, self.x)
        offsets = builder.constant(I32.of(lanes), tuple(range(lanes)))
        for start, count in builder.sweep(0, builder.size(self.x.shape[2]), lanes):
            x = self._load(builder, self.x, [row, 0, start], ChannelBlock(0, count, lanes))
            yield x, offsets + builder.index(start).to(I32), count

    def _packed(self, builder: KernelBuilder, row: Index) -> Value:
        """Packs each index into the low bits of its value, where it breaks ties."""
        flip = _INDEX_MASK if self.fold is ReduceOp.MAX else 0
        best = builder.variable(self.fold.identity(builder, I32.of(lanes_along(builder, self.x))))
        for x, indices, count in self._vectors(builder, row):
            keys = self.fold.masked((x << _INDEX_BITS) | (indices ^ flip), count)
            best.value = self.fold.combine(best.value, keys)
        return (self.fold.across_lanes(best.value) & _INDEX_MASK) ^ flip

    def _in_two_passes(self, builder: KernelBuilder, row: Index) -> Value:
        """Finds the extreme, and then the first place that has it."""
        lanes = lanes_along(builder, self.x)
        worst = self.fold.identity(builder, loaded_type(self.x).of(lanes))
        best = builder.variable(worst)
        keep = maximum if self.fold is ReduceOp.MAX else minimum
        for x, _, count in self._vectors(builder, row):
            best.value = keep(best.value, self.fold.masked(x, count))
        extreme = self.fold.across_lanes(best.value)
        found = builder.variable(ReduceOp.MIN.identity(builder, I32.of(lanes)))
        for x, indices, count in self._vectors(builder, row):
            places = select(keep(worst, x).equals(extreme), indices, found.value)
            found.value = minimum(found.value, ReduceOp.MIN.masked(places, count))
        return ReduceOp.MIN.across_lanes(found.value)
