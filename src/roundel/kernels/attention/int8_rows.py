"""Quantizes keys and values row by row, into the layouts that the int8 microkernel reads.

The layouts are the same for every instruction set, so a model's KV cache can be declared in them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
        room, depth = round_up(count, KEY_PANEL), require_static(depth)
        if are_keys:
            matrix = room // KEY_PANEL, round_up(depth, DOT_DEPTH) * KEY_PANEL
        else:
            matrix = room // DOT_DEPTH, depth * DOT_DEPTH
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
        words = words & ~own_byte | (codes << shift) & own_byte
        place.store(words.bitcast(I8), length * DOT_DEPTH)
