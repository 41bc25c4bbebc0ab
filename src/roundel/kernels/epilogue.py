"""The end of a kernel: finishing each vector of results, and storing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim
from roundel.kernels.arithmetic.narrowing import Narrowing
from roundel.kernels.expression import RESULT, Expression, Result, compute
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import KernelBuilder, map_views, views_in
from roundel.kernels.view import View
from roundel.lang import I32, Index, Pointer, Value, concatenate


@dataclass(frozen=True)
class Epilogue:
    """output = expression, element by element. Every view has the shape of the output."""

    output: View
    expression: Expression = RESULT

    @classmethod
    def of(cls, output: View, expression: Expression) -> Epilogue:
        return cls(output, map_views(expression, lambda view: view.broadcast(output.shape)))

    def changed(self, change: Callable[[View], View]) -> Epilogue:
        return map_views(self, change)

    def rearranged(self, change: Callable[[Sequence[View]], Sequence[View]]) -> Epilogue:
        """For a change that must see all the views at once."""
        views = iter(change(views_in(self)))
        return self.changed(lambda _: next(views))

    @property
    def operands(self) -> list[View]:
        return views_in(self.expression)


class OutputVector(NamedTuple):
    """Neighbouring outputs along the last axis, at `position` from a writer's origin."""

    position: tuple[int, ...]
    block: ChannelBlock
    result: Value | None = None
    #: The positions of more such blocks, whose outputs follow at once and share the vector.
    followers: tuple[tuple[int, ...], ...] = ()

    @property
    def length(self) -> int:
        return self.block.length * (1 + len(self.followers))


class _Finished(NamedTuple):
    offset: Dim
    length: int
    value: Value


def load_block(builder: KernelBuilder, view: View, pointer: Pointer, block: ChannelBlock) -> Value:
    """Neighbours along the last axis as the tensor's own values, widened to at least 32 bits."""
    stride = view.strides[-1]
    if stride == 1:
        loaded = pointer.load(block.length, block.lanes)
    elif stride == 0:
        loaded = pointer.load().splat(block.lanes)
    else:
        step = builder.size(stride)
        lanes = [(pointer + lane * step).load() for lane in range(block.length)]
        loaded = concatenate(lanes).resized(block.lanes)
    return loaded.to(I32) - view.stored_offset if view.element.bits < 32 else loaded


