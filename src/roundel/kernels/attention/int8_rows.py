"""Quantizes keys and values row by row, into the layouts that the int8 microkernel reads.

The layouts are the same for every instruction set, so a model's KV cache can be declared in them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.kernels.attention.blocks import round_up
from roundel.kernels.attention.microkernel import DOT_DEPTH
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I8, I32, INDEX, Index, Pointer, Value, maximum, minimum
from roundel.lang.libm.float_bits import ROUNDER, magnitude_bits, rounded_integer
from roundel.ops.numerics.hybrid import INT8_PEAK, KEY_PANEL, MIN_ROW_PEAK

#: Yields, inside loops, the start of each vector of a row, its length and its value.
RowVectors = Callable[[], Iterator[tuple[Index, int, Value]]]


def _matrix(room: Dim, depth: int, are_keys: bool) -> tuple[Dim, int]:
    if are_keys:
        return room // KEY_PANEL, round_up(depth, DOT_DEPTH) * KEY_PANEL
    return room // DOT_DEPTH, depth * DOT_DEPTH


class CacheLayout(NamedTuple):
    """The codes of an `Int8Rows` as a graph declares them: [head, key, depth], transposed."""

    heads: int
    #: The most keys that the cache holds.
    room: int
    depth: int
    are_keys: bool

    @property
    def is_whole(self) -> bool:
        """Whether the keys fill their panels, and the depth its K steps."""
        return self.room % KEY_PANEL == 0 and self.depth % DOT_DEPTH == 0

    @property
    def split_shape(self) -> tuple[int, ...]:
        """[head, key, depth] with its axes divided, before they are transposed."""
        if self.are_keys:
            return self.heads, self.room // KEY_PANEL, KEY_PANEL, self.depth // DOT_DEPTH, DOT_DEPTH
        return self.heads, self.room // DOT_DEPTH, DOT_DEPTH, self.depth

    @property
    def order(self) -> tuple[int, ...]:
        """The transposition, which is its own inverse."""
        return (0, 1, 3, 2, 4) if self.are_keys else (0, 1, 3, 2)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.split_shape[axis] for axis in self.order)

    @property
    def matrix(self) -> tuple[Dim, int]:
        """One head's codes, as `Int8Rows` views them."""
        return _matrix(self.room, self.depth, self.are_keys)


