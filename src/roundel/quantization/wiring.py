"""Who writes and who reads each tensor of a graph, and new values for its nodes' constants."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from roundel.ir import Array, Graph, Model, Node, Tensor
from roundel.quantization.editing import input_named, with_inputs
from roundel.quantization.weights import with_nodes


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in dict.fromkeys(node.operands):
                self.readers[tensor].append(node)


def with_constants(model: Model, values: Mapping[Node, Mapping[str, Array]]) -> Model:
    """Gives nodes float constants of their own, for the inputs that are named."""

    def changed(node: Node) -> Node:
        constants = {
            name: Tensor.constant(old.name, np.asarray(value, np.float32))
            for name, value in values[node].items()
            if (old := input_named(node, name))
        }
        return with_inputs(node, **constants)

    return with_nodes(model, {node: changed(node) for node in values})
