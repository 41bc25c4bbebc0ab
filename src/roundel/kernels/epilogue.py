"""Implements fused epilogues: the elementwise work between a kernel's accumulators and its stores.

Requantization, the activation and any fused operators are all one expression, which is evaluated on
each vector of results while that is still in a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

from roundel.ir import Dim
from roundel.kernels.arithmetic.formulas import clamp
from roundel.kernels.arithmetic.narrowing import Narrowing, VectorGroup
from roundel.kernels.expression import RESULT, Apply, Expression, Result, compute
from roundel.kernels.gemm.microkernels.base import ChannelBlock, blocks_of
from roundel.kernels.kernel import KernelBuilder, map_views, views_in
from roundel.kernels.view import View
from roundel.lang import F32, I32, Index, Pointer, Value, concatenate
from roundel.lang.types import F16, lanes_for

_ACTIVATION_BOUNDS = -inf, -1, 0, 1, 6, inf


@dataclass(frozen=True)
class Epilogue:
    """Sets `output` to `expression`, element by element. Every view has the output's shape."""

    output: View
    expression: Expression = RESULT

    @classmethod
    def of(cls, output: View, expression: Expression) -> Epilogue:
        return cls(output, map_views(expression, lambda view: view.broadcast(output.shape)))

    def changed(self, change: Callable[[View], View]) -> Epilogue:
        """Returns the epilogue with `change` applied to each view."""
        return map_views(self, change)

    def rearranged(self, change: Callable[[Sequence[View]], Sequence[View]]) -> Epilogue:
        """Like `changed`, for a change that must see all the views at once."""
        views = iter(change(views_in(self)))
        return self.changed(lambda _: next(views))

    @property
    def operands(self) -> list[View]:
        return views_in(self.expression)


class OutputVector(NamedTuple):
    """One vector of outputs along the last axis, at `position` from a writer's origin."""

    position: tuple[int, ...]
    block: ChannelBlock
    result: Value | None = None
    #: The positions of further blocks that follow in memory and share this vector.
    extra_positions: tuple[tuple[int, ...], ...] = ()

    @property
    def length(self) -> int:
        return self.block.length * (1 + len(self.extra_positions))

    def in_float32(self, lanes: int) -> Iterator[OutputVector]:
        """Widens a float16 result into vectors of at most `lanes` lanes."""
        assert self.result is not None
        for part in blocks_of(self.block.length, lanes):
            result = self.result.lanes_from(part.start, part.lanes).to(F32)
            block = part._replace(start=self.block.start + part.start)
            yield OutputVector(self.position, block, result)


class _PackedRun(NamedTuple):
    """Adjacent bytes in memory, and their places in a packed vector."""

    offset: Dim
    #: Where they start once the vector is put in order, which is cheap to extract or insert.
    first: int
    places: list[int]


def _is_exact_in_float16(expression: Expression) -> bool:
    """Checks that an epilogue only clamps its result, to bounds that float16 holds."""
    if not isinstance(expression, Apply) or expression.formula is not clamp:
        return expression is RESULT
    x, *bounds = expression.arguments
    return _is_exact_in_float16(x) and all(bound in _ACTIVATION_BOUNDS for bound in bounds)


def load_block(builder: KernelBuilder, view: View, pointer: Pointer, block: ChannelBlock) -> Value:
    """Loads a block of the last axis as the tensor's own values, widened to at least 32 bits."""
    stride = view.strides[-1]
    if stride == 1:
        loaded = pointer.load(block.length, block.lanes, block.limit)
    elif stride == 0:
        loaded = pointer.load().splat(block.lanes)
    else:
        assert block.limit is None
        step = builder.size(stride)
        lanes = [(pointer + lane * step).load() for lane in range(block.length)]
        loaded = concatenate(lanes).resized(block.lanes)
    if view.stored_half:
        return loaded.to(F32)
    return loaded.to(I32) - view.stored_offset if view.element.bits < 32 else loaded


