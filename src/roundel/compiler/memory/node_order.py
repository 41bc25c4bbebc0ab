"""Reorders a graph's nodes to minimize the peak of live memory, by a beam search."""

from dataclasses import replace
from typing import NamedTuple

from roundel.ir import Graph, Tensor

#: How many partial orders are kept, and how many ways each is continued.
_BEAM_WIDTH = 24
_BRANCHES = 6


class _PartialOrder(NamedTuple):
    """A topological order of some of the nodes, as a linked list."""

    peak: int
    live_bytes: int
    #: The node that ran last, and the order up to it.
    position: int
    before: "_PartialOrder | None"
    #: A bit for each node that has run.
    done: int
    ready: tuple[int, ...]


def min_peak_memory_order(graph: Graph) -> Graph:
    """Returns the graph in the best order found. The file's stays unless another is better."""
    search = _Search(graph)
    original = search.start
    for position in range(len(graph.nodes)):
        original = search.extend(original, position)
    beam = [search.start]
    for _ in graph.nodes:
        reached: dict[int, _PartialOrder] = {}
        for partial in beam:
            for longer in (search.extend(partial, n) for n in partial.ready[:_BRANCHES]):
                if longer.peak < reached.get(longer.done, original).peak:
                    reached[longer.done] = longer
        ranked = sorted(reached.values(), key=lambda partial: (partial.peak, partial.live_bytes))
        beam = ranked[:_BEAM_WIDTH]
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
        producers = {t: position for position, node in enumerate(graph.nodes) for t in node.outputs}
        # Sets of nodes are bit masks over their positions.
        self._consumers: dict[Tensor, int] = dict.fromkeys([*graph.inputs, *producers], 0)
        self._predecessors: list[int] = []
        self._successors: list[list[int]] = [[] for _ in graph.nodes]
        last_with_state: list[int] = []
        for position, node in enumerate(graph.nodes):
            before = {producers[tensor] for tensor in node.operands if tensor in producers}
            if node.touches_state:
                before.update(last_with_state)
                last_with_state = [position]
            self._predecessors.append(sum(1 << earlier for earlier in before))
            for earlier in before:
                self._successors[earlier].append(position)
            for tensor in self._consumers.keys() & node.operands:
                self._consumers[tensor] |= 1 << position
        live_bytes = sum(tensor.size_in_bytes for tensor in graph.inputs)
        ready = tuple(
            position for position, predecessors in enumerate(self._predecessors) if not predecessors
        )
        self.start = _PartialOrder(0, live_bytes, -1, None, 0, ready)

    def extend(self, partial: _PartialOrder, position: int) -> _PartialOrder:
        """Returns the partial order extended by the node at `position`."""
        node, done = self._nodes[position], partial.done | 1 << position
        during = partial.live_bytes + sum(tensor.size_in_bytes for tensor in node.outputs)
        freed = sum(
            tensor.size_in_bytes
            for tensor in {*node.operands, *node.outputs} - self._outputs
            if tensor in self._consumers and not self._consumers[tensor] & ~done
        )
        # Newly ready nodes come first, so that a branch tends to be followed to its end.
        unblocked = (n for n in self._successors[position] if not self._predecessors[n] & ~done)
        ready = (*unblocked, *(n for n in partial.ready if n != position))
        return _PartialOrder(
            max(partial.peak, during), during - freed, position, partial, done, ready
        )
