"""Copies between strided views, which covers transposes, slices, pads, concatenation and fills.

Contiguous runs are copied by vectors, transposes by register tiles, and narrow rows by shuffles.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from roundel.ir import Array, Dim
from roundel.ir.dims import always_at_most, is_static, size_hint, terms_of
from roundel.kernels.arithmetic.casts import to_bfloat16
from roundel.kernels.epilogue import contiguous_runs
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.ragged_rows import as_ragged_rows, row_length, sweep_row
from roundel.kernels.view import UNSIGNED_OFFSET, View, merge_axes, require_static
from roundel.lang import U16, Index, Pointer, Value, concatenate
from roundel.lang.shuffles import pick_lanes, transposed
from roundel.lang.targets import Isa, Target
from roundel.lang.types import lanes_for

_UNROLLED_VECTORS = 4
#: Shuffles of more bytes or words than this take several instructions on most CPUs.
_MAX_SHUFFLED_LANES = 16
#: The longest rows that are worth shuffling.
_MAX_NARROW_WIDTH = 8
#: So much stays in the L2 cache.
_CACHED_BYTES = 256 << 10
_SHORT_RUN_BYTES, _UNROLLED_RUNS = 32, 8


def _as_stored_in(destination: Pointer, value: Value) -> Value:
    """Converts a value to the destination's storage type.

    Between types of one size this flips the sign bit, widening keeps the value, and floats that go
    to uint16 become bfloat16.
    """
    if value.type.is_float and destination.element == U16:
        return to_bfloat16(value).to(U16)
    is_same_kind = value.type.scalar == destination.element or destination.element.is_float
    if is_same_kind or value.type.bits < destination.element.bits:
        return value.to(destination.element)
    return (value ^ UNSIGNED_OFFSET).bitcast(destination.element)


def copy_run(
    builder: KernelBuilder, destination: Pointer, source: Pointer | Value, length: Index
) -> None:
    """Copies contiguous elements, like memcpy, or fills them with one value."""
    lanes = builder.isa.lanes_of(destination.element)
    for start, span, limit in sweep_row(builder, length, lanes, _UNROLLED_VECTORS):
        into = destination + start
        origin = source + start if isinstance(source, Pointer) else source
        for offset in range(0, span, lanes):
            count = min(lanes, span - offset)
            if isinstance(origin, Pointer):
                value = (origin + offset).load(count, limit=limit)
            else:
                value = origin.splat(lanes_for(count))
            (into + offset).store(_as_stored_in(destination, value), count, limit)


@dataclass(frozen=True)
class Copy(Kernel):
    """Copies one view to another of the same shape. Its rows are the first axis."""

    source: View
    destination: View
    #: The elements in all, if the last row may be short.
    ragged_length: Dim | None = None

    @classmethod
    def of(cls, source: View, destination: View) -> "Copy":
        views, length = as_ragged_rows([source.broadcast(destination.shape), destination])
        return cls(views[0], views[1], length)

    @classmethod
    def filling(cls, destination: View, value: float) -> "Copy":
        return cls.of(View.constant(np.array(value, destination.dtype.numpy)), destination)

    @property
    def rows(self) -> Dim:
        return self.destination.shape[0]

    @property
    def grain(self) -> int:
        """A transpose that reads along the rows needs a whole tile of them."""
        return (
            _MAX_SHUFFLED_LANES if self._is_large_transpose and self.source.strides[0] == 1 else 1
        )

    @property
    def hoists_addresses(self) -> bool:
        """A transpose gains by it, but shuffles of narrow rows do not."""
        return self.source.strides[-1] not in (0, 1)

    def emit(self, builder: KernelBuilder) -> None:
        *outer, width = self.destination.shape
        read_strides, write_strides = self.source.strides, self.destination.strides
        if (axis := self._axis_to_shuffle(builder.isa)) is not None:
            _shuffle_rows(builder, [self.source], self.destination, axis)
        elif self._has_short_runs and builder.target.has_fast_vectors:
            self._copy_short_runs(builder)
        elif write_strides[-1] == 1 and read_strides[-1] in (0, 1):
            with builder.nest(outer, ranged=True) as position:
                source = builder.pointer(self.source, position)
                destination = builder.pointer(self.destination, position)
                copy_run(
                    builder,
                    destination,
                    source if read_strides[-1] else source.load(),
                    row_length(builder, position[-1], width, self.ragged_length),
                )
        elif write_strides[-1] == 1 and 1 in read_strides and builder.isa.lanes > 1:
            self._transpose(builder, read_strides.index(1))
        else:
            with builder.nest(self.destination.shape, ranged=True) as position:
                destination = builder.pointer(self.destination, position)
                value = builder.pointer(self.source, position).load()
                destination.store(_as_stored_in(destination, value))

    @property
    def _has_short_runs(self) -> bool:
        source, destination, width = self.source, self.destination, self.source.shape[-1]
        is_contiguous = source.strides[-1] == destination.strides[-1] == 1
        return (
            is_contiguous
            and isinstance(width, int)
            and 0 < width * source.element.bytes < _SHORT_RUN_BYTES
        )

    def _copy_short_runs(self, builder: KernelBuilder) -> None:
        """Copies each run, such as an RGB pixel, by overlapping moves in place of masked ones."""
        *outer, runs, _ = self.destination.shape
        width = require_static(self.destination.shape[-1])
        read_step, write_step = self.source.strides[-2], self.destination.strides[-2]
        # A move may be too long where the next run lies beyond it, and overwrites the surplus.
        may_overrun = write_step == width and always_at_most(lanes_for(width), read_step)
        piece = 1 << (width.bit_length() - 1)
        exact, overrunning = {(0, piece), (width - piece, piece)}, {(0, lanes_for(width))}
        span = (0, builder.size(runs)) if outer else (builder.start, builder.stop)
        with builder.nest(outer, ranged=bool(outer)) as position:
            for first, count in builder.sweep(*span, _UNROLLED_RUNS):
                read, written = (
                    builder.offsets_from(builder.pointer(view, [*position, first]))
                    for view in (self.source, self.destination)
                )
                for n in range(count):
                    moves = overrunning if may_overrun and n + 1 < count else exact
                    for start, size in sorted(moves):
                        into = written(n * write_step + start)
                        into.store(_as_stored_in(into, read(n * read_step + start).load(size)))

    @property
    def _is_large_transpose(self) -> bool:
        """Whether it transposes more than the cache holds, which shuffles would fetch per plane."""
        return (
            1 in self.source.strides[:-1] and size_hint(self.source.size_in_bytes) > _CACHED_BYTES
        )

    def _axis_to_shuffle(self, isa: Isa) -> int | None:
        """Finds an axis whose entries are narrow and close together in the source, if any.

        That covers reversals, small strides, short repeats and blocks of a few channels.
        """
        source, destination = self.source, self.destination
        lanes = _shuffled_lanes(isa, destination)
        width, run = 1, 1
        for axis in reversed(range(destination.rank)):
            length, step = source.shape[axis], source.strides[axis]
            if destination.strides[axis] != width or not isinstance(step, int):
                return None
            if not isinstance(length, int) or length * width > min(lanes // 2, _MAX_NARROW_WIDTH):
                break
            width *= length
            # An innermost axis that is contiguous or repeated could be copied as one run instead.
            if run == 1 and width == length and step in (0, 1):
                run = length
        else:
            return None
        if lanes == 1 or (width == 1 and step in (0, 1)):
            return None
        if width == 1 and self._is_large_transpose:
            return None
        loads = len(_covering_loads(_offsets(source, axis, lanes), lanes))
        return axis if loads <= min(4 * width, lanes * width // run // 2) else None

    def _transpose(self, builder: KernelBuilder, axis: int) -> None:
        """Reads along `axis` and writes along the last one, a tile of a few vectors at a time."""
        shape = self.destination.shape
        lanes = self._tile_lanes(builder, axis)
        tile_elements = _UNROLLED_VECTORS * lanes
        side = 1 << ((tile_elements.bit_length() - 1) // 2)
        height, width = (dim if isinstance(dim, int) else lanes for dim in (shape[axis], shape[-1]))
        tile_width = min(width, lanes, tile_elements // lanes_for(min(height, side)))
        tile_height = min(height, lanes, tile_elements // lanes_for(tile_width))
        heights, widths = [tile_height], [tile_width]
        if self.source.element.bits == 32 and 2 * min(height, width) > lanes > _UNROLLED_VECTORS:
            heights, widths = [lanes, _UNROLLED_VECTORS], [lanes, _UNROLLED_VECTORS]
        others = [1 if number == axis else dim for number, dim in enumerate(shape[:-1])]
        span = (builder.start, builder.stop) if axis == 0 else (0, builder.size(shape[axis]))
        with builder.nest(others, ranged=axis != 0) as position:
            for row, height in builder.sweep(*span, *heights):
                position[axis] = row
                for column, width in builder.sweep(0, builder.size(shape[-1]), *widths):
                    is_large = height * width > tile_elements
                    transpose = self._transpose_square if is_large else self._permute_tile
                    transpose(builder, [*position, column], axis, height, width)

    def _tile_lanes(self, builder: KernelBuilder, axis: int) -> int:
        """Bytes in rows of odd length need general shuffles, which are fast only in 128 bits."""
        sides = self.source.shape[axis], self.source.shape[-1]
        is_odd = any(
            isinstance(side, int) and side < _MAX_NARROW_WIDTH and side != lanes_for(side)
            for side in sides
        )
        if is_odd and self.source.element.bits == 8:
            return _shuffled_lanes(builder.isa, self.source)
        return builder.isa.lanes_of(self.source.element)

    def _transpose_square(
        self, builder: KernelBuilder, origin: Sequence[Index], axis: int, height: int, width: int
    ) -> None:
        """Transposes as many vectors as they have lanes, so that whole cache lines move."""
        lanes = builder.isa.lanes
        source, destination = (builder.pointer(v, origin) for v in (self.source, self.destination))
        read, written = builder.offsets_from(source), builder.offsets_from(destination)
        columns = [read(n * self.source.strides[-1]).load(height, lanes) for n in range(width)]
        rows = transposed(columns + columns[-1:] * (lanes - width))
        for n, row in enumerate(rows[:height]):
            written(n * self.destination.strides[axis]).store(
                _as_stored_in(destination, row), width
            )

    def _permute_tile(
        self, builder: KernelBuilder, origin: Sequence[Index], axis: int, height: int, width: int
    ) -> None:
        lanes = self._tile_lanes(builder, axis)
        source, destination = (builder.pointer(v, origin) for v in (self.source, self.destination))
        column_step, row_step = self.source.strides[-1], self.destination.strides[axis]
        cells = [
            (i + j * column_step, j + i * row_step) for i, j in product(range(height), range(width))
        ]
        loads = _vector_runs({read for read, _ in cells}, lanes)
        size = lanes_for(max(map(len, loads)))
        parts = [(source + builder.size(run[0])).load(len(run), size) for run in loads]
        # As few vectors as hold the tile, and none wider than the target's.
        per_vector = min(lanes // size, lanes_for(len(parts)))
        vectors = [
            _as_stored_in(destination, concatenate(parts[first : first + per_vector])).resized(
                size * per_vector
            )
            for first in range(0, len(parts), per_vector)
        ]
        lane_of = {read: n * size + i for n, run in enumerate(loads) for i, read in enumerate(run)}
        read_for = {written: read for read, written in cells}
        for run in _vector_runs(read_for, lanes):
            picks = [lane_of[read_for[offset]] for offset in run]
            _store_picks(destination + builder.size(run[0]), vectors, picks)


def _store_picks(destination: Pointer, vectors: Sequence[Value], picks: Sequence[int]) -> None:
    spare = [None] * (lanes_for(len(picks)) - len(picks))
    destination.store(pick_lanes(vectors, [*picks, *spare]), len(picks))


def _vector_runs(unordered: Iterable[Dim], lanes: int) -> list[list[Dim]]:
    """Sorts offsets into contiguous runs, none longer than a vector."""

    def symbols_then_number(offset: Dim) -> tuple[object, ...]:
        terms = terms_of(offset)
        return [term for term in terms if term[0]], dict(terms).get((), 0)

    offsets = sorted(unordered, key=symbols_then_number)
    return [
        [offsets[number] for number in run[first : first + lanes]]
        for run in contiguous_runs((offset, 1) for offset in offsets)
        for first in range(0, len(run), lanes)
    ]


def dense_copy(view: View) -> tuple[View, list[Kernel]]:
    """Returns row-major scratch for a view's elements, and the kernels that fill it."""
    scratch = View.scratch(view.dtype, view.shape)
    return scratch, [] if 0 in view.shape else [Copy.of(view, scratch)]


