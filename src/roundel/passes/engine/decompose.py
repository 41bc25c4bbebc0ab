"""Replaces nodes by decompositions that need state or subgraphs, which the editor cannot add."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from roundel.errors import RoundelError
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import use_counts
from roundel.ops import Operator, bind, make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import Linker
from roundel.passes.engine.editor import require
from roundel.passes.engine.rewrite_builder import DeclinedError

_Kind = TypeVar("_Kind", bound=Operator)


class Expansion(GraphBuilder):
    """Builds the nodes that replace one node, or a subgraph that they call."""

    def __init__(self, stem: str, graphs: list[Graph], uses: Counter[Tensor]) -> None:
        super().__init__(stem)
        self._stem, self._graphs, self._uses = stem, graphs, uses
        self._handles: dict[Tensor, Tensor] = {}

    def parts(self, op: str, number: int, *inputs: Tensor | Array, **options: Any) -> list[Tensor]:
        """Adds an operator that has several float outputs."""
        outputs = [Tensor(self.fresh_name(op), DType.FLOAT32, ()) for _ in range(number)]
        return list(self.add_all(op, inputs, outputs, **options))

    def reshaped(self, x: Tensor | Array, *shape: int) -> Tensor:
        return self.value(x).reshape(shape).tensor

    def subgraph(self) -> "Expansion":
        return Expansion(self.fresh_name("graph"), self._graphs, self._uses)

    def finish(self, *outputs: Tensor) -> int:
        """Adds the nodes to the model as a subgraph, and returns its index."""
        self._graphs.append(self.graph(*outputs, name=self._stem))
        return len(self._graphs) - 1

    def require_unshared(self, state: Tensor) -> None:
        require(self._uses[state] == 1, f"something else needs the state {state.name!r}")

    def read_state(self, state: Tensor) -> Tensor:
        """Keeps the state in a resource variable, which a subgraph fills before the first run."""
        self.require_unshared(state)
        key, setup = self.fresh_name("state"), self.subgraph()
        handle, first = (
            Tensor(builder.fresh_name("handle"), DType.RESOURCE, ()) for builder in (self, setup)
        )
        start = initial_value(state)
        setup.add_unchecked(make_node("VAR_HANDLE", [], first, shared_name=key))
        setup.add_unchecked(make_node("ASSIGN_VARIABLE", [first, start]))
        self.add_unchecked(make_node("CALL_ONCE", [], init_subgraph_index=setup.finish()))
        self.add_unchecked(make_node("VAR_HANDLE", [], handle, shared_name=key))
        value = Tensor(key, start.dtype, start.shape)
        self.add_unchecked(make_node("READ_VARIABLE", [handle], value))
        self._handles[state] = handle
        return value

    def write_state(self, state: Tensor, value: Tensor) -> None:
        """Does nothing unless the state was read by `read_state`."""
        if state in self._handles:
            shaped = self.reshaped(value, *state.static_shape)
            self.add_unchecked(make_node("ASSIGN_VARIABLE", [self._handles[state], shaped]))


def initial_value(state: Tensor) -> Tensor:
    value = replace(state, is_variable=False).value
    zeros = np.zeros(state.static_shape, state.dtype.numpy)
    return Tensor.constant(f"{state.name}/initial", zeros if value is None else value)


def with_nodes_replaced(model: Model, replacements: Callable[[Node], Iterable[Node]]) -> Model:
    """Replaces each node by some others. A graph or a model that does not change is not copied."""
    graphs = list(model.graphs)
    for index, graph in enumerate(model.graphs):
        nodes = tuple(new for node in graph.nodes for new in replacements(node))
        if nodes != graph.nodes:
            graphs[index] = replace(graph, nodes=nodes)
    return model if tuple(graphs) == model.graphs else replace(model, graphs=tuple(graphs))


def expand(
    model: Model, kind: type[_Kind], decompose: Callable[[_Kind, Expansion], Tensor]
) -> Model:
    """Decomposes each node of a kind. `decompose` returns the node's new output, or declines."""
    graphs, linker = list(model.graphs), Linker(model)
    for index, graph in enumerate(model.graphs):
        if not any(node.kind == kind.name for node in graph.nodes):
            continue
        uses = use_counts(graph.nodes)
        uses.update([*graph.outputs, *(tensor for tensor in graph.inputs if tensor.is_variable)])
        shaped, nodes = _inferred_tensors(linker.link(index)), list[Node]()
        for position, node in enumerate(graph.nodes):
            if node.kind != kind.name:
                nodes.append(node)
                continue
            graph_count = len(graphs)
            builder = Expansion(f"{node.outputs[0].name[:200]}/{index}_{position}", graphs, uses)
            stand_ins = {t: shaped.get(t, t.decoded) for t in node.operands}
            uses.update({new: uses[old] for old, new in stand_ins.items() if new not in uses})
            try:
                operator = bind(node.rewired(stand_ins))
                assert isinstance(operator, kind)
                result = decompose(operator, builder)
            except (DeclinedError, RoundelError, ShapeUndecidedError):
                del graphs[graph_count:]
                nodes.append(node)
                continue
            originals = {new: old for old, new in stand_ins.items()} | {result: node.outputs[0]}
            nodes += (
                replace(n.rewired(originals), origin=node.origin) for n in builder.graph().nodes
            )
        if nodes != list(graph.nodes):
            graphs[index] = replace(graph, nodes=tuple(nodes), listed_tensors=())
    return model if graphs == list(model.graphs) else replace(model, graphs=tuple(graphs))


def _inferred_tensors(linked: Graph) -> dict[Tensor, Tensor]:
    """Maps each computed tensor to one with its inferred shape, since a file may declare none."""
    pairs = zip(linked.nodes, infer(linked).graph.nodes, strict=True)
    return {a: b for old, new in pairs for a, b in zip(old.outputs, new.outputs, strict=True)}
