"""Computes attention's two matrix products for a block of queries and a block of keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from roundel.kernels.attention.blocks import FEW_QUERIES, KeyBlock, QueryBlock
from roundel.kernels.attention.microkernel import Columns, multiply_tile, register_tile, row_tiles
from roundel.kernels.attention.online_softmax import PRECISE_DEGREE, OnlineSoftmax
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, Index, Pointer, Value, Variable, minimum
from roundel.lang.shuffles import transposed
from roundel.lang.targets import Isa

#: Yields, inside a loop, the start of each vector of one query's exponentials, and the vector.
Exponentials = Iterator[tuple[Index, Value]]
_PREFETCH_KEYS = 32


class PackedKeys(NamedTuple):
    """Which keys a thread has transposed, so that further blocks of queries reuse them."""

    head: Variable
    start: Variable
    end: Variable


@dataclass(frozen=True)
class Products:
    """The part of flash attention that depends on the operands' type."""

    #: [*head, query head of the group, token, depth]
    queries: View
    #: Scratch: the block's queries as the microkernel reads them, [query, depth].
    staged_queries: View
    #: Scratch: [query, key of the block]
    scores: View

    #: The degree of the polynomial for the exponential.
    exp_degree: ClassVar[int]

    @property
    def depth(self) -> int:
        return require_static(self.queries.shape[-1])

    def key_multiple(self, isa: Isa) -> int:
        """Returns the number of keys to a multiple of which a block is padded."""
        return isa.lanes

    def stage_queries(self, queries: QueryBlock) -> None:
        """Fills `staged_queries`."""
        raise NotImplementedError

    def multiply_keys(self, queries: QueryBlock, keys: KeyBlock, packed: PackedKeys) -> None:
        """Sets `scores` to the products of the queries and the keys."""
        raise NotImplementedError

    def store_exponentials(
        self, builder: KernelBuilder, query: Index, exponentials: Exponentials
    ) -> None:
        """Stores one query's exponentials for `multiply_values`."""
        raise NotImplementedError

    def multiply_values(self, queries: QueryBlock, keys: KeyBlock, softmax: OnlineSoftmax) -> None:
        """Merges the values, weighted by the exponentials, into the running outputs."""
        raise NotImplementedError


