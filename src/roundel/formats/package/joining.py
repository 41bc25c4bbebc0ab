"""Merges connected models into one, whose main graph runs theirs in topological order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from roundel.errors import ModelError, located
from roundel.formats.flatbuffer.calls import graph_options, with_graphs_renumbered
from roundel.formats.flatbuffer.tensors import (
    reindexed,
    shape_signature,
    symbol_prefixes,
    validated_tensor,
)
from roundel.formats.package.manifest import Endpoint
from roundel.formats.package.wiring import ModelConnections
from roundel.ir import Graph, Model, Node, Record, Tensor


def join(models: Sequence[Model], wiring: ModelConnections, names: Sequence[str]) -> Model:
    """Merges models that share no tensors. Their signatures and metadata are dropped."""
    firsts = accumulate((len(model.graphs) - 1 for model in models), initial=1)
    tables: dict[tuple[int, int], int] = {}
    mains, others = [], []
    for number, (model, first) in enumerate(zip(models, firsts, strict=False)):
        with located(names[number]):
            main, *rest = _Relocation(number, first, len(model.graphs), tables).graphs(model)
        mains.append(main)
        others += rest
    return Model((_joined_main(mains, wiring), *others), f"Joined from {', '.join(names)}")


class _Relocation:
    """Rewrites the options by which one model's nodes name its graphs, variables and tables."""

    def __init__(
        self, model: int, first: int, count: int, tables: dict[tuple[int, int], int]
    ) -> None:
        self.model = model
        #: The new number of the model's graph 1, and how many graphs it has.
        self.first = first
        self.count = count
        self.tables = tables

    def graphs(self, model: Model) -> list[Graph]:
        return [
            replace(graph, nodes=tuple(map(self.node, graph.nodes)), debug_metadata_index=-1)
            for graph in model.graphs
        ]

    def node(self, node: Node) -> Node:
        extras = {name: v for name, v in node.extras.items() if name != "debug_metadata_index"}
        if node.options is None:
            return replace(node, extras=extras)
        fields: dict[str, Any] = dict(node.options.fields)
        for name, numbers in graph_options(node).items():
            if not all(0 < number < self.count for number in numbers):
                raise ModelError(f"{node}: `{name}` is {fields[name]}, which is not a subgraph")
        if node.options.table == "VarHandleOptions":
            fields["container"] = b"model%d/%b" % (self.model, fields["container"] or b"")
        if node.options.table == "HashtableOptions":
            key = (self.model, fields["table_id"])
            fields["table_id"] = self.tables.setdefault(key, len(self.tables))
        node = replace(node, options=Record(node.options.table, fields), extras=extras)
        return with_graphs_renumbered(node, lambda number: number + self.first - 1)


def _joined_main(mains: Sequence[Graph], wiring: ModelConnections) -> Graph:
    wires: dict[Tensor, Tensor] = {}

    def produced(end: Endpoint) -> Tensor:
        # An output may be its own model's input, and so be wired to an earlier one.
        tensor = mains[end.model].outputs[end.position]
        return wires.get(tensor, tensor)

    for number in wiring.order:
        for position, tensor in enumerate(mains[number].inputs):
            if source := wiring.feeds.get(Endpoint(number, position)):
                wires[tensor] = produced(source)
    nodes = [node.rewired(wires) for number in wiring.order for node in mains[number].nodes]
    graph = Graph(
        tuple(mains[end.model].inputs[end.position] for end in wiring.inputs),
        tuple(map(produced, wiring.outputs)),
        tuple(replace(node, origin=position) for position, node in enumerate(nodes)),
        "main",
        tuple(t for number in wiring.order for t in mains[number].tensors if t not in wires),
    )
    return graph.rewired(_resolve_clashes(graph, mains, wires))


def _resolve_clashes(
    graph: Graph, mains: Sequence[Graph], wires: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Returns replacements for tensors whose names, symbols or indices clash after merging."""
    indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
    prefixes = symbol_prefixes(len(indices), [indices[tensor] for tensor in graph.inputs])
    # Nothing refers to an intermediate by name, and rewiring does not reach it.
    fixed = {*wires, *(tensor for node in graph.nodes for tensor in node.intermediates)}
    owners: dict[str, int] = {}
    replacements = {}
    for number, main in enumerate(mains):
        new_indices = {old: indices[wires.get(t, t)] for old, t in enumerate(main.tensors)}
        for tensor in (tensor for tensor in main.tensors if tensor not in fixed):
            clashes = owners.setdefault(tensor.name, number) != number
            renamed = replace(tensor, name=f"model{number}/{tensor.name}") if clashes else tensor
            replacements[tensor] = validated_tensor(
                reindexed(renamed, new_indices),
                shape_signature(tensor) or (),
                prefixes[indices[tensor]],
                written=True,
            )
    return replacements
