"""Regions of operators that can follow a permutation, and what the transposes around them cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from roundel.ir import Node, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor
from roundel.passes.engine.reshape_helpers import reading, standing_for
from roundel.passes.engine.rewrite_builder import DeclinedError
from roundel.passes.layout.permutation import (
    Order,
    Permuted,
    already_made,
    as_turn,
    composed,
    inverse,
    materialize,
    reordered,
    turn_of,
)
from roundel.passes.layout.transpose_sinking import Follower, as_follower

#: How many of the permutations on a region's boundary are tried, the commonest first.
_MOST_TRIED = 4


class Cost(NamedTuple):
    """Compared in this order. The last two make transposes move forward, all else being equal."""

    transposes: int
    bytes_moved: int
    reshapes: int
    #: Those that keep an operator from the one that makes its input, with which it could fuse.
    entering: int
    entering_from_inputs: int


def _cost(g: Editor, entering: Iterable[Permuted], leaving: Iterable[Permuted]) -> Cost:
    entries, exits = (
        [turn for turn in side if not turn.is_nothing] for side in (entering, leaving)
    )
    sizes = [turn.source.size_in_bytes for turn in (*entries, *exits) if not turn.is_reshape]
    from_inputs = sum(turn.source in g.inputs for turn in entries)
    reshapes = len(entries) + len(exits) - len(sizes)
    return Cost(len(sizes), sum(sizes), reshapes, len(entries) - from_inputs, from_inputs)


def _distinct(turns: Iterable[Permuted]) -> list[Permuted]:
    return list({turn.key: turn for turn in turns}.values())


class _Exit(NamedTuple):
    tensor: Tensor
    maker: Follower
    #: The transposes that read it.
    turns: list[Permuted]
    #: Whether something outside the region needs it as it is.
    is_needed: bool


class Region:
    """Connected operators that all work in one order of axes, so that they change it together."""

    def __init__(self, g: Editor, members: list[Follower]) -> None:
        self.g, self.members, self.rank = g, members, members[0].rank
        nodes = {member.op.node for member in members}
        computed = {t for member in members if member.keeps_rank for t in member.op.outputs}
        read = dict.fromkeys(t for member in members for t in member.data if t.data is None)
        #: What it reads from outside, each with the transpose that makes it, if one does.
        self.entries = {t: as_turn(g.producer(t)) for t in read if t not in computed}
        #: The transposes that nothing else needs.
        self.absorbed = {
            t: turn
            for t, turn in self.entries.items()
            if turn and t.rank == self.rank and not self._is_needed_beyond(t, nodes)
        }
        self.exits = [self._exit(t, member, nodes) for member in members for t in member.op.outputs]
        #: As in x + TRANSPOSE(x), where no order of axes suits both.
        self.is_knotted = any(turn and turn.source in computed for turn in self.entries.values())

    def _is_needed_beyond(self, tensor: Tensor, nodes: set[Node]) -> bool:
        return self.g.is_output(tensor) or not nodes.issuperset(self.g.consumers(tensor))

    def _exit(self, tensor: Tensor, maker: Follower, nodes: set[Node]) -> _Exit:
        inside = nodes if maker.keeps_rank else set()
        turns = [as_turn(op) for op in reading(self.g, tensor) if not op or op.node not in inside]
        is_needed = self.g.is_output(tensor) or None in turns
        return _Exit(tensor, maker, [turn for turn in turns if turn], is_needed)

    @property
    def entering(self) -> list[Permuted]:
        return [turn for t, turn in self.entries.items() if turn and t.rank == self.rank]

    @property
    def leaving(self) -> list[Permuted]:
        return [turn for way in self.exits if way.maker.keeps_rank for turn in way.turns]

    def neighbours(self) -> Iterator[Operator | None]:
        yield from map(self.g.producer, self.entries)
        for way in self.exits:
            yield from reading(self.g, way.tensor)

    def promising_orders(self) -> list[Order]:
        """Each cancels some transpose on the boundary."""
        orders = Counter(inverse(turn.order) for turn in self.entering if not turn.is_nothing)
        orders.update(turn.order for turn in self.leaving if not turn.is_nothing)
        return [] if self.is_knotted else [order for order, _ in orders.most_common(_MOST_TRIED)]

    def cost(self) -> Cost:
        leaving = _distinct(turn for way in self.exits for turn in way.turns)
        return _cost(self.g, _distinct(self.absorbed.values()), leaving)

    def cost_if_flipped(self, order: Order) -> Cost:
        entering, leaving = [], []
        for tensor in self.entries:
            if tensor.rank < self.rank:
                full = (1,) * (self.rank - tensor.rank) + tensor.shape
                entering.append(Permuted(replace(tensor, shape=full), order))
                continue
            turn = turn_of(self.g, tensor, order)
            found = already_made(self.g, turn)
            if not found or found in self.absorbed:
                entering.append(turn)
        # A transpose that is read as it is stays, though the region was its only reader.
        sources = {turn.source for turn in entering}
        entering += [turn for tensor, turn in self.absorbed.items() if tensor in sources]
        for tensor, maker, turns, is_needed in self.exits:
            if turns or is_needed:
                back = maker.back(order)
                flipped = replace(tensor, shape=reordered(tensor.shape, inverse(back)))
                leaving += [Permuted(flipped, composed(back, turn.order)) for turn in turns]
                leaving += [Permuted(flipped, back)] * is_needed
        return _cost(self.g, _distinct(entering), _distinct(leaving))

    def flip(self, order: Order) -> Iterator[Mapping[Tensor, Tensor]]:
        """An operator at a time, so that the graph is right after every step."""
        g = self.g
        outputs = [member.op.outputs for member in self.members]
        for first, *_ in outputs:
            if member := as_follower(g, g.producer(first)):
                g.begin(member.op.node)
                try:
                    results = member.stored_unsigned(g, order)
                except DeclinedError:
                    continue
                yield dict(zip(member.op.outputs, results, strict=True))
        for tensor in (tensor for group in outputs for tensor in group):
            yield from _merge_turns_after(g, tensor)


def _merge_turns_after(g: Editor, tensor: Tensor) -> Iterator[Mapping[Tensor, Tensor]]:
    for result in [op.output for op in reading(g, tensor) if op and as_turn(op)]:
        op = g.producer(result)
        if op and (turn := as_turn(op)) and as_turn(g.producer(turn.source)):
            g.begin(op.node)
            try:
                merged = standing_for(g, result, materialize(g, turn_of(g, *turn)))
            except DeclinedError:
                continue
            yield {result: merged}


def regions(g: Editor, seeds: Iterable[Tensor]) -> Iterator[Region]:
    """Each region that makes or reads one of the tensors, as the graph is when its turn comes."""
    taken: set[Tensor] = set()
    for seed in seeds:
        for op in [g.producer(seed), *reading(g, seed)]:
            if op and op.node in g and op.output not in taken and (first := as_follower(g, op)):
                members = _connected(g, first, taken)
                taken.update(member.op.output for member in members)
                yield Region(g, members)


def _connected(g: Editor, first: Follower, taken: set[Tensor]) -> list[Follower]:
    """A flip can join regions. They are apart until the next sweep, so that each is seen once."""
    members = {first.op.node: first}
    waiting, seen = [first], set[Tensor]()

    def join(member: Follower | None) -> None:
        is_free = member and member.op.node not in members and member.op.output not in taken
        if member and is_free and member.rank == first.rank:
            members[member.op.node] = member
            waiting.append(member)

    while waiting:
        member = waiting.pop()
        for tensor in (*member.data, *member.op.outputs):
            if tensor in seen or tensor.rank != first.rank or tensor.data is not None:
                continue
            seen.add(tensor)
            producer = g.producer(tensor)
            join(as_follower(g, producer))
            # Readers of anything else have no need to agree with each other.
            if producer and (producer.node in members or as_turn(producer)):
                for reader in reading(g, tensor):
                    if reader and reader.node not in members:
                        join(as_follower(g, reader))
    return sorted(members.values(), key=lambda member: g.place(member.op.node))
