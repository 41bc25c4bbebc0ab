"""Finds and renumbers the subgraph indices in the options of control-flow nodes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Model, Node


def graph_options(node: Node) -> dict[str, list[int]]:
    """Returns the subgraph indices in each option that holds some, in the schema's order."""
    return {
        name: np.ravel(value).tolist()
        for name, value in (node.options.fields.items() if node.options else ())
        if ("subgraph" in name or name == "called_computations") and value is not None
    }


def with_graphs_renumbered(node: Node, renumber: Callable[[int], int]) -> Node:
    named = graph_options(node)
    if node.options is None or not named:
        return node
    fields = dict(node.options.fields)
    for name, numbers in named.items():
        moved = list(map(renumber, numbers))
        fields[name] = np.array(moved, np.int32) if np.ndim(fields[name]) else moved[0]
    return replace(node, options=node.options._replace(fields=fields))


def called_graphs(model: Model, nodes: Iterable[Node]) -> set[int]:
    """Returns the indices of the subgraphs that the nodes call, directly or transitively."""
    called: set[int] = set()
    worklist = list(nodes)
    while worklist:
        node = worklist.pop()
        for name, numbers in graph_options(node).items():
            for number in set(numbers) - called:
                if not 0 <= number < len(model.graphs):
                    raise ModelError(f"{node}: `{name}` is {number}, which is not a subgraph")
                called.add(number)
                worklist += model.graphs[number].nodes
    return called


def reachable_graphs(model: Model, entries: Collection[int]) -> set[int]:
    """Returns the indices of the given graphs, and of all that they call."""
    callers = (node for number in entries for node in model.graphs[number].nodes)
    return {*entries, *called_graphs(model, callers)}


def with_only_graphs(model: Model, kept: Iterable[int]) -> Model:
    """Drops the other graphs, which no kept graph or signature may name, and renumbers the rest."""
    numbers = {old: new for new, old in enumerate(sorted(kept))}
    graphs = tuple(
        replace(g, nodes=tuple(with_graphs_renumbered(n, numbers.__getitem__) for n in g.nodes))
        for g in map(model.graphs.__getitem__, numbers)
    )
    signatures = tuple(s._replace(graph=numbers[s.graph]) for s in model.signatures)
    return replace(model, graphs=graphs, signatures=signatures)
