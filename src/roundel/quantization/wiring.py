"""Who writes and who reads each tensor of a graph."""

from collections import defaultdict

from roundel.ir import Graph, Node, Tensor


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in dict.fromkeys(node.operands):
                self.readers[tensor].append(node)
