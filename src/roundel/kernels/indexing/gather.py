"""Implements gather and scatter. A pass of its own first checks and flattens the indices."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim, DType
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, U64, Index, Pointer, Value, maximum, minimum, select

#: How many short slices one iteration of the loop copies.
_UNROLLED = 4


@dataclass(frozen=True)
class Coordinate:
    """One entry of a tuple of indices, and the axis that it points into."""

    entry: int
    axis: int
    length: Dim
    stride: Dim
    #: How many entries of the axis are taken from the index on.
    extent: Dim = 1
    #: Whether a negative index counts from the end.
    wraps: bool = False
    #: Whether an index out of range is moved into it, and is no fault.
    clamps: bool = False

    def checked(self, builder: KernelBuilder, raw_index: Value) -> Value:
        length = builder.index(builder.size(self.length)).to(I64)
        last = length - builder.index(builder.size(self.extent)).to(I64)
        index = select(raw_index < 0, raw_index + length, raw_index) if self.wraps else raw_index
        if self.clamps:
            return maximum(minimum(index, last), 0)
        # As an unsigned number, a negative index is too great.
        with builder.when(index.bitcast(U64) >= (last + 1).bitcast(U64)):
            builder.fail(raw_index, self.axis, length)
        return index


@dataclass(frozen=True)
class FlattenIndices(Kernel):
    """Sums each tuple's indices times their strides. Fails with an index, its axis and length."""

    #: [tuple, entry]
    indices: View
    coordinates: tuple[Coordinate, ...]
    #: [tuple]
    flat_indices: View

    @property
    def rows(self) -> Dim:
        return self.flat_indices.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop) as row:
            flat_index = builder.index(0)
            for coordinate in self.coordinates:
                raw_index = builder.pointer(self.indices, [row, coordinate.entry]).load().to(I64)
                index = coordinate.checked(builder, raw_index).to(INDEX)
                flat_index += index * builder.size(coordinate.stride)
            builder.pointer(self.flat_indices, [row]).store(
                flat_index.to(self.flat_indices.element)
            )


@dataclass(frozen=True)
class Gather(Kernel):
    """Copies the slice at each flat index, which has been checked already."""

    #: [batch, outer, flat index, slice]
    params: View
    #: [batch, pick]
    flat_indices: View
    #: [batch, outer, pick, slice]
    output: View

    @property
    def _is_flat(self) -> bool:
        return self.output.shape[:2] == (1, 1)

    @property
    def rows(self) -> Dim:
        batches, outer, picks, _ = self.output.shape
        return picks if self._is_flat else batches * outer

    def _positions(self, builder: KernelBuilder, unroll: int) -> Iterator[list[Index]]:
        def picks(leading: list[Index], start: Index, stop: Index) -> Iterator[list[Index]]:
            for first, count in builder.sweep(start, stop, unroll):
                yield from ([*leading, first + n] for n in range(count))

        if self._is_flat:
            yield from picks([0, 0], builder.start, builder.stop)
            return
        with builder.loop(builder.start, builder.stop) as row:
            leading = builder.unravel(row, self.output.shape[:2])
            yield from picks(leading, 0, builder.size(self.output.shape[2]))

    def emit(self, builder: KernelBuilder) -> None:
        width = self.output.shape[3]
        is_short = isinstance(width, int) and width < builder.isa.lanes
        for batch, outer, pick in self._positions(builder, _UNROLLED if is_short else 1):
            flat_index = builder.pointer(self.flat_indices, [batch, pick]).load().to(INDEX)
            source = builder.pointer(self.params, [batch, outer, flat_index])
            destination = builder.pointer(self.output, [batch, outer, pick])
            copy_run(builder, destination, source, builder.size(width))