@dataclass(frozen=True)
class ShiftedCopy(Kernel):
    """A copy whose source or destination is offset by an element count read at run time."""

    copy: Copy
    shifted: View
    distance: View

    @property
    def rows(self) -> Dim:
        return self.copy.rows

    def emit(self, builder: KernelBuilder) -> None:
        builder.advance(self.shifted, builder.pointer(self.distance).load())
        self.copy.emit(builder)


@dataclass(frozen=True)
class Interleave(Kernel):
    """Concatenates narrow sources in one pass, with full vector stores instead of strided ones."""

    sources: tuple[View, ...]
    destination: View
    #: The last of the axes that all the views share.
    axis: int

    @classmethod
    def of(
        cls, sources: Sequence[View], destination: View, joined_axis: int, target: Target
    ) -> "Interleave | None":
        """Returns None unless the rows are narrow enough to shuffle."""
        views = (*sources, destination)
        inner = [(view.shape[joined_axis:], view.strides[joined_axis:]) for view in views]
        shared = destination.shape[:joined_axis]
        outer = merge_axes([view.restrided(shared, view.strides[:joined_axis]) for view in views])
        numbers = [view.strides[-1:] for view in outer] + [part for both in inner for part in both]
        if not outer[0].rank or not all(map(is_static, numbers)):
            return None
        width = prod(map(require_static, inner[-1][0]))
        if not 1 < width <= min(_shuffled_lanes(target.isa, destination), _MAX_NARROW_WIDTH):
            return None
        *merged, whole = (
            view.restrided((*view.shape, *shape), (*view.strides, *strides))
            for view, (shape, strides) in zip(outer, inner, strict=True)
        )
        return cls(tuple(merged), whole, outer[0].rank - 1)

    @property
    def rows(self) -> Dim:
        return self.destination.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        _shuffle_rows(builder, self.sources, self.destination, self.axis)


