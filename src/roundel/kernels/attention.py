"""Computes fused attention, softmax(Q Kᵀ) V, for a tile of a few queries at a time.

Only the tile's scores are ever stored, so they stay in cache. The softmax is the ordinary stable
one over a whole row of scores, not an online one. A head's keys are first transposed so that each
lane holds one key, and no product ends in a horizontal sum. For the few queries of a decoding step
that would cost more than it saves, so they take dot products with the keys where those are.

Keys and values are views, so a KV cache is read in place, and the part of it that a causal mask
hides is never read. This kernel does not write the cache: `compiler/patterns/in_place_update.py`
does that update.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from roundel.ir import Dim, DType
from roundel.ir.dims import always_at_most, product
from roundel.kernels.attention_mask import LastVisibleKey
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, INDEX, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.libm.exponential import exp_of_negative
from roundel.lang.shuffles import reduce_each, transposed
from roundel.lang.targets import Isa, Target

#: Up to this many queries for a head do not repay transposing its keys.
_FEW_QUERIES = 4
#: When the number of queries is dynamic, this many that are left over still make a tile.
_SMALL_TILE = 3


class _Query(NamedTuple):
    #: Its position in the views that are [*head, query head of the group, token, any].
    position: list[Index]
    scores: Pointer
    #: How many keys the causal mask leaves to it, as an int32.
    visible_keys: Value


def _register_tile(isa: Isa) -> tuple[int, int]:
    """Returns how many queries by how many vectors of accumulators fill the registers."""
    if isa.has_lane_multiply:
        return 5, 4
    return (6, 4) if isa.registers >= 32 else (6, 2) if isa.lanes > 1 else (1, 4)


@dataclass(frozen=True)
class FusedAttention(Kernel):
    """Grouped-query attention.

    Its rows are the key heads, each shared by a group of query heads.
    """

    #: [*head, query head of the group, token, depth]
    queries: View
    #: [*head, key, depth], as are the values.
    keys: View
    values: View
    #: Turns each query-key product into its score, by scaling or masking it.
    score_epilogue: Epilogue
    #: The index of the last key that each query attends to.
    causal_limit: View | None
    #: The softmax's positive scale for the scores.
    beta: float
    #: Whether a query whose probabilities are NaN, as when all its keys are masked, gives zeros.
    zeroes_nans: bool
    output: View
    #: Scratch for one head's transposed keys: [vector of keys, depth, lane].
    packed_keys: View
    #: Scratch for one tile: [query, key].
    scores: View

    @property
    def rows(self) -> Dim:
        return product(self.keys.shape[:-2])

    def emit(self, builder: KernelBuilder) -> None:
        group, tokens = self.queries.shape[-3:-1]
        tile = require_static(self.scores.shape[0])
        with builder.loop(builder.start, builder.stop) as row:
            head = builder.unravel(row, self.keys.shape[:-2])
            total = builder.size(tokens * group)
            if builder.isa.lanes > 1 and not self._reads_keys_in_place(builder, tile):
                is_optional = self._reads_keys_in_place(builder, 1)
                is_needed = builder.index(total) >= _SMALL_TILE if is_optional else None
                with nullcontext() if is_needed is None else builder.when(is_needed):
                    self._pack_keys(builder, head, self._max_visible_keys(builder, head))
            for first, count in builder.sweep(0, total, tile, min(tile, _SMALL_TILE)):
                queries = []
                for n in range(count):
                    token, member = builder.unravel(first + n, [tokens, group])
                    position, scores = [*head, member, token], builder.pointer(self.scores, [n])
                    queries.append(_Query(position, scores, self._visible_keys(builder, position)))
                self._attend(builder, head, queries)

    def _reads_keys_in_place(self, builder: KernelBuilder, tile: int) -> bool:
        """Whether a tile of this many queries takes dot products with the untransposed keys."""
        total = product(self.queries.shape[-3:-1])
        is_few = total <= _FEW_QUERIES if isinstance(total, int) else tile == 1
        return is_few and builder.isa.lanes > 1 and self.queries.strides[-1] == 1

    def _visible_keys(self, builder: KernelBuilder, position: Sequence[Index]) -> Value:
        key_count = builder.index(builder.size(self.keys.shape[-2])).to(I32)
        if self.causal_limit is None:
            return key_count
        return (
            maximum(minimum(builder.pointer(self.causal_limit, position).load(), key_count - 1), -1)
            + 1
        )

    def _least_keys(self, builder: KernelBuilder) -> Value:
        """Returns how many keys are read even if all are masked: one, if there are any."""
        count = self.keys.shape[-2]
        if always_at_most(1, count):
            return builder.constant(I32, 1)
        return minimum(builder.index(builder.size(count)).to(I32), 1)

    def _max_visible_keys(self, builder: KernelBuilder, head: list[Index]) -> Index:
        if self.causal_limit is None:
            return builder.size(self.keys.shape[-2])
        longest = builder.variable(self._least_keys(builder))
        with builder.nest(self.queries.shape[-3:-1]) as query:
            longest.value = maximum(longest.value, self._visible_keys(builder, [*head, *query]))
        return longest.value.to(INDEX)

    def _pack_keys(self, builder: KernelBuilder, head: list[Index], end: Index) -> None:
        """Transposes a head's keys into `packed_keys`. The last key pads the last vector."""
        lanes, keys = builder.isa.lanes, builder.pointer(self.keys, head)
        stride = builder.size(self.keys.strides[-2])
        with builder.loop(0, end, lanes) as first:
            for entry, count in builder.sweep(0, require_static(self.keys.shape[-1]), lanes):
                places = (keys + entry + minimum(first + n, end - 1) * stride for n in range(lanes))
                into = builder.pointer(self.packed_keys, [first // lanes, entry])
                columns = transposed([place.load(count, lanes) for place in places])
                for n, column in enumerate(columns[:count]):
                    (into + n * lanes).store(column)

    def _attend(self, builder: KernelBuilder, head: list[Index], queries: Sequence[_Query]) -> None:
        end = builder.size(self.keys.shape[-2])
        if self.causal_limit is not None:
            longest = self._least_keys(builder)
            for query in queries:
                longest = maximum(longest, query.visible_keys)
            end = longest.to(INDEX)
        if self._reads_keys_in_place(builder, len(queries)):
            self._dot_products(builder, head, queries, end)
        else:
            self._query_key_products(builder, head, queries, end)
        if self.score_epilogue.expression is not RESULT:
            self._scale_and_mask(builder, queries, end)
        sums = self._exponentiate(builder, queries, end)
        if not always_at_most(1, self.keys.shape[-2]):
            # Only without keys is a sum below 1, and then the result is zero.
            sums = select(sums < 0.5, 1.0, sums)
        self._weighted_values(builder, head, queries, end, 1.0 / sums)

    def _dot_products(
        self, builder: KernelBuilder, head: list[Index], queries: Sequence[_Query], end: Index
    ) -> None:
        """Scores a vector of keys at a time, as a GEMV does. The last key pads the last vector."""
        lanes, keys = builder.isa.lanes, builder.pointer(self.keys, head)
        stride, depth = builder.size(self.keys.strides[-2]), require_static(self.keys.shape[-1])
        with builder.loop(0, end, lanes) as first:
            rows = [keys + minimum(first + n, end - 1) * stride for n in range(lanes)]
            for query in queries:
                vector = builder.pointer(self.queries, query.position)
                (sums,) = _zero_accumulators(builder, [query], lanes)
                for entry, count in builder.sweep(0, depth, lanes):
                    x = ReduceOp.SUM.masked((vector + entry).load(count, lanes), count)
                    for total, row in zip(sums, rows, strict=True):
                        key = ReduceOp.SUM.masked((row + entry).load(count, lanes), count)
                        total.value = x.muladd(key, total.value)
                parts = [total.value for total in sums]
                (query.scores + first).store(reduce_each(parts, ReduceOp.SUM.combine))

    def _query_key_products(
        self, builder: KernelBuilder, head: list[Index], queries: Sequence[_Query], end: Index
    ) -> None:
        lanes, vectors = builder.isa.lanes, _register_tile(builder.isa)[1]
        source, start = (self.packed_keys, []) if lanes > 1 else (self.keys, head)
        vector_stride, depth_stride = map(builder.size, source.strides[len(start) :][:2])
        rows = [builder.pointer(self.queries, query.position) for query in queries]
        for first, count in builder.sweep(0, (end + (lanes - 1)) // lanes, vectors):
            accumulators, keys = (
                _zero_accumulators(builder, queries, count),
                builder.pointer(source, [*start, first]),
            )
            stride = builder.size(self.queries.strides[-1])
            for entry, scalars in _scalars(
                builder, rows, require_static(self.keys.shape[-1]), stride
            ):
                here = keys + entry * depth_stride
                _add_products(
                    accumulators,
                    scalars,
                    [(here + n * vector_stride).load(lanes) for n in range(count)],
                )
            for query, row_accumulators in zip(queries, accumulators, strict=True):
                into = query.scores + first * lanes
                for n, accumulator in enumerate(row_accumulators):
                    (into + n * lanes).store(accumulator.value)

    def _scale_and_mask(
        self, builder: KernelBuilder, queries: Sequence[_Query], end: Index
    ) -> None:
        lanes = builder.isa.lanes
        for first, count in builder.sweep(0, end, lanes, min(lanes, 4)):
            block = ChannelBlock(0, count, lanes)
            for query in queries:
                place = query.scores + first
                writer = EpilogueWriter(builder, self.score_epilogue, [*query.position, first])
                place.store(
                    writer.evaluate(OutputVector((), block, place.load(count, lanes))), count
                )

    def _exponentiate(self, builder: KernelBuilder, queries: Sequence[_Query], end: Index) -> Value:
        """Replaces the scores by exp(score - max). Returns their sums, one query to a lane."""
        lanes = builder.isa.lanes

        def vectors() -> Iterator[tuple[int, Pointer, Value]]:
            with builder.loop(0, end, lanes) as first:
                numbers = builder.constant(I32.of(lanes), tuple(range(lanes)) if lanes > 1 else 0)
                keys = numbers + builder.index(first).to(I32)
                for n, query in enumerate(queries):
                    place = query.scores + first
                    yield n, place, select(keys < query.visible_keys, place.load(lanes), -inf)

        maxima = [builder.variable(builder.constant(F32.of(lanes), -inf)) for _ in queries]
        for n, _, scores in vectors():
            maxima[n].value = maximum(maxima[n].value, scores)
        greatest = reduce_each([lane_max.value for lane_max in maxima], maximum)
        row_maxima = [greatest.lane(n) for n in range(len(queries))]
        accumulators = [accumulator for (accumulator,) in _zero_accumulators(builder, queries, 1)]
        for n, place, scores in vectors():
            exponentials = exp_of_negative((scores - row_maxima[n]) * self.beta)
            place.store(exponentials)
            accumulators[n].value += exponentials
        return reduce_each(
            [accumulator.value for accumulator in accumulators], ReduceOp.SUM.combine
        )

    def _weighted_values(
        self,
        builder: KernelBuilder,
        head: list[Index],
        queries: Sequence[_Query],
        end: Index,
        inverse_sums: Value,
    ) -> None:
        """Stores the values weighted by the probabilities, which are normalized only here."""
        lanes, vectors = builder.isa.lanes, _register_tile(builder.isa)[1]
        for first, count in builder.sweep(
            0, require_static(self.values.shape[-1]), vectors * lanes
        ):
            lengths = {start: min(lanes, count - start) for start in range(0, count, lanes)}
            accumulators = _zero_accumulators(builder, queries, len(lengths))
            for key, scalars in _scalars(builder, [query.scores for query in queries], end, 1):
                here = builder.pointer(self.values, [*head, key, first])
                loaded = [(here + start).load(n, lanes) for start, n in lengths.items()]
                _add_products(accumulators, scalars, loaded)
            for number, (query, row_accumulators) in enumerate(
                zip(queries, accumulators, strict=True)
            ):
                into = builder.pointer(self.output, [*query.position, first])
                for (start, length), accumulator in zip(
                    lengths.items(), row_accumulators, strict=True
                ):
                    scale = inverse_sums.lane(number)
                    result = accumulator.value * scale
                    if self.zeroes_nans:
                        scales = scale.splat(lanes)
                        result = select(scales.not_equal(scales), 0.0, result)
                    (into + start).store(result, length)


def _zero_accumulators(
    builder: KernelBuilder, queries: Sequence[_Query], vectors: int
) -> list[list[Variable]]:
    zeros = builder.constant(F32.of(builder.isa.lanes), 0)
    return [[builder.variable(zeros) for _ in range(vectors)] for _ in queries]


def _scalars(
    builder: KernelBuilder, rows: Sequence[Pointer], length: Index, stride: Index
) -> Iterator[tuple[Index, list[Value]]]:
    """Yields, inside loops, each position along the rows, and each row's value there."""
    shares_loads = builder.isa.has_lane_multiply and stride == 1
    for first, count in builder.sweep(0, length, builder.isa.lanes if shares_loads else 1):
        offset = first * stride
        loaded = [(row + offset).load(count) for row in rows]
        for lane in range(count):
            yield first + lane, [vector.lane(lane) for vector in loaded]


def _add_products(
    accumulators: Sequence[Sequence[Variable]], scalars: Sequence[Value], vectors: Sequence[Value]
) -> None:
    for row_accumulators, scalar in zip(accumulators, scalars, strict=True):
        for accumulator, vector in zip(row_accumulators, vectors, strict=True):
            accumulator.value = vector.muladd(scalar, accumulator.value)


def fused_attention(
    target: Target,
    queries: View,
    keys: View,
    values: View,
    output: View,
    *,
    score: Expression = RESULT,
    causal_limit: View | None = None,
    beta: float = 1.0,
    zeroes_nans: bool = False,
    repeats: int = 1,
    additive_mask: View | None = None,
) -> list[Kernel]:
    """Returns the kernels for attention on views that are [*batch, token or key, depth].

    The views in `score` are [*batch, token, key]. All but the output may broadcast. Keys and values
    that broadcast along the last batch axis are shared by that group of queries, as are those that
    have one head for each `repeats` heads of the rest. Given the `additive_mask` that ends `score`,
    the keys that it hides at the end of a row are skipped.
    """
    kernels: list[Kernel] = []
    if additive_mask is not None:
        limits = LastVisibleKey.of(additive_mask)
        kernels, causal_limit = [limits], limits.output
    if repeats > 1:
        heads = output.shape[:-2]

        def in_groups(view: View) -> View:
            matrix = (1, 1, *view.shape)[-2:]
            by_head = view.broadcast((*heads, *matrix))
            return by_head.divided(len(heads) - 1, heads[-1] // repeats, repeats)

        queries, output, score, causal_limit = map_views(
            (queries, output, score, causal_limit), in_groups
        )
        keys, values = (view.expanded(view.rank - 2) for view in (keys, values))
    batch = output.shape[:-2]
    operands = []
    for view in (keys, values):
        if view.strides[-1] != 1 and view.shape[-1] != 1:
            view, copies = dense_copy(view)
            kernels += copies
        operands.append(view.broadcast((*batch, *view.shape[-2:])))
    axis = len(batch)
    is_grouped = bool(batch) and all(view.strides[-3] == 0 for view in operands)
    keys, values = (view.at(0, axis - 1) if is_grouped else view for view in operands)

    def grouped(view: View, length: Dim) -> View:
        view = view.broadcast((*output.shape[:-1], length))
        return view if is_grouped else view.expanded(axis)

    lanes, (count, depth) = target.isa.lanes, keys.shape[-2:]
    padded_count = count + (-count % lanes if isinstance(count, int) else lanes)
    scores = View.scratch(DType.FLOAT32, (_register_tile(target.isa)[0], padded_count))
    packed_keys = View.scratch(DType.FLOAT32, (padded_count * depth if lanes > 1 else 0,))
    kernel = FusedAttention(
        grouped(queries, depth),
        keys,
        values,
        Epilogue(scores.at(0).sliced(0, 0, count), score).changed(lambda v: grouped(v, count)),
        grouped(causal_limit, 1) if causal_limit else None,
        beta,
        zeroes_nans,
        grouped(output, output.shape[-1]),
        packed_keys.restrided((1, depth, lanes), (depth * lanes, lanes, 1)),
        scores,
    )
    return [*kernels, kernel]
