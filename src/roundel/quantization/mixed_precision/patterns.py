"""Widens the parts of a spelled-out layer norm or softmax that eight bits ruin, as ONE can."""

from collections.abc import Iterator

from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.quantization.floats import is_constant
from roundel.quantization.mixed_precision.precisions import widened
from roundel.quantization.scheme import Scheme


def with_patterns(model: Model, scheme: Scheme, *, layer_norm: bool, softmax: bool) -> Scheme:
    found: list[Node] = []
    for graph in model.graphs:
        finder = _Finder(graph)
        for node in graph.nodes:
            found += finder.variance(node) if layer_norm else ()
            found += finder.exponent(node) if softmax else ()
    return widened(model, scheme, found, DType.INT16)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._producers = UseDef.of(graph).producers

    def _before(self, node: Node, *kinds: str) -> Iterator[Node]:
        producers = map(self._producers.get, dict.fromkeys(node.operands))
        return (producer for producer in producers if producer and producer.op in kinds)

    def _subtracts(self, sub: Node, kind: str) -> bool:
        """Whether it is x - kind(x)."""
        reduction = self._producers.get(sub.operands[1])
        return bool(reduction and reduction.op == kind and reduction.inputs[0] is sub.inputs[0])

    def variance(self, last: Node) -> Iterator[Node]:
        """In d * RSQRT(MEAN(d * d) + epsilon), for d = x - MEAN(x): from the square to the root."""
        if last.op != "MUL":
            return
        for sub in self._before(last, "SUB"):
            centred: set[Tensor] = set(sub.outputs)
            yield from (
                part
                for root in self._before(last, "RSQRT")
                for add in self._before(root, "ADD")
                if self._subtracts(sub, "MEAN") and any(map(is_constant, add.operands))
                for mean in self._before(add, "MEAN")
                for square in self._before(mean, "MUL", "SQUARE")
                if set(square.operands) == centred
                for part in (square, mean, add, root)
            )

    def exponent(self, last: Node) -> Iterator[Node]:
        """In e / SUM(e), for e = EXP(x - REDUCE_MAX(x)): the SUB and the EXP."""
        if last.op != "DIV":
            return
        exp, total = map(self._producers.get, last.operands)
        if (
            exp
            and total
            and (exp.op, total.op) == ("EXP", "SUM")
            and total.inputs[0] in exp.outputs
        ):
            for sub in self._before(exp, "SUB"):
                if self._subtracts(sub, "REDUCE_MAX"):
                    yield from (sub, exp)
