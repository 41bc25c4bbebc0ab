"""Declares STABLEHLO_CASE, and replaces it by a binary search of IFs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel.errors import located
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ops.core.checks import CARRIED_TYPES, expect, expect_one_element
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError
from roundel.ops.core.registry import make_node, operator
from roundel.ops.core.traits import Support


@operator("STABLEHLO_CASE", options="StablehloCaseOptions")
class StablehloCase(Operator):
    """Runs the subgraph that an index chooses, or the last one if the index is out of range."""

    index: Tensor
    arguments: tuple[Tensor, ...]
    branch_subgraph_indices: tuple[int, ...] = ()

    signatures = ((DType.INT32, CARRIED_TYPES),)
    output_count = None
    litert = Support()

    def check(self) -> None:
        expect_one_element(self.index)
        expect(self.branch_subgraph_indices, "it has no branches")

    def infer_all(self) -> Sequence[InferredShape]:
        """The shapes are those of the IFs that take its place when the graph is linked."""
        raise ShapeUndecidedError


def without_cases(model: Model) -> Model:
    """The subgraphs of the IFs are added after the model's own."""
    graphs = list(model.graphs)

    for number, graph in enumerate(model.graphs):
        if any(node.op == StablehloCase.name for node in graph.nodes):
            nodes = [part for node in graph.nodes for part in _replaced(node, graphs)]
            graphs[number] = replace(graph, nodes=tuple(nodes))
    return model if tuple(graphs) == model.graphs else replace(model, graphs=tuple(graphs))


def _replaced(node: Node, graphs: list[Graph]) -> list[Node]:
    if node.op != StablehloCase.name:
        return [node]
    with located(node):
        case = StablehloCase(node)
        case.check_types()
        case.check()
        branches = case.branch_subgraph_indices
        expect(all(0 <= n < len(graphs) for n in branches), "a branch is not a subgraph")
    # The last branch stands first too, for negative indices.
    nodes = _search([branches[-1], *branches], -1, node, graphs)
    return [replace(part, origin=node.origin) for part in nodes]


def _search(branches: Sequence[int], first: int, like: Node, graphs: list[Graph]) -> list[Node]:
    """Returns nodes with the ports of `like` that choose among the branches from index `first`."""
    index, *arguments = like.operands
    if len(branches) == 1:
        return [make_node("CALL", arguments, *like.outputs, subgraph=branches[0])]
    half, arms = len(branches) // 2, []
    for part, start in ((branches[:half], first), (branches[half:], first + half)):
        inputs = tuple(Tensor(t.name, t.dtype, t.shape, t.quantization) for t in like.operands)
        inner = replace(like, inputs=inputs, outputs=tuple(map(replace, like.outputs)))
        nodes = _search(part, start, inner, graphs)
        arms.append(len(graphs))
        graphs.append(Graph(inputs, inner.outputs, tuple(nodes), f"cases from {start}"))
    is_before = Tensor(f"{index.name}/before", DType.BOOL, index.shape)
    middle = Tensor.constant("middle", np.array(first + half, np.int32))
    options = {"then_subgraph_index": arms[0], "else_subgraph_index": arms[1]}
    return [
        make_node("LESS", [index, middle], is_before),
        make_node("IF", [is_before, *like.operands], *like.outputs, **options),
    ]