@dataclass(frozen=True)
class GatherByCoordinates(Kernel):
    """Checks and gathers in one pass, with a view for each coordinate. Fails with an index."""

    params: View
    entries: tuple[View, ...]
    coordinates: tuple[Coordinate, ...]
    #: The first element of each slice. It has the shape of the entries.
    output: View
    width: Dim

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        *outer, length = self.output.shape
        width = builder.size(self.width)

        def moved(source: Pointer, position: list[Index], *, varying: bool) -> Pointer:
            for entry, coordinate in zip(self.entries, self.coordinates, strict=True):
                if (entry.strides[-1] != 0) == varying:
                    raw_index = builder.pointer(entry, position).load().to(I64)
                    index = coordinate.checked(builder, raw_index).to(INDEX)
                    source += index * builder.size(coordinate.stride)
            return source

        # Where nothing is moved, no index is at fault.
        moves = builder.index(builder.size(self.width * length)) > 0
        with builder.when(moves), builder.nest(outer, ranged=True) as row:
            first = moved(builder.pointer(self.params), row, varying=False)
            for start, count in builder.sweep(0, builder.size(length), _UNROLLED):
                for position in ([*row, start + n] for n in range(count)):
                    source = moved(first, position, varying=True)
                    copy_run(builder, builder.pointer(self.output, position), source, width)


@dataclass(frozen=True)
class Scatter(Kernel):
    """Writes slices in order, or combines them with the output."""

    #: [pick, slice]
    updates: View
    #: [pick]
    flat_indices: View
    #: [flat index, slice]
    output: View
    fold: ReduceOp | None

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(0, builder.size(self.flat_indices.shape[0])) as pick:
            self._place(builder, pick, builder.pointer(self.flat_indices, [pick]).load())

    def _place(self, builder: KernelBuilder, pick: Index, flat_index: Value) -> None:
        lanes = builder.isa.lanes_of(self.output.element)
        source = builder.pointer(self.updates, [pick])
        destination = builder.pointer(self.output, [flat_index.to(INDEX)])
        for column, count in builder.sweep(0, builder.size(self.output.shape[1]), lanes):
            value = (source + column).load(count)
            if self.fold:
                before = (destination + column).load(count)
                is_logical = self.output.dtype is DType.BOOL
                value = before | value if is_logical else self.fold.combine(before, value)
            (destination + column).store(value, count)


@dataclass(frozen=True)
class ScatterSegments(Scatter):
    """Like `Scatter`, for unchecked indices: it skips negative ones, and checks the rest."""

    def _place(self, builder: KernelBuilder, pick: Index, flat_index: Value) -> None:
        with builder.when(flat_index >= 0):
            rows = Coordinate(0, 0, self.output.shape[0], 1)
            super()._place(builder, pick, rows.checked(builder, flat_index.to(I64)))


@dataclass(frozen=True)
class ScatterAlongAxis(Kernel):
    """Like `Scatter`, for single elements. Fails with an index, its axis and length."""

    #: These two have one shape.
    updates: View
    indices: View
    #: The output, with a stride of 0 along the axis of the coordinate.
    output: View
    coordinate: Coordinate
    fold: ReduceOp | None

    def emit(self, builder: KernelBuilder) -> None:
        with builder.nest(self.indices.shape) as position:
            raw_index = builder.pointer(self.indices, position).load().to(I64)
            index = self.coordinate.checked(builder, raw_index).to(INDEX)
            offset = index * builder.size(self.coordinate.stride)
            place = builder.pointer(self.output, position) + offset
            value = builder.pointer(self.updates, position).load()
            place.store(self.fold.combine(place.load(), value) if self.fold else value)


@dataclass(frozen=True)
class ScatterOneHot(Kernel):
    """Writes a one-hot encoding's "on" value at each index that is in range."""

    #: [outer, inner]
    indices: View
    value: View
    #: [outer, index, inner]
    output: View

    @property
    def rows(self) -> Dim:
        return self.indices.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        value = builder.pointer(self.value).load()
        depth = builder.index(builder.size(self.output.shape[1])).to(I64)
        with builder.nest(self.indices.shape, ranged=True) as (outer, inner):
            index = builder.pointer(self.indices, [outer, inner]).load().to(I64)
            with builder.when((index >= 0) & (index < depth)):
                builder.pointer(self.output, [outer, index.to(INDEX), inner]).store(value)
