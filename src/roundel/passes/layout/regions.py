"""Finds the regions that transpose sinking permutes as a whole, and costs their boundaries."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from roundel.ir import Node, Tensor
from roundel.ops import Operator
from roundel.passes.engine.editor import Editor
from roundel.passes.engine.registry import Changes
from roundel.passes.engine.reshape_helpers import consumer_ops, copy_if_port
from roundel.passes.engine.rewrite_builder import DeclinedError
from roundel.passes.layout.permutable import Permutable, as_permutable
from roundel.passes.layout.permutation import (
    Order,
    Permuted,
    as_permutation,
    composed,
    find_existing,
    inverse,
    materialize,
    permuted_from_source,
    reordered,
)

#: How many of the permutations on a region's boundary are tried, the commonest first.
_MAX_CANDIDATES = 4


class Cost(NamedTuple):
    """The cost of the permutations on a region's boundary, compared field by field.

    The last two fields break ties in favour of moving transposes towards the outputs.
    """

    transposes: int
    bytes_moved: int
    reshapes: int
    #: Permutations that separate an operator from its producer, with which it could fuse.
    entering_from_operators: int
    entering_from_inputs: int


def _cost(g: Editor, entering: Iterable[Permuted], leaving: Iterable[Permuted]) -> Cost:
    entries, exits = (
        [permuted for permuted in side if not permuted.is_identity] for side in (entering, leaving)
    )
    sizes = [
        permuted.source.size_in_bytes for permuted in (*entries, *exits) if not permuted.is_reshape
    ]
    from_inputs = sum(permuted.source in g.inputs for permuted in entries)
    reshapes = len(entries) + len(exits) - len(sizes)
    return Cost(len(sizes), sum(sizes), reshapes, len(entries) - from_inputs, from_inputs)


def _distinct(permutations: Iterable[Permuted]) -> list[Permuted]:
    return list({permuted.key: permuted for permuted in permutations}.values())


class _Exit(NamedTuple):
    """An output of a region's member, and how it is used outside the region."""

    tensor: Tensor
    member: Permutable
    #: The transposes that consume the tensor.
    permutations: list[Permuted]
    #: Whether something outside the region uses the tensor in its present layout.
    is_used_as_is: bool


