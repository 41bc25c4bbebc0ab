"""Computes softmax(Q Kᵀ) V block by block with an online softmax, as FlashAttention does.

Only one block's scores are ever stored, so they stay in cache. Keys that a causal mask or a sliding
window hides from a whole block of queries are never read. Threads share out the heads and the
blocks of queries. A decoding step has too few of those, so there they share out ranges of keys, as
in Flash-Decoding, and `MergeKeyBlocks` finishes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

from roundel.ir import Dim, dims
from roundel.kernels.arithmetic import scalar_splines
from roundel.kernels.attention.blocks import (
    FEW_QUERIES,
    KEY_BLOCK,
    KeyBlock,
    QueryBlock,
    lane_numbers,
    round_up,
)
from roundel.kernels.attention.online_softmax import (
    LEAST_FLOAT,
    OnlineSoftmax,
    PartialResult,
    exp_of_difference,
    query_vectors,
    reduce_lanes,
)
from roundel.kernels.attention.products import Exponentials, PackedKeys, Products
from roundel.kernels.attention.visibility import KeyLimits
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, Index, Pointer, Value, maximum, minimum, select
from roundel.lang.targets import Isa


def _one_if_few(queries: Dim) -> Dim:
    """Returns 1 for a decoding step and otherwise 0, as a dimension that may be symbolic."""
    return dims.is_negative(queries - FEW_QUERIES - 1)


@dataclass(frozen=True)
class KeySplit:
    """Divides a head's keys among threads, whenever there are few queries."""

    ranges: int
    #: [*head, block of keys, ...]
    results: PartialResult