class EpilogueWriter:
    """Evaluates the epilogue on the vectors of one tile at `origin`, and stores them."""

    def __init__(self, builder: KernelBuilder, epilogue: Epilogue, origin: Sequence[Index]) -> None:
        self.builder = builder
        self.epilogue = epilogue
        self._addresses = {
            view: builder.offsets_from(builder.pointer(view, origin)) for view in views_in(epilogue)
        }
        self.loaded: dict[tuple[View, Dim, ChannelBlock], Value] = {}

    def write(self, vectors: Sequence[OutputVector]) -> None:
        result = vectors[0].result
        is_half = result is not None and result.type.scalar == F16
        if is_half and not _is_exact_in_float16(self.epilogue.expression):
            lanes = self.builder.isa.lanes
            vectors = [part for vector in vectors for part in vector.in_float32(lanes)]
        output, vectors = self.epilogue.output, self._merge_narrow(vectors)
        if output.element.bits == 8 and vectors[0].block.lanes > 1 and self.builder.isa.packs_bytes:
            narrowing = Narrowing(self.builder, output, self.epilogue.expression)
            pending = []
            for group in self._groups(vectors):
                readers = partial(self._evaluate_all, group), partial(self._load_packed, group)
                pending.append((narrowing.pack(VectorGroup(len(group), *readers)), group))
                # A load that overlaps a masked store waits for it, so there the stores come last.
                if not self.builder.isa.has_masks:
                    self._store_bytes(*pending.pop())
            for packed, group in pending:
                self._store_bytes(packed, group)
            return
        for vector in vectors:
            stored = (self.evaluate(vector) + output.stored_offset).to(output.element)
            address = self._address(output, self._offset(output, vector))
            address.store(stored, vector.length, vector.block.limit)

    def evaluate(self, vector: OutputVector) -> Value:
        """Returns the epilogue's value, for a kernel that does the store itself."""
        return self._evaluate(self.epilogue.expression, vector)

    def _merge_narrow(self, vectors: Sequence[OutputVector]) -> Sequence[OutputVector]:
        """Packs pixels with few channels into one vector, to evaluate them together."""
        block, output = vectors[0].block, self.epilogue.output
        results = [vector.result for vector in vectors if vector.result is not None]
        is_narrow = 1 < block.length == block.lanes < self.builder.isa.lanes
        if not (is_narrow and results) or any(vector.block != block for vector in vectors):
            return vectors
        joined = []
        for run in contiguous_runs(
            (self._offset(output, vector), block.length) for vector in vectors
        ):
            while run:
                count = min(self.builder.isa.lanes // block.lanes, 1 << (len(run).bit_length() - 1))
                first, *others = (vectors[n].position for n in run[:count])
                result = concatenate([results[n] for n in run[:count]])
                joined.append(OutputVector(first, block, result, tuple(others)))
                run = run[count:]
        return joined

    def _load(self, view: View, vector: OutputVector) -> Value:
        positions = (vector.position, *vector.extra_positions)
        block = vector.block._replace(start=0)
        offsets = [self._offset(view, vector._replace(position=position)) for position in positions]
        if vector.extra_positions and view.strides[-1] == 1:
            runs = contiguous_runs((offset, block.length) for offset in offsets)
            if len(list(runs)) == 1:
                offsets, block = offsets[:1], ChannelBlock(0, vector.length, vector.length)
        for offset in offsets:
            if (view, offset, block) not in self.loaded:
                address = self._address(view, offset)
                self.loaded[view, offset, block] = load_block(self.builder, view, address, block)
        return concatenate([self.loaded[view, offset, block] for offset in offsets])

    def _offset(self, view: View, vector: OutputVector) -> Dim:
        leading = (0,) * (view.rank - len(vector.position) - 1)
        return view.offset_of((*leading, *vector.position, vector.block.start))

    def _address(self, view: View, offset: Dim) -> Pointer:
        return self._addresses[view](offset)

    def _evaluate(self, expression: Expression, vector: OutputVector) -> Value:
        def leaf(view: View | Result) -> Value:
            if isinstance(view, Result):
                assert vector.result is not None
                return vector.result
            return self._load(view, vector)

        return compute(expression, self.builder.isa, leaf)

    def _evaluate_all(self, group: Sequence[OutputVector], expression: Expression) -> list[Value]:
        return [self._evaluate(expression, vector) for vector in group]

    def _groups(self, vectors: Sequence[OutputVector]) -> Iterator[list[OutputVector]]:
        """Yields up to four vectors at a time, keeping those together that can share a store."""
        output = self.epilogue.output
        spans = [(self._offset(output, vector), vector.length) for vector in vectors]
        group: list[OutputVector] = []
        for run in contiguous_runs(spans):
            for first in range(0, len(run), 4):
                together = [vectors[number] for number in run[first : first + 4]]
                if len(group) + len(together) > 4:
                    yield group
                    group = []
                group += together
        yield group

    def _packed_runs(self, view: View, group: Sequence[OutputVector]) -> list[_PackedRun]:
        lanes, order = self.builder.isa.lanes, self.builder.isa.narrow_order
        spans = [(self._offset(view, vector), vector.length) for vector in group]
        places = [order[n * lanes :][: vector.length] for n, vector in enumerate(group)]
        return [
            _PackedRun(spans[run[0]][0], run[0] * lanes, [p for n in run for p in places[n]])
            for run in contiguous_runs(spans)
        ]

    def _load_packed(self, group: Sequence[OutputVector], view: View) -> Value | None:
        """Loads an operand's bytes run by run, as `_store_bytes` stores the output's."""
        if view.element.bits != 8 or view.strides[-1] != 1:
            return None
        for vector in group:
            positions = vector.position, *vector.extra_positions
            offsets = (self._offset(view, vector._replace(position=p)) for p in positions)
            if len(list(contiguous_runs((start, vector.block.length) for start in offsets))) > 1:
                return None
        runs = self._packed_runs(view, group)
        lanes = lanes_for(max(len(run.places) for run in runs))
        parts = [
            self._address(view, run.offset).load(len(run.places), lanes, group[0].block.limit)
            for run in runs
        ]
        picks: list[int | None] = [None] * (4 * self.builder.isa.lanes)
        for number, run in enumerate(runs):
            for lane, place in enumerate(run.places, number * lanes):
                picks[place] = lane
        return concatenate(parts).shuffle(picks)

    def _store_bytes(self, packed: Value, group: Sequence[OutputVector]) -> None:
        runs, limit = self._packed_runs(self.epilogue.output, group), group[0].block.limit
        # One shuffle puts every run in order.
        picks: list[int | None] = [None] * packed.lanes
        for _, first, places in runs:
            picks[first : first + len(places)] = places
        ordered = packed.shuffle(picks)
        for offset, first, places in runs:
            address, length = self._address(self.epilogue.output, offset), len(places)
            if limit is None:
                self.builder.isa.store_lanes(address, ordered, first, length)
            else:
                address.store(ordered.lanes_from(first, length), length, limit)


def contiguous_runs(spans: Iterable[tuple[Dim, int]]) -> Iterator[list[int]]:
    """Groups the indices of (offset, length) spans into runs that are adjacent in memory."""
    run: list[int] = []
    end: Dim | None = None
    for number, (offset, length) in enumerate(spans):
        if run and offset != end:
            yield run
            run = []
        run.append(number)
        end = offset + length
    yield run
