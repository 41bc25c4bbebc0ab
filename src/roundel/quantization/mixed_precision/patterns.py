"""Widens the parts of a decomposed layer norm or softmax that eight bits ruin, as ONE can.

Only the forms that ONE recognizes count, which are fewer than those that the optimizer fuses.
"""

from collections.abc import Iterable, Iterator

from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import Operator
from roundel.ops.core.registry import unchecked_producer
from roundel.passes.engine import patterns
from roundel.passes.engine.matcher import Match, Pattern, find_matches
from roundel.quantization.mixed_precision.precisions import widened
from roundel.quantization.scheme import Scheme


def with_patterns(model: Model, scheme: Scheme, *, layer_norm: bool, softmax: bool) -> Scheme:
    found: list[Node] = []
    for graph in model.graphs:
        dataflow = _UncheckedDataflow(graph)
        for node in graph.nodes:
            if layer_norm and node.op == "MUL":
                found += _variance_nodes(dataflow.matches(patterns.STANDARDIZATION, node))
            if softmax and node.op == "DIV":
                found += _exponent_nodes(dataflow.matches(patterns.SOFTMAX, node))
    return widened(model, scheme, found, DType.INT16)


class _UncheckedDataflow(UseDef):
    """Shows the matcher a graph as its file has it, without inferring shapes or checking types."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.nodes, graph.outputs)

    def producer(self, tensor: Tensor) -> Operator | None:
        return unchecked_producer(self.producers, tensor)

    def matches(self, pattern: Pattern, node: Node) -> Iterator[Match]:
        for root in filter(None, map(self.producer, node.outputs)):
            yield from find_matches(self, pattern, root, for_rewrite=False)


def _variance_nodes(layer_norms: Iterable[Match]) -> Iterator[Node]:
    """Yields the square to the root of d * RSQRT(MEAN(d * d) + epsilon), for d = x - MEAN(x)."""
    for found in layer_norms:
        if (
            "epsilon" not in found
            or found.tensors.get("second_deviations") is not found["deviations"]
        ):
            continue
        square, root = found.operators["square"], found.operators["inverse_root"]
        if square.name in ("MUL", "SQUARE") and root.name == "RSQRT":
            for name in ("square", "variance", "plus_epsilon", "inverse_root"):
                yield found.operators[name].node


def _exponent_nodes(softmaxes: Iterable[Match]) -> Iterator[Node]:
    """Yields the SUB and the EXP of e / SUM(e), for e = EXP(x - REDUCE_MAX(x))."""
    for found in softmaxes:
        if "scaling" not in found:
            yield found.operators["shifted"].node
            yield found.operators["exp"].node
