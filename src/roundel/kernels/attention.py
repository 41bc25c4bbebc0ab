"""Attend: softmax(queries · keys) · values for a few queries at a time, whose scores stay cached.

A head's keys are first laid across the lanes, so that no product ends in a sum over lanes. Keys
that a causal mask hides from every query are never read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from roundel.ir import Dim, DType
from roundel.ir.dims import product
from roundel.kernels.copy import dense_copy
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.expression import RESULT, Expression
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.reductions.fold import ReduceOp
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, INDEX, Index, Pointer, Value, Variable, maximum, minimum, select
from roundel.lang.libm.exponential import exp_of_negative
from roundel.lang.shuffles import fold_each, transposed
from roundel.lang.targets import Isa, Target


class _Query(NamedTuple):
    #: In the views whose last axes are [head of the group, token, any].
    position: list[Index]
    scores: Pointer
    #: How many keys it sees, as an int32.
    seen: Value


def _tile_of(isa: Isa) -> tuple[int, int]:
    """The queries and the vectors whose sums fill the registers."""
    if isa.has_lane_multiply:
        return 5, 4
    return (6, 4) if isa.registers >= 32 else (6, 2) if isa.lanes > 1 else (1, 4)


@dataclass(frozen=True)
class FusedAttention(Kernel):
    """Its rows are the heads of the keys, each of which serves a group of the queries'."""

    #: [*head, head of the group, token, entry]
    queries: View
    #: [*head, key, entry]
    keys: View
    values: View
    #: From a product to its score, for every query and key. It stores to the one row in scratch.
    scoring: Epilogue
    #: The last key that each query sees.
    causal_limit: View | None
    #: What the scores are multiplied by. It is positive.
    beta: float
    output: View
    #: Scratch: [vector, entry, lane], and [query, key].
    across: View
    scores: View

    @property
    def rows(self) -> Dim:
        return product(self.keys.shape[:-2])

    def emit(self, builder: KernelBuilder) -> None:
        group, tokens = self.queries.shape[-3:-1]
        tile = require_static(self.scores.shape[0])
        with builder.loop(builder.start, builder.stop) as row:
            head = builder.unravel(row, self.keys.shape[:-2])
            if builder.isa.lanes > 1:
                self._lay_across(builder, head, self._seen_by_any(builder, head))
            for first, count in builder.sweep(0, builder.size(tokens * group), tile, min(tile, 3)):
                queries = []
                for n in range(count):
                    token, member = builder.unravel(first + n, [tokens, group])
                    position, scores = [*head, member, token], builder.pointer(self.scores, [n])
                    queries.append(_Query(position, scores, self._seen(builder, position)))
                self._attend(builder, head, queries)

    def _seen(self, builder: KernelBuilder, position: Sequence[Index]) -> Value:
        every = builder.index(builder.size(self.keys.shape[-2])).to(I32)
        if self.causal_limit is None:
            return every
        return (
            maximum(minimum(builder.pointer(self.causal_limit, position).load(), every - 1), -1) + 1
        )

    def _seen_by_any(self, builder: KernelBuilder, head: list[Index]) -> Index:
        if self.causal_limit is None:
            return builder.size(self.keys.shape[-2])
        most = builder.variable(builder.constant(I32, 1))
        with builder.nest(self.queries.shape[-3:-1]) as query:
            most.value = maximum(most.value, self._seen(builder, [*head, *query]))
        return most.value.to(INDEX)

    def _lay_across(self, builder: KernelBuilder, head: list[Index], end: Index) -> None:
        """The last key stands in for any that the last vector lacks."""
        lanes, keys = builder.isa.lanes, builder.pointer(self.keys, head)
        stride = builder.size(self.keys.strides[-2])
        with builder.loop(0, end, lanes) as first:
            for entry, count in builder.sweep(0, require_static(self.keys.shape[-1]), lanes):
                places = (keys + entry + minimum(first + n, end - 1) * stride for n in range(lanes))
                into = builder.pointer(self.across, [first // lanes, entry])
                columns = transposed([place.load(count, lanes) for place in places])
                for n, column in enumerate(columns[:count]):
                    (into + n * lanes).store(column)

    def _attend(self, builder: KernelBuilder, head: list[Index], queries: Sequence[_Query]) -> None:
        end = builder.size(self.keys.shape[-2])
        if self.causal_limit is not None:
            most = builder.constant(I32, 1)
            for query in queries:
                most = maximum(most, query.seen)
            end = most.to(INDEX)
        self._multiply(builder, head, queries, end)
        if self.scoring.expression is not RESULT:
            self._score(builder, queries, end)
        self._mix(builder, head, queries, end, 1.0 / self._exponentiate(builder, queries, end))

    def _multiply(
        self, builder: KernelBuilder, head: list[Index], queries: Sequence[_Query], end: Index
    ) -> None:
        lanes, vectors = builder.isa.lanes, _tile_of(builder.isa)[1]
        source, start = (self.across, []) if lanes > 1 else (self.keys, head)
        between, along = map(builder.size, source.strides[len(start) :][:2])
        rows = [builder.pointer(self.queries, query.position) for query in queries]
        for first, count in builder.sweep(0, (end + (lanes - 1)) // lanes, vectors):
            sums, keys = _cleared(builder, queries, count), builder.pointer(source, [*start, first])
            stride = builder.size(self.queries.strides[-1])
            for entry, scalars in _scalars(
                builder, rows, require_static(self.keys.shape[-1]), stride
            ):
                here = keys + entry * along
                _add_products(
                    sums, scalars, [(here + n * between).load(lanes) for n in range(count)]
                )
            for query, totals in zip(queries, sums, strict=True):
                into = query.scores + first * lanes
                for n, total in enumerate(totals):
                    (into + n * lanes).store(total.value)

    def _score(self, builder: KernelBuilder, queries: Sequence[_Query], end: Index) -> None:
        lanes = builder.isa.lanes
        for first, count in builder.sweep(0, end, lanes, min(lanes, 4)):
            block = ChannelBlock(0, count, lanes)
            for query in queries:
                place = query.scores + first
                writer = EpilogueWriter(builder, self.scoring, [*query.position, first])
                place.store(
                    writer.finished(OutputVector((), block, place.load(count, lanes))), count
                )

    def _exponentiate(self, builder: KernelBuilder, queries: Sequence[_Query], end: Index) -> Value:
        """Returns each query's sum in a lane."""
        lanes = builder.isa.lanes

        def vectors() -> Iterator[tuple[int, Pointer, Value]]:
            with builder.loop(0, end, lanes) as first:
                numbers = builder.constant(I32.of(lanes), tuple(range(lanes)) if lanes > 1 else 0)
                keys = numbers + builder.index(first).to(I32)
                for n, query in enumerate(queries):
                    place = query.scores + first
                    yield n, place, select(keys < query.seen, place.load(lanes), -inf)

        highs = [builder.variable(builder.constant(F32.of(lanes), -inf)) for _ in queries]
        for n, _, scores in vectors():
            highs[n].value = maximum(highs[n].value, scores)
        greatest = fold_each([high.value for high in highs], maximum)
        tops = [greatest.lane(n) for n in range(len(queries))]
        sums = [total for (total,) in _cleared(builder, queries, 1)]
        for n, place, scores in vectors():
            shares = exp_of_negative((scores - tops[n]) * self.beta)
            place.store(shares)
            sums[n].value += shares
        return fold_each([total.value for total in sums], ReduceOp.SUM.combine)

    def _mix(
        self,
        builder: KernelBuilder,
        head: list[Index],
        queries: Sequence[_Query],
        end: Index,
        factors: Value,
    ) -> None:
        lanes, vectors = builder.isa.lanes, _tile_of(builder.isa)[1]
        for first, count in builder.sweep(
            0, require_static(self.values.shape[-1]), vectors * lanes
        ):
            lengths = {start: min(lanes, count - start) for start in range(0, count, lanes)}
            sums = _cleared(builder, queries, len(lengths))
            for key, scalars in _scalars(builder, [query.scores for query in queries], end, 1):
                here = builder.pointer(self.values, [*head, key, first])
                loaded = [(here + start).load(n, lanes) for start, n in lengths.items()]
                _add_products(sums, scalars, loaded)
            for number, (query, totals) in enumerate(zip(queries, sums, strict=True)):
                into = builder.pointer(self.output, [*query.position, first])
                for (start, length), total in zip(lengths.items(), totals, strict=True):
                    (into + start).store(total.value * factors.lane(number), length)


def _cleared(
    builder: KernelBuilder, queries: Sequence[_Query], vectors: int
) -> list[list[Variable]]:
    zeros = builder.constant(F32.of(builder.isa.lanes), 0)
    return [[builder.variable(zeros) for _ in range(vectors)] for _ in queries]


def _scalars(
    builder: KernelBuilder, rows: Sequence[Pointer], length: Index, stride: Index
) -> Iterator[tuple[Index, list[Value]]]:
    """Yields, inside loops, each position and the rows' values there."""
    shares_loads = builder.isa.has_lane_multiply and stride == 1
    for first, count in builder.sweep(0, length, builder.isa.lanes if shares_loads else 1):
        moved = first * stride
        loaded = [(row + moved).load(count) for row in rows]
        for lane in range(count):
            yield first + lane, [vector.lane(lane) for vector in loaded]


def _add_products(
    sums: Sequence[Sequence[Variable]], scalars: Sequence[Value], vectors: Sequence[Value]
) -> None:
    for totals, scalar in zip(sums, scalars, strict=True):
        for total, vector in zip(totals, vectors, strict=True):
            total.value = vector.muladd(scalar, total.value)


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
) -> list[Kernel]:
    """The views are [*batch, token or key, entry], and those of `score` [*batch, token, key].

    All but the output may broadcast. Keys and values that do so along the last batch axis are
    shared by that group of queries.
    """
    batch = output.shape[:-2]
    kernels: list[Kernel] = []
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
    room = count + (-count % lanes if isinstance(count, int) else lanes)
    scores = View.scratch(DType.FLOAT32, (_tile_of(target.isa)[0], room))
    across = View.scratch(DType.FLOAT32, (room * depth * (lanes > 1),))
    kernel = FusedAttention(
        grouped(queries, depth),
        keys,
        values,
        Epilogue(scores.at(0).sliced(0, 0, count), score).changed(lambda v: grouped(v, count)),
        causal_limit and grouped(causal_limit, 1),
        beta,
        grouped(output, output.shape[-1]),
        across.restrided((1, depth, lanes), (depth * lanes, lanes, 1)),
        scores,
    )
    return [*kernels, kernel]