@dataclass(frozen=True)
class FlashAttention(Kernel):
    """Grouped-query attention. Its rows are the key heads' blocks of queries, or ranges of keys."""

    products: Products
    key_count: Dim
    #: Turns each query-key product into its score, by scaling or masking it.
    score_epilogue: Epilogue
    limits: KeyLimits
    softmax: OnlineSoftmax
    #: Scratch: [query, lane] for maxima and sums that are yet to be reduced, and [query].
    lane_results: View
    block_maxima: View
    split: KeySplit | None

    @property
    def _query_count(self) -> Dim:
        return dims.product(self.softmax.output.shape[-3:-1])

    @property
    def _block_length(self) -> int:
        return require_static(self.products.scores.shape[0])

    @property
    def _row_shape(self) -> tuple[Dim, ...]:
        parts = dims.ceil_div(self._query_count, self._block_length)
        if self.split:
            parts += _one_if_few(self._query_count) * (self.split.ranges - 1)
        return *self.softmax.output.shape[:-3], parts

    @property
    def rows(self) -> Dim:
        return dims.product(self._row_shape)

    def emit(self, builder: KernelBuilder) -> None:
        packed = PackedKeys(*(builder.variable(builder.index(-1)) for _ in PackedKeys._fields))
        with builder.loop(builder.start, builder.stop) as row:
            *head, part = builder.unravel(row, self._row_shape)
            if self.split:
                self._emit_block_or_range(builder, head, part, packed, self.split)
            else:
                self._emit_block(self._query_block(builder, head, part), packed)

    def _emit_block(self, queries: QueryBlock, packed: PackedKeys) -> None:
        key_count = queries.builder.size(self.key_count)
        start, end = queries.visible_keys(self.limits, key_count)
        for keys in self._key_blocks(queries, start, end, end):
            self._attend(queries, keys, packed)
        self.softmax.finish(queries, key_count)

    def _emit_block_or_range(
        self,
        builder: KernelBuilder,
        head: list[Index],
        part: Index,
        packed: PackedKeys,
        split: KeySplit,
    ) -> None:
        """`part` numbers a range of keys if this run has few queries, or else a block of them."""
        key_count = builder.size(self.key_count)
        is_split = builder.index(builder.size(self._query_count)) <= FEW_QUERIES
        queries = self._query_block(builder, head, select(is_split, 0, builder.index(part)))
        start, end = queries.visible_keys(self.limits, key_count)
        blocks = builder.index(maximum(end - start, 0) + (KEY_BLOCK - 1)) // KEY_BLOCK
        own_start, own_stop = (
            blocks * (part + n) // split.ranges * KEY_BLOCK + start for n in range(2)
        )
        start, stop = select(is_split, own_start, start), select(is_split, own_stop, end)
        for keys in self._key_blocks(queries, start, stop, end):
            self._attend(queries, keys, packed)
            with builder.when(is_split):
                place = [*head, keys.start // KEY_BLOCK]
                self.softmax.save(builder, queries.length, split.results, place)
                self.softmax.reset(builder, queries.length)
        with builder.when(builder.index(builder.size(self._query_count)) > FEW_QUERIES):
            self.softmax.finish(queries, key_count)

    def _key_blocks(
        self, queries: QueryBlock, start: Index, stop: Index, end: Index
    ) -> Iterator[KeyBlock]:
        """Prepares the queries, and yields inside a loop the blocks that start before `stop`."""
        builder = queries.builder
        self.products.stage_queries(queries)
        self.softmax.reset(builder, queries.length)
        with builder.loop(start, stop, KEY_BLOCK) as first:
            length = minimum(end - first, KEY_BLOCK)
            yield KeyBlock(first, length, round_up(length, self.products.key_multiple(builder.isa)))

    def _query_block(self, builder: KernelBuilder, head: list[Index], number: Index) -> QueryBlock:
        total, most = builder.size(self._query_count), self._block_length
        shape = self.softmax.output.shape[-3:-1]
        if isinstance(total, int) and total <= most:
            return QueryBlock(builder, head, shape, 0, total)
        is_whole = most == 1 or (isinstance(total, int) and total % most == 0)
        length = most if is_whole and not self.split else minimum(total - number * most, most)
        return QueryBlock(builder, head, shape, number * most, length)

    def _attend(self, queries: QueryBlock, keys: KeyBlock, packed: PackedKeys) -> None:
        """Merges the attention to one block of keys into the running result."""
        builder, lanes = queries.builder, queries.builder.isa.lanes
        self.products.multiply_keys(queries, keys, packed)
        with queries.each() as (number, position):
            scores = builder.pointer(self.products.scores, [number])
            if self.score_epilogue.expression is not RESULT:
                self._scale_and_mask(builder, scores, position, keys)
            self._mask_hidden_keys(builder, scores, position, keys)
            greatest = builder.variable(builder.constant(F32.of(lanes), LEAST_FLOAT))
            with builder.loop(0, keys.padded, lanes) as start:
                greatest.value = maximum(greatest.value, (scores + start).load(lanes))
            builder.pointer(self.lane_results, [number]).store(greatest.value)
        for first, count in query_vectors(builder, self.block_maxima, queries.length):
            maxima = reduce_lanes(builder, self.lane_results, first, count, maximum)
            builder.pointer(self.block_maxima, [first]).store(maxima)
        with builder.loop(0, queries.length) as number:
            self.products.store_exponentials(
                builder, number, self._exponentials(builder, number, keys)
            )
        for first, count in query_vectors(builder, self.block_maxima, queries.length):
            sums = reduce_lanes(builder, self.lane_results, first, count, ReduceOp.SUM.combine)
            maxima = builder.pointer(self.block_maxima, [first]).load(count)
            self.softmax.merge_sums(builder, first, maxima, sums)
        self.products.multiply_values(queries, keys, self.softmax)

    def _scale_and_mask(
        self, builder: KernelBuilder, scores: Pointer, position: list[Index], keys: KeyBlock
    ) -> None:
        lanes = builder.isa.lanes
        for start, count in builder.sweep(0, keys.length, lanes, min(lanes, 4)):
            place, block = scores + start, ChannelBlock(0, count, lanes)
            writer = EpilogueWriter(builder, self.score_epilogue, [*position, keys.start + start])
            place.store(writer.evaluate(OutputVector((), block, place.load(count, lanes))), count)

    def _mask_hidden_keys(
        self, builder: KernelBuilder, scores: Pointer, position: list[Index], keys: KeyBlock
    ) -> None:
        """Gives -inf to the keys outside a query's limits, and to those that pad the block."""
        lanes = builder.isa.lanes
        limits = self.limits.of_query(builder, position, builder.size(self.key_count))
        first, end = (minimum(maximum(limit - keys.start, 0), keys.padded) for limit in limits)
        if self.limits.first:
            with builder.loop(0, first, lanes) as start:
                is_visible = lane_numbers(builder, start) >= builder.index(first).to(I32)
                (scores + start).store(select(is_visible, (scores + start).load(lanes), -inf))
        with builder.loop(end // lanes * lanes, keys.padded, lanes) as start:
            is_visible = lane_numbers(builder, start) < builder.index(end).to(I32)
            (scores + start).store(select(is_visible, (scores + start).load(lanes), -inf))

    def _exponentials(self, builder: KernelBuilder, query: Index, keys: KeyBlock) -> Exponentials:
        """Yields exp(score - the block's maximum), and leaves the sums in `lane_results`."""
        lanes, scores = builder.isa.lanes, builder.pointer(self.products.scores, [query])
        greatest = builder.pointer(self.block_maxima, [query]).load().splat(lanes)
        total = builder.variable(builder.constant(F32.of(lanes), 0))
        with builder.loop(0, keys.padded, lanes) as start:
            difference = (scores + start).load(lanes) - greatest
            vector = self._exponential(builder.isa, difference)
            total.value += vector
            yield start, vector
        builder.pointer(self.lane_results, [query]).store(total.value)

    def _exponential(self, isa: Isa, difference: Value) -> Value:
        beta = self.softmax.beta
        by_polynomial = partial(exp_of_difference, difference, beta, self.products.exp_degree)
        if scalar_splines.uses_splines(isa, difference):
            return scalar_splines.exp_of_negative(isa, difference * beta, by_polynomial)
        return by_polynomial()


@dataclass(frozen=True)
class MergeKeyBlocks(Kernel):
    """Finishes attention whose keys were split. Its rows are the key heads.

    It merges block by block, in the order and so with the roundings of a single thread.
    """

    results: PartialResult
    key_count: Dim
    limits: KeyLimits
    softmax: OnlineSoftmax

    @property
    def rows(self) -> Dim:
        *head, group, tokens, _ = self.softmax.output.shape
        return dims.product(head) * _one_if_few(group * tokens)

    def emit(self, builder: KernelBuilder) -> None:
        shape, key_count = self.softmax.output.shape, builder.size(self.key_count)
        with builder.loop(builder.start, builder.stop) as row:
            head, total = builder.unravel(row, shape[:-3]), builder.size(shape[-3] * shape[-2])
            queries = QueryBlock(builder, head, shape[-3:-1], 0, total)
            self.softmax.reset(builder, total)
            with builder.loop(*queries.visible_keys(self.limits, key_count), KEY_BLOCK) as first:
                self.softmax.merge_saved(builder, total, self.results, [*head, first // KEY_BLOCK])
            self.softmax.finish(queries, key_count)