def key_tiles(builder: KernelBuilder, keys: KeyBlock) -> Iterator[list[Index]]:
    """Yields, inside loops, the first key of each vector of a register tile, within the block."""
    lanes, vectors = builder.isa.lanes, register_tile(builder.isa)[1]
    for first, count in builder.sweep(0, keys.padded // lanes, vectors):
        yield [(first + n) * lanes for n in range(count)]


def value_tiles(
    builder: KernelBuilder, width: int, address: Callable[[Index], Pointer]
) -> Iterator[tuple[Index, Sequence[Columns]]]:
    """Yields, inside a loop, the first column of the values in a register tile, and its vectors."""
    lanes, vectors = builder.isa.lanes, register_tile(builder.isa)[1]
    for first, count in builder.sweep(0, width, vectors * lanes):
        starts = range(0, count, lanes)
        yield first, [Columns(address(first + n), min(lanes, count - n)) for n in starts]


@dataclass(frozen=True)
class FloatProducts(Products):
    """Reads float32 keys and values where they are, such as in a KV cache.

    Keys are transposed so that each lane holds one. The few queries of a decoding step would gain
    nothing from storing them so, and use them straight from the registers. Both ways sum in the
    same order, so a token's result does not depend on which others share its run.
    """

    #: [*head, key, depth], as are the values.
    keys: View
    values: View
    #: Scratch for one head's transposed keys, [vector of keys, depth, lane], unless none are.
    packed_keys: View | None

    exp_degree = PRECISE_DEGREE

    def stage_queries(self, queries: QueryBlock) -> None:
        builder, lanes = queries.builder, queries.builder.isa.lanes
        with queries.each() as (number, position):
            for column, count in builder.sweep(0, self.depth, lanes):
                loaded = builder.pointer(self.queries, [*position, column]).load(count, lanes)
                builder.pointer(self.staged_queries, [number, column]).store(loaded)

    def multiply_keys(self, queries: QueryBlock, keys: KeyBlock, packed: PackedKeys) -> None:
        builder = queries.builder
        total = builder.size(queries.shape[0] * queries.shape[1])
        if builder.isa.lanes == 1:
            self._multiply(queries, keys, self.keys, queries.head)
        elif self.packed_keys is None:
            self._transpose_and_multiply(queries, keys)
        elif isinstance(total, int):
            self._pack_and_multiply(queries, keys, packed, self.packed_keys)
        else:
            with builder.when(total > FEW_QUERIES):
                self._pack_and_multiply(queries, keys, packed, self.packed_keys)
            with builder.otherwise():
                self._transpose_and_multiply(queries, keys)

    def _key_rows(self, queries: QueryBlock, first: Index, end: Index) -> list[Pointer]:
        """Returns the addresses of one vector of keys. The last before `end` pads it."""
        builder = queries.builder
        start, stride = builder.pointer(self.keys, queries.head), self.keys.strides[-2]
        numbers = (minimum(first + n, end - 1) for n in range(builder.isa.lanes))
        return [start + number * builder.size(stride) for number in numbers]

    def _transpose_and_multiply(self, queries: QueryBlock, keys: KeyBlock) -> None:
        builder, lanes = queries.builder, queries.builder.isa.lanes
        ahead = builder.size(self.keys.strides[-2]) * (_PREFETCH_KEYS * F32.bytes)
        with builder.loop(0, keys.length, lanes) as first:
            rows = self._key_rows(queries, keys.start + first, keys.start + keys.length)
            with builder.loop(0, queries.length) as query:
                zeros = builder.constant(F32.of(lanes), 0)
                builder.pointer(self.scores, [query, first]).store(zeros)
            for column, count in builder.sweep(0, self.depth, lanes):
                columns = transposed([(row + column).load(count, lanes) for row in rows])
                for row in rows:
                    (row + column).prefetch(ahead)
                with builder.loop(0, queries.length) as query:
                    x = builder.pointer(self.staged_queries, [query, column])
                    scores = builder.pointer(self.scores, [query, first])
                    sums = scores.load(lanes)
                    for n, vector in enumerate(columns[:count]):
                        sums = vector.muladd((x + n).load(), sums)
                    scores.store(sums)

    def _pack_and_multiply(
        self, queries: QueryBlock, keys: KeyBlock, packed: PackedKeys, into: View
    ) -> None:
        builder, lanes = queries.builder, queries.builder.isa.lanes
        # A head is known by its keys' offset, so heads that share keys share their packing.
        head = builder.index(0)
        for index, stride in zip(queries.head, self.keys.strides, strict=False):
            head += index * builder.size(stride)
        start, end = builder.index(keys.start), builder.index(keys.start + keys.padded)
        is_apart = (start < packed.start.value) | (start > packed.end.value)
        with builder.when(head.not_equal(packed.head.value) | is_apart):
            packed.head.value, packed.start.value, packed.end.value = head, start, start
        with builder.loop(packed.end.value, end, lanes) as first:
            rows = self._key_rows(queries, first, builder.size(self.keys.shape[-2]))
            for column, count in builder.sweep(0, self.depth, lanes):
                place = builder.pointer(into, [first // lanes, column])
                columns = transposed([(row + column).load(count, lanes) for row in rows])
                for n, vector in enumerate(columns[:count]):
                    (place + n * lanes).store(vector)
            packed.end.value = builder.index(first + lanes)
        self._multiply(queries, keys, into, [])

    def _multiply(self, queries: QueryBlock, keys: KeyBlock, source: View, at: list[Index]) -> None:
        """Multiplies by the keys at a position of `source`, which are [vector of keys, depth]."""
        builder, lanes = queries.builder, queries.builder.isa.lanes
        vector_stride, stride = map(builder.size, source.strides[len(at) :][:2])
        for starts in key_tiles(builder, keys):
            first = builder.pointer(source, [*at, (keys.start + starts[0]) // lanes])
            columns = [Columns(first + n * vector_stride, lanes) for n in range(len(starts))]
            for top, height in row_tiles(builder, queries.length):
                left = builder.row_pointers(self.staged_queries, [top], height)
                tile = multiply_tile(builder, left, columns, self.depth, stride)
                for row, vectors in zip(
                    builder.row_pointers(self.scores, [top], height), tile, strict=True
                ):
                    place = row + starts[0]
                    for n, vector in enumerate(vectors):
                        (place + n * lanes).store(vector)

    def store_exponentials(
        self, builder: KernelBuilder, query: Index, exponentials: Exponentials
    ) -> None:
        for start, vector in exponentials:
            builder.pointer(self.scores, [query, start]).store(vector)

    def multiply_values(self, queries: QueryBlock, keys: KeyBlock, softmax: OnlineSoftmax) -> None:
        builder = queries.builder
        first = builder.pointer(self.values, [*queries.head, keys.start])
        stride = self.values.strides[-2]
        for column, columns in value_tiles(builder, softmax.width, lambda column: first + column):
            for top, height in row_tiles(builder, queries.length):
                left = builder.row_pointers(self.scores, [top], height)
                tile = multiply_tile(builder, left, columns, keys.length, builder.size(stride))
                for n, vectors in enumerate(tile):
                    softmax.merge_outputs(builder, top + n, column, vectors)
