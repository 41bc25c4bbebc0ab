"""Reverse-mode differentiation of recorded nodes, by the derivatives that their operators have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from roundel.errors import UnsupportedError
from roundel.ir import DType, Node, Tensor
from roundel.ops import Operator, bind
from roundel.ops.core.builder import Gradients, GraphBuilder, Value, clip_vjp
from roundel.ops.core.fused_activation import Activated


class NoDerivativeError(UnsupportedError):
    def __init__(self, node: Node, detail: str = "") -> None:
        super().__init__(f"{node} has no derivative {detail}".strip())
        self.node = node


class Dependents(set[Tensor]):
    """Some tensors, and the real numbers that change smoothly with them."""

    def reach(self, node: Node) -> bool:
        inner = (inner for graph in node.subgraphs for inner in graph.nodes)
        return not self.isdisjoint(node.operands) or any(map(self.reach, inner))

    def follow(self, nodes: Iterable[Node]) -> None:
        for node in filter(self.reach, nodes):
            self.update(t for t in node.outputs if t.dtype.startswith(("float", "complex")))


def gradients(
    tape: GraphBuilder, seeds: Mapping[Tensor, Value], sources: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Value]]:
    """Carries the gradients in `seeds` back through the tape's nodes, adding more to it.

    Yields each source that they reach with its gradient, as soon as nothing more will read it.
    """
    nodes, varying = list(tape.nodes), Dependents(sources)
    varying.follow(nodes)
    wanted = set(sources)
    first_readers = {t: node for node in reversed(nodes) for t in node.operands if t in wanted}
    found = {tensor: seed for tensor, seed in seeds.items() if tensor in varying}
    for node in reversed(nodes):
        if not found.keys().isdisjoint(node.outputs):
            tape.derive_from(node, "/gradient")
            given = [found.pop(tensor, None) for tensor in node.outputs]
            for tensor, part in zip(node.inputs, _backward(tape, node, given), strict=False):
                if tensor and part and tensor in varying:
                    summed = part.sum_to(tensor.static_shape)
                    found[tensor] = found[tensor] + summed if tensor in found else summed
        for tensor in node.operands:
            if first_readers.get(tensor) is node and tensor in found:
                yield tensor, found.pop(tensor)
    yield from found.items()


def _backward(tape: GraphBuilder, node: Node, given: Sequence[Value | None]) -> Gradients:
    op = bind(node)
    if not op.defines("vjp"):
        raise NoDerivativeError(node)
    if any(tensor.dtype is not DType.FLOAT32 for tensor in node.outputs):
        raise NoDerivativeError(node, f"in {op.output.dtype}")
    outputs = list(map(tape.value, node.outputs))
    if not all(output.size for output in outputs):
        return []
    known = [g or tape.zeros(y.shape) for g, y in zip(given, outputs, strict=True)]
    try:
        return _derivative(op, known, outputs, tape.values(op.inputs))
    except UnsupportedError as lack:
        raise NoDerivativeError(node, lack.problem) from lack


def _derivative(
    op: Operator, given: list[Value], outputs: list[Value], inputs: Sequence[Value | None]
) -> Gradients:
    if op.output_count != 1:
        return op.vjp(given, outputs, *inputs)
    (g,), (y,) = given, outputs
    if isinstance(op, Activated):
        g = clip_vjp(g, y, *op.bounds)
    return op.vjp(g, y, *inputs)