class Region:
    """Connected permutable operators, which share a layout and so must change it together."""

    def __init__(self, g: Editor, members: list[Permutable]) -> None:
        self.g, self.members, self.rank = g, members, members[0].rank
        nodes = {member.op.node for member in members}
        computed = {t for member in members if member.keeps_rank for t in member.op.outputs}
        read = dict.fromkeys(t for member in members for t in member.data_inputs if t.data is None)
        #: The region's inputs, each with the transpose that produces it, if one does.
        self.entries = {t: as_permutation(g.producer(t)) for t in read if t not in computed}
        #: The entering transposes that only this region uses, and that could disappear.
        self.absorbed = {
            t: permuted
            for t, permuted in self.entries.items()
            if permuted and t.rank == self.rank and not self._is_used_outside(t, nodes)
        }
        self.exits = [self._exit(t, member, nodes) for member in members for t in member.op.outputs]
        #: Whether no order of axes suits every member, as in x + TRANSPOSE(x).
        self.has_conflict = any(
            permuted and permuted.source in computed for permuted in self.entries.values()
        )

    def _is_used_outside(self, tensor: Tensor, nodes: set[Node]) -> bool:
        return self.g.is_output(tensor) or not nodes.issuperset(self.g.consumers(tensor))

    def _exit(self, tensor: Tensor, member: Permutable, nodes: set[Node]) -> _Exit:
        inside = nodes if member.keeps_rank else set()
        permutations = [
            as_permutation(op)
            for op in consumer_ops(self.g, tensor)
            if not op or op.node not in inside
        ]
        is_used_as_is = self.g.is_output(tensor) or None in permutations
        return _Exit(
            tensor, member, [permuted for permuted in permutations if permuted], is_used_as_is
        )

    @property
    def entering(self) -> list[Permuted]:
        return [
            permuted for t, permuted in self.entries.items() if permuted and t.rank == self.rank
        ]

    @property
    def leaving(self) -> list[Permuted]:
        return [
            permuted
            for exit_ in self.exits
            if exit_.member.keeps_rank
            for permuted in exit_.permutations
        ]

    def neighbours(self) -> Iterator[Operator | None]:
        yield from map(self.g.producer, self.entries)
        for exit_ in self.exits:
            yield from consumer_ops(self.g, exit_.tensor)

    def candidate_orders(self) -> list[Order]:
        """Returns permutations that would each cancel some transpose on the boundary."""
        if self.has_conflict:
            return []
        orders = Counter(
            inverse(permuted.order) for permuted in self.entering if not permuted.is_identity
        )
        orders.update(permuted.order for permuted in self.leaving if not permuted.is_identity)
        return [order for order, _ in orders.most_common(_MAX_CANDIDATES)]

    def cost(self) -> Cost:
        leaving = _distinct(permuted for exit_ in self.exits for permuted in exit_.permutations)
        return _cost(self.g, _distinct(self.absorbed.values()), leaving)

    def cost_if_permuted(self, order: Order) -> Cost:
        """Predicts what `cost` would be after `permute(order)`, without changing the graph."""
        entering, leaving = [], []
        for tensor in self.entries:
            if tensor.rank < self.rank:
                full = (1,) * (self.rank - tensor.rank) + tensor.shape
                entering.append(Permuted(replace(tensor, shape=full), order))
                continue
            permuted = permuted_from_source(self.g, tensor, order)
            found = find_existing(self.g, permuted)
            if not found or found in self.absorbed:
                entering.append(permuted)
        # An absorbed transpose still costs if the permuted region reads its output.
        sources = {permuted.source for permuted in entering}
        entering += [permuted for tensor, permuted in self.absorbed.items() if tensor in sources]
        for tensor, member, permutations, is_used_as_is in self.exits:
            if permutations or is_used_as_is:
                restoring_order = member.restoring_order(order)
                reordered_tensor = replace(
                    tensor, shape=reordered(tensor.shape, inverse(restoring_order))
                )
                leaving += [
                    Permuted(reordered_tensor, composed(restoring_order, permuted.order))
                    for permuted in permutations
                ]
                if is_used_as_is:
                    leaving.append(Permuted(reordered_tensor, restoring_order))
        return _cost(self.g, _distinct(entering), _distinct(leaving))

    def permute(self, order: Order) -> Changes:
        """Rewrites the members one at a time, so that the graph is valid after every change.

        Each member gets transposes on both sides, and those between two members then cancel.
        """
        g = self.g
        outputs = [member.op.outputs for member in self.members]
        for first, *_ in outputs:
            if member := as_permutable(g, g.producer(first)):
                g.begin(member.op.node)
                try:
                    results = member.rebuild_permuted(g, order)
                except DeclinedError:
                    continue
                yield dict(zip(member.op.outputs, results, strict=True))
        for tensor in (tensor for group in outputs for tensor in group):
            yield from _merge_transposes_after(g, tensor)


def _merge_transposes_after(g: Editor, tensor: Tensor) -> Changes:
    for result in [op.output for op in consumer_ops(g, tensor) if op and as_permutation(op)]:
        op = g.producer(result)
        if op and (permuted := as_permutation(op)) and as_permutation(g.producer(permuted.source)):
            g.begin(op.node)
            try:
                merged = copy_if_port(g, result, materialize(g, permuted_from_source(g, *permuted)))
            except DeclinedError:
                continue
            yield {result: merged}


def regions(g: Editor, seeds: Iterable[Tensor]) -> Iterator[Region]:
    """Yields each region that produces or consumes a seed. The caller may permute it at once."""
    visited: set[Tensor] = set()
    for seed in seeds:
        for op in [g.producer(seed), *consumer_ops(g, seed)]:
            if op and op.node in g and op.output not in visited and (first := as_permutable(g, op)):
                members = _connected_component(g, first, visited)
                visited.update(member.op.output for member in members)
                yield Region(g, members)


def _connected_component(g: Editor, first: Permutable, visited: set[Tensor]) -> list[Permutable]:
    """Collects the region around an operator by flood fill.

    Permuting a region can join it to another. `visited` keeps the two apart until the next sweep,
    so that each operator is seen once.
    """
    members = {first.op.node: first}
    worklist, seen = [first], set[Tensor]()

    def join(member: Permutable | None) -> None:
        is_free = member and member.op.node not in members and member.op.output not in visited
        if member and is_free and member.rank == first.rank:
            members[member.op.node] = member
            worklist.append(member)

    while worklist:
        member = worklist.pop()
        for tensor in (*member.data_inputs, *member.op.outputs):
            if tensor in seen or tensor.rank != first.rank or tensor.data is not None:
                continue
            seen.add(tensor)
            producer = g.producer(tensor)
            join(as_permutable(g, producer))
            # Consumers must share a layout only if a member or a transpose produces the tensor.
            if producer and (producer.node in members or as_permutation(producer)):
                for consumer in consumer_ops(g, tensor):
                    if consumer and consumer.node not in members:
                        join(as_permutable(g, consumer))
    return sorted(members.values(), key=lambda member: g.place(member.op.node))