def _shuffled_lanes(isa: Isa, view: View) -> int:
    return min(isa.lanes_of(view.element), _MAX_SHUFFLED_LANES)


def _offsets(view: View, axis: int, count: int) -> Array:
    """Returns the element offsets of `count` entries of an axis, as [entry, element]."""
    positions = np.indices([count, *map(require_static, view.shape[axis + 1 :])])
    return np.tensordot(list(map(require_static, view.strides[axis:])), positions, 1).reshape(
        count, -1
    )


def _covering_loads(offsets: Array, lanes: int) -> list[range]:
    """Returns the fewest vector loads that cover the offsets without leaving their range."""
    loads: list[range] = []
    distinct = np.unique(offsets).tolist()
    for offset in distinct:
        if not loads or offset >= loads[-1].stop:
            # The last is moved back, since a whole vector is cheaper to load than part of one.
            stop = min(offset + lanes, distinct[-1] + 1)
            loads.append(range(max(stop - lanes, distinct[0]), stop))
    return loads


def _shuffle_rows(
    builder: KernelBuilder, sources: Sequence[View], destination: View, axis: int
) -> None:
    """Copies a vector's worth of entries of `axis` at a time, with the sources side by side."""
    lanes = _shuffled_lanes(builder.isa, destination)
    span = (0, builder.size(destination.shape[axis])) if axis else (builder.start, builder.stop)
    with builder.nest(destination.shape[:axis], ranged=axis > 0) as position:
        for entry, count in builder.sweep(*span, lanes):
            into = builder.pointer(destination, [*position, entry])
            vectors: list[Value] = []
            picks = []
            for source in sources:
                origin = builder.pointer(source, [*position, entry])
                offsets = _offsets(source, axis, count)
                picks.append(np.zeros_like(offsets))
                for load in _covering_loads(offsets, lanes):
                    lane = len(vectors) * lanes + offsets - load.start
                    picks[-1] = np.where(offsets >= load.start, lane, picks[-1])
                    loaded = (origin + load.start).load(len(load))
                    vectors.append(_as_stored_in(into, loaded).resized(lanes))
            written = _offsets(destination, axis, count).ravel().tolist()
            pick_for = dict(zip(written, np.hstack(picks).ravel().tolist(), strict=True))
            for run in _vector_runs(written, lanes):
                _store_picks(into + builder.size(run[0]), vectors, [pick_for[n] for n in run])
