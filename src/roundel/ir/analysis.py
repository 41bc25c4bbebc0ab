"""Analyzes a graph's dataflow: use-def chains, side effects and dead-code elimination."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

from roundel.ir.dtypes import DType
from roundel.ir.graph import Graph, Node
from roundel.ir.tensor import Tensor


def has_side_effects(node: Node) -> bool:
    """Whether the node must run even if nothing uses its outputs.

    In a linked graph all state is in variable tensors. Before linking, a node without outputs
    may reach state through a resource handle, or through a subgraph that it names by number.
    """
    # A broken guard is an error even where only the shapes of the results are used.
    if node.touches_state or node.binds or any(map(_has_guards, node.subgraphs)):
        return True
    if node.outputs or node.subgraphs:
        return False
    options = node.options.fields if node.options else ()
    calls_subgraph = any(name.endswith("subgraph_index") for name in options)
    return calls_subgraph or any(tensor.dtype is DType.RESOURCE for tensor in node.operands)


def _has_guards(graph: Graph) -> bool:
    inner = (subgraph for node in graph.nodes for subgraph in node.subgraphs)
    return bool(graph.guards) or any(map(_has_guards, inner))


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> tuple[Node, ...]:
    """Returns, in order, the nodes that the outputs or a side effect depend on."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or has_side_effects(node):
            needed.update(node.operands)
            live.append(node)
    return tuple(reversed(live))


def remove_dead_nodes(graph: Graph) -> Graph:
    """Returns the graph without its dead nodes, and without the tensors that no node uses."""
    return replace(graph, nodes=live_nodes(graph.nodes, graph.outputs), listed_tensors=())


def remove_dead_nodes_everywhere(graph: Graph) -> Graph:
    """Does what `remove_dead_nodes` does to a linked graph, and to its subgraphs at any depth."""

    @cache
    def pruned(graph: Graph) -> Graph:
        nodes = (
            replace(node, subgraphs=tuple(map(pruned, node.subgraphs))) if node.subgraphs else node
            for node in live_nodes(graph.nodes, graph.outputs)
        )
        return replace(graph, nodes=tuple(nodes), listed_tensors=())

    return pruned(graph)


def use_counts(nodes: Iterable[Node]) -> Counter[Tensor]:
    """Counts how often each tensor is an operand. In x * x, x has two uses."""
    return Counter(tensor for node in nodes for tensor in node.operands)


class UseDef:
    """The producer (definition) and the consumers (uses) of each tensor.

    A graph editor keeps it current with `add` and `remove`, whose cost depends only on the node.
    """

    def __init__(self, nodes: Iterable[Node] = (), outputs: Iterable[Tensor] = ()) -> None:
        #: The graph's outputs, which its caller uses.
        self.outputs = set(outputs)
        #: Graph inputs and constants have no entry.
        self.producers: dict[Tensor, Node] = {}
        # The inner dictionaries are ordered sets.
        self._consumers: dict[Tensor, dict[Node, None]] = {}
        for node in nodes:
            self.add(node)

    @classmethod
    def of(cls, graph: Graph) -> UseDef:
        return cls(graph.nodes, graph.outputs)

    def consumers(self, tensor: Tensor) -> Collection[Node]:
        """Returns a live view of the nodes that read the tensor: each once, oldest first."""
        return self._consumers.get(tensor, ())

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self.outputs

    def is_used(self, tensor: Tensor) -> bool:
        return bool(self._consumers.get(tensor)) or tensor in self.outputs

    def has_one_use(self, tensor: Tensor) -> bool:
        """Whether the tensor has at most one consumer, and is not an output of the graph."""
        return len(self._consumers.get(tensor, ())) <= 1 and tensor not in self.outputs

    def add(self, node: Node) -> None:
        for tensor in node.operands:
            self._consumers.setdefault(tensor, {})[node] = None
        for tensor in node.outputs:
            self.producers[tensor] = node

    def remove(self, node: Node) -> None:
        for tensor in node.operands:
            self._consumers[tensor].pop(node, None)
        for tensor in node.outputs:
            if self.producers.get(tensor) is node:
                del self.producers[tensor]

    def remove_dead(
        self, candidates: Iterable[Node], may_remove: Callable[[Node], bool]
    ) -> list[Node]:
        """Removes and returns the dead candidates, and the nodes that only they used.

        This is the incremental (worklist) form of `live_nodes`. With `may_remove`, the caller
        protects nodes whose effects the IR alone does not show, such as user-defined operators.
        """
        worklist, removed = list(candidates), dict[Node, None]()
        while worklist:
            node = worklist.pop()
            if node in removed or any(map(self.is_used, node.outputs)):
                continue
            if may_remove(node) and not has_side_effects(node):
                self.remove(node)
                removed[node] = None
                worklist += filter(None, map(self.producers.get, node.operands))
        return list(removed)


def downstream(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    """Returns the sources, and the tensors that the graph computes from them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found
