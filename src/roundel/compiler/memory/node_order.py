"""Puts a graph's nodes in the order that keeps the fewest bytes alive at once."""

from dataclasses import replace
from typing import NamedTuple

from roundel.ir import Graph, Tensor

#: How many partial orders are kept, and how many ways each is continued.
_BEAM = 24
_BRANCHES = 6


class _Partial(NamedTuple):
    peak: int
    held: int
    #: The node that ran last, and the order up to it.
    position: int
    before: "_Partial | None"
    #: A bit for each node that has run.
    done: int
    ready: tuple[int, ...]


def min_peak_memory_order(graph: Graph) -> Graph:
    """By a beam search. The file's order stays unless another is better."""
    search = _Search(graph)
    as_given = search.start
    for position in range(len(graph.nodes)):
        as_given = search.after(as_given, position)
    beam = [search.start]
    for _ in graph.nodes:
        reached: dict[int, _Partial] = {}
        for partial in beam:
            for longer in (search.after(partial, n) for n in partial.ready[:_BRANCHES]):
                if longer.peak < reached.get(longer.done, as_given).peak:
                    reached[longer.done] = longer
        beam = sorted(reached.values(), key=lambda partial: partial[:2])[:_BEAM]
        if not beam:
            return graph
    order, partial = [], beam[0]
    while partial.before:
        order.append(graph.nodes[partial.position])
        partial = partial.before
    return replace(graph, nodes=tuple(reversed(order)))


class _Search:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = graph.nodes, set(graph.outputs)
        makers = {t: position for position, node in enumerate(graph.nodes) for t in node.outputs}
        self._readers: dict[Tensor, int] = dict.fromkeys([*graph.inputs, *makers], 0)
        self._waits: list[int] = []
        self._followers: list[list[int]] = [[] for _ in graph.nodes]
        last_with_state: list[int] = []
        for position, node in enumerate(graph.nodes):
            before = {makers[tensor] for tensor in node.operands if tensor in makers}
            if node.touches_state:
                before.update(last_with_state)
                last_with_state = [position]
            self._waits.append(sum(1 << earlier for earlier in before))
            for earlier in before:
                self._followers[earlier].append(position)
            for tensor in self._readers.keys() & node.operands:
                self._readers[tensor] |= 1 << position
        held = sum(tensor.size_in_bytes for tensor in graph.inputs)
        ready = tuple(position for position, waits in enumerate(self._waits) if not waits)
        self.start = _Partial(0, held, -1, None, 0, ready)

    def after(self, partial: _Partial, position: int) -> _Partial:
        node, done = self._nodes[position], partial.done | 1 << position
        during = partial.held + sum(tensor.size_in_bytes for tensor in node.outputs)
        freed = sum(
            tensor.size_in_bytes
            for tensor in {*node.operands, *node.outputs} - self._outputs
            if tensor in self._readers and not self._readers[tensor] & ~done
        )
        # What has just become ready comes first, so that a branch tends to be followed to its end.
        unblocked = (n for n in self._followers[position] if not self._waits[n] & ~done)
        ready = (*unblocked, *(n for n in partial.ready if n != position))
        return _Partial(max(partial.peak, during), during - freed, position, partial, done, ready)