@dataclass(frozen=True)
class Int8Rows:
    """Keys or values, each of which is its codes times its scale."""

    #: Keys are [*head, panel, depth / 4 * 16 * 4]: a K step has four bytes of each of 16 keys.
    #: Values are [*head, key / 4, width * 4]: a K step has a byte of each of four keys.
    codes: View
    #: [*head, 1, key], in whole panels.
    scales: View

    @classmethod
    def scratch(cls, rows: View, *, are_keys: bool) -> "Int8Rows":
        *head, count, depth = rows.shape
        room = round_up(count, KEY_PANEL)
        matrix = _matrix(room, require_static(depth), are_keys)
        codes = View.scratch(DType.INT8, (*head, *matrix))
        return cls(codes, View.scratch(DType.FLOAT32, (*head, 1, room)))

    def key(self, builder: KernelBuilder, head: Sequence[Index], key: Index) -> Pointer:
        """Returns the address of a key's first K step."""
        return builder.pointer(self.codes, [*head, key // KEY_PANEL, key % KEY_PANEL * DOT_DEPTH])

    def value(
        self, builder: KernelBuilder, head: Sequence[Index], key: Index, column: Index
    ) -> Pointer:
        """Returns the address of the K step that holds one column of a value."""
        return builder.pointer(self.codes, [*head, key // DOT_DEPTH, column * DOT_DEPTH])


def row_scale(builder: KernelBuilder, vectors: RowVectors) -> Value:
    """Returns the scale at which a row's greatest magnitude is 127, or NaN if the row has one."""
    greatest = builder.variable(builder.constant(I32.of(builder.isa.lanes), 0))
    for _, _, x in vectors():
        greatest.value = maximum(greatest.value, magnitude_bits(x))
    peak = ReduceOp.MAX.across_lanes(greatest.value).bitcast(F32)
    return maximum(peak, MIN_ROW_PEAK) * (1 / INT8_PEAK)


def quantized(x: Value, inverse_scale: Value) -> Value:
    return rounded_integer(x.muladd(inverse_scale, ROUNDER))


def row_vectors(builder: KernelBuilder, row: Pointer, depth: int) -> RowVectors:
    """Loads a row of floats, whose last vector is padded with zeros."""

    def vectors() -> Iterator[tuple[Index, int, Value]]:
        lanes = builder.isa.lanes
        for first, count in builder.sweep(0, depth, 4 * lanes):
            for start in range(0, count, lanes):
                length = min(count - start, lanes)
                yield first + start, length, (row + first + start).load(length, lanes)

    return vectors


@dataclass(frozen=True)
class QuantizeInt8Rows(Kernel):
    """Quantizes keys or values, which may join those of a KV cache. Its rows are the heads."""

    #: [*head, key, depth]
    x: View
    output: Int8Rows
    are_keys: bool
    #: Scratch for the mean over the keys, if that is subtracted first.
    mean: View | None = None
    #: The int32 position in a cache of the first key, which is clamped so that all of them fit.
    start: View | None = None

    @property
    def rows(self) -> Dim:
        return product(self.x.shape[:-2])

    def emit(self, builder: KernelBuilder) -> None:
        count, start = builder.size(self.x.shape[-2]), self._start(builder)
        with builder.loop(builder.start, builder.stop) as row:
            head = builder.unravel(row, self.x.shape[:-2])
            if self.mean:
                self._find_mean(builder, head, self.mean)
            scales = builder.pointer(self.output.scales, head) + start
            # In two loops, the reductions and divisions of several keys overlap.
            with builder.loop(0, count) as key:
                (scales + key).store(row_scale(builder, self._vectors(builder, head, key)))
            with builder.loop(0, count) as key:
                inverse = 1.0 / (scales + key).load()
                store = self._store_key if self.are_keys else self._store_value
                for column, length, x in self._vectors(builder, head, key)():
                    store(builder, head, start + key, column, length, quantized(x, inverse))

    def _start(self, builder: KernelBuilder) -> Index:
        if self.start is None:
            return 0
        last = builder.size(self.output.scales.shape[-1] - self.x.shape[-2])
        return maximum(minimum(builder.pointer(self.start).load().to(INDEX), last), 0)

    def _vectors(self, builder: KernelBuilder, head: list[Index], key: Index) -> RowVectors:
        depth = require_static(self.x.shape[-1])
        plain = row_vectors(builder, builder.pointer(self.x, [*head, key]), depth)

        def centered() -> Iterator[tuple[Index, int, Value]]:
            assert self.mean
            for column, length, x in plain():
                yield column, length, x - builder.pointer(self.mean, [column]).load(length, x.lanes)

        return centered if self.mean else plain

    def _find_mean(self, builder: KernelBuilder, head: list[Index], mean: View) -> None:
        lanes, count = builder.isa.lanes, builder.size(self.x.shape[-2])
        for first, width in builder.sweep(0, require_static(self.x.shape[-1]), 4 * lanes):
            lengths = {start: min(lanes, width - start) for start in range(0, width, lanes)}
            sums = [builder.variable(builder.constant(F32.of(lanes), 0)) for _ in lengths]
            with builder.loop(0, count) as key:
                row = builder.pointer(self.x, [*head, key, first])
                for total, (start, length) in zip(sums, lengths.items(), strict=True):
                    total.value += (row + start).load(length, lanes)
            for total, (start, length) in zip(sums, lengths.items(), strict=True):
                average = total.value / builder.index(count).to(F32)
                builder.pointer(mean, [first + start]).store(average, length)

    def _store_key(
        self,
        builder: KernelBuilder,
        head: list[Index],
        key: Index,
        column: Index,
        length: int,
        codes: Value,
    ) -> None:
        place = self.output.key(builder, head, key) + column // DOT_DEPTH * DOT_DEPTH * KEY_PANEL
        narrow = codes.to(I8)
        if codes.lanes == 1:
            (place + column % DOT_DEPTH).store(narrow)
            return
        for start in range(0, length, DOT_DEPTH):
            word = narrow.bitcast(I32).lane(start // DOT_DEPTH)
            (place + start * KEY_PANEL).store(word.bitcast(I8))

    def _store_value(
        self,
        builder: KernelBuilder,
        head: list[Index],
        key: Index,
        column: Index,
        length: int,
        codes: Value,
    ) -> None:
        place = self.output.value(builder, head, key, column)
        if codes.lanes == 1:
            (place + key % DOT_DEPTH).store(codes.to(I8))
            return
        # Each 32-bit lane holds this column of four keys, of which one is replaced.
        shift = builder.index(key % DOT_DEPTH * 8).to(I32)
        own_byte = builder.constant(I32, 0xFF) << shift
        words = place.load(length * DOT_DEPTH, codes.lanes * DOT_DEPTH).bitcast(I32)
        words = (words & ~own_byte) | ((codes << shift) & own_byte)
        place.store(words.bitcast(I8), length * DOT_DEPTH)