class EpilogueWriter:
    """Finishes and stores the pieces of one tile, whose first element is at `origin`."""

    def __init__(self, builder: KernelBuilder, epilogue: Epilogue, origin: Sequence[Index]) -> None:
        self.builder = builder
        self.epilogue = epilogue
        self.pointers = {view: builder.pointer(view, origin) for view in views_in(epilogue)}
        self.loaded: dict[tuple[View, Dim, ChannelBlock], Value] = {}

    def write(self, pieces: Sequence[OutputVector]) -> None:
        output, pieces = self.epilogue.output, self._joined(pieces)
        if output.element.bits == 8 and pieces[0].block.lanes > 1 and self.builder.isa.packs_bytes:
            narrowing = Narrowing(self.builder, output, self.epilogue.expression)
            for group in self._groups(pieces):
                finished = [self._finish(narrowing.expression, piece) for piece in group]
                self._store_bytes(narrowing.pack([f.value for f in finished]), finished)
            return
        for piece in pieces:
            offset, length, value = self._finish(self.epilogue.expression, piece)
            self._address(output, offset).store(
                (value + output.stored_offset).to(output.element), length
            )

    def finished(self, piece: OutputVector) -> Value:
        """For a kernel that stores the piece itself."""
        return self._finish(self.epilogue.expression, piece).value

    def _joined(self, pieces: Sequence[OutputVector]) -> Sequence[OutputVector]:
        """Pixels with few channels share a vector, so that one finishing serves them all."""
        block, output = pieces[0].block, self.epilogue.output
        results = [piece.result for piece in pieces if piece.result is not None]
        is_narrow = 1 < block.length == block.lanes < self.builder.isa.lanes
        if not (is_narrow and results) or any(piece.block != block for piece in pieces):
            return pieces
        joined = []
        for run in contiguous_runs((self._offset(output, piece), block.length) for piece in pieces):
            while run:
                count = min(self.builder.isa.lanes // block.lanes, 1 << len(run).bit_length() - 1)
                first, *others = (pieces[n].position for n in run[:count])
                result = concatenate([results[n] for n in run[:count]])
                joined.append(OutputVector(first, block, result, tuple(others)))
                run = run[count:]
        return joined

    def _load(self, view: View, piece: OutputVector) -> Value:
        positions, block = (piece.position, *piece.followers), piece.block._replace(start=0)
        offsets = [self._offset(view, piece._replace(position=each)) for each in positions]
        if piece.followers and view.strides[-1] == 1:
            runs = contiguous_runs((offset, block.length) for offset in offsets)
            if len(list(runs)) == 1:
                offsets, block = offsets[:1], ChannelBlock(0, piece.length, piece.length)
        for offset in offsets:
            if (view, offset, block) not in self.loaded:
                address = self._address(view, offset)
                self.loaded[view, offset, block] = load_block(self.builder, view, address, block)
        return concatenate([self.loaded[view, offset, block] for offset in offsets])

    def _offset(self, view: View, piece: OutputVector) -> Dim:
        leading = (0,) * (view.rank - len(piece.position) - 1)
        return view.offset_of((*leading, *piece.position, piece.block.start))

    def _address(self, view: View, offset: Dim) -> Pointer:
        return self.pointers[view] + self.builder.size(offset)

    def _finish(self, expression: Expression, piece: OutputVector) -> _Finished:
        def leaf(view: View | Result) -> Value:
            if isinstance(view, Result):
                assert piece.result is not None
                return piece.result
            return self._load(view, piece)

        value = compute(expression, self.builder.isa, leaf)
        return _Finished(self._offset(self.epilogue.output, piece), piece.length, value)

    def _groups(self, pieces: Sequence[OutputVector]) -> Iterator[list[OutputVector]]:
        """Up to four pieces at a time, without parting neighbours that could share a store."""
        output = self.epilogue.output
        spans = [(self._offset(output, piece), piece.length) for piece in pieces]
        group: list[OutputVector] = []
        for run in contiguous_runs(spans):
            for first in range(0, len(run), 4):
                together = [pieces[number] for number in run[first : first + 4]]
                if len(group) + len(together) > 4:
                    yield group
                    group = []
                group += together
        yield group

    def _store_bytes(self, packed: Value, finished: Sequence[_Finished]) -> None:
        isa = self.builder.isa
        order = isa.narrow_order
        places = [order[n * isa.lanes :][: part.length] for n, part in enumerate(finished)]
        # One shuffle puts every run in order, each starting where it is cheap to extract.
        runs = list(contiguous_runs((part.offset, part.length) for part in finished))
        picks: list[int | None] = [None] * packed.lanes
        stores = []
        for run in runs:
            chosen = [place for number in run for place in places[number]]
            first = run[0] * isa.lanes
            picks[first : first + len(chosen)] = chosen
            stores.append((finished[run[0]].offset, first, len(chosen)))
        ordered = packed.shuffle(picks)
        for offset, first, length in stores:
            address = self._address(self.epilogue.output, offset)
            address.store(ordered.lanes_from(first, length), length)


def contiguous_runs(spans: Iterable[tuple[Dim, int]]) -> Iterator[list[int]]:
    """The numbers of the (offset, length) spans, grouped where each starts as the last ends."""
    run: list[int] = []
    end: Dim | None = None
    for number, (offset, length) in enumerate(spans):
        if run and offset != end:
            yield run
            run = []
        run.append(number)
        end = offset + length
    yield run
