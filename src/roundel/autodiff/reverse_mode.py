"""Adds the backward pass to a graph, by reverse-mode automatic differentiation.

The driver walks the nodes from last to first. Each operator's `vjp` (vector-Jacobian product) adds
the nodes that turn its outputs' gradients into its inputs'. An operator without one is
differentiated through its `decompose`. Shapes may be symbolic wherever those rules allow it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from roundel.errors import UnsupportedError
from roundel.ir import DType, Node, Shape, Tensor
from roundel.ops import Operator, bind
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.fused_activation import Activated
from roundel.ops.core.value import Value, clip_vjp


class NoDerivativeError(UnsupportedError):
    def __init__(self, node: Node, detail: str = "") -> None:
        super().__init__(f"{node} has no derivative {detail}".strip())
        self.node = node


class Dependents(set[Tensor]):
    """Some tensors, and the real-valued tensors computed from them (activity analysis)."""

    def reach(self, node: Node) -> bool:
        """Whether the node, or one in its subgraphs, reads any of these tensors."""
        inner = (inner for graph in node.subgraphs for inner in graph.nodes)
        return not self.isdisjoint(node.operands) or any(map(self.reach, inner))

    def follow(self, nodes: Iterable[Node]) -> None:
        """Adds the real-valued outputs of the nodes that these tensors reach."""
        for node in filter(self.reach, nodes):
            self.update(t for t in node.outputs if t.dtype.startswith(("float", "complex")))


def gradients(
    builder: GraphBuilder,
    seeds: Mapping[Tensor, Value],
    sources: Sequence[Tensor],
    *,
    nodes: Sequence[Node] | None = None,
    on_blocked: Callable[[NoDerivativeError], None] | None = None,
) -> Iterator[tuple[Tensor, Value]]:
    """Backpropagates the gradients in `seeds` through `nodes`, by default all of the builder's.

    Yields each source that they reach with its gradient, as soon as no later backward node reads
    the source, so that a weight may then be updated. A node that a gradient cannot pass raises
    `NoDerivativeError`. If `on_blocked` is given, it gets the error and the other paths go on.
    """
    forward, active = list(builder.nodes if nodes is None else nodes), Dependents(sources)
    active.follow(forward)
    wanted = set(sources)
    # A gradient is complete at the first node that writes or reads its tensor.
    complete_at = {
        tensor: node
        for node in reversed(forward)
        for tensor in (*node.operands, *node.outputs)
        if tensor in wanted
    }
    pending = {tensor: seed for tensor, seed in seeds.items() if tensor in active}
    for node in reversed(forward):
        output_gradients = [pending.pop(tensor, None) for tensor in node.outputs]
        for tensor, gradient in zip(node.outputs, output_gradients, strict=True):
            if gradient and tensor in wanted:
                yield tensor, gradient
        if any(output_gradients) and active.reach(node):
            builder.derive_from(node, "/gradient")
            try:
                for tensor, term in _input_gradients(builder, node, output_gradients, active):
                    pending[tensor] = pending[tensor] + term if tensor in pending else term
            except NoDerivativeError as error:
                if on_blocked is None:
                    raise
                on_blocked(error)
        for tensor in node.operands:
            if complete_at.get(tensor) is node and tensor in pending:
                yield tensor, pending.pop(tensor)
    yield from pending.items()


def _input_gradients(
    builder: GraphBuilder, node: Node, output_gradients: Sequence[Value | None], active: Dependents
) -> Iterator[tuple[Tensor, Value]]:
    """Yields the terms that one node adds to the gradients of its active inputs."""
    try:
        op = bind(node)
        can_decompose = op.defines("decompose") and not node.touches_state
        if not (op.defines("vjp") or can_decompose):
            raise NoDerivativeError(node)
        if any(tensor.dtype is not DType.FLOAT32 for tensor in node.outputs):
            raise NoDerivativeError(node, f"in {op.output.dtype}")
        if any(tensor.size == 0 for tensor in node.outputs):
            return
        pairs = zip(output_gradients, node.outputs, strict=True)
        filled = [gradient or builder.zeros(output.shape) for gradient, output in pairs]
        differentiate = _by_vjp if op.defines("vjp") else _by_decomposition
        yield from differentiate(builder, op, filled, active)
    except NoDerivativeError:
        raise
    except UnsupportedError as error:
        raise NoDerivativeError(node, error.problem) from error
    except ShapeUndecidedError as error:
        raise NoDerivativeError(node, "for shapes that are decided at run time") from error


def _by_vjp(
    builder: GraphBuilder, op: Operator, output_gradients: list[Value], active: Dependents
) -> Iterator[tuple[Tensor, Value]]:
    inputs, outputs = builder.values(op.inputs), list(map(builder.value, op.node.outputs))
    if op.output_count == 1:
        (g,), (y,) = output_gradients, outputs
        if isinstance(op, Activated):
            g = clip_vjp(g, y, *op.bounds)
        terms = op.vjp(g, y, *inputs)
    else:
        terms = op.vjp(output_gradients, outputs, *inputs)
    for tensor, term in zip(op.node.inputs, terms, strict=False):
        if tensor and term and tensor in active:
            yield tensor, _unbroadcast(term, tensor.shape)


def _by_decomposition(
    builder: GraphBuilder, op: Operator, output_gradients: list[Value], active: Dependents
) -> Iterator[tuple[Tensor, Value]]:
    start = len(builder.nodes)
    outputs = op.decompose(*builder.values(op.inputs))
    seeds = {y.tensor: g for y, g in zip(outputs, output_gradients, strict=True)}
    sources = [tensor for tensor in op.node.operands if tensor in active]
    return gradients(builder, seeds, sources, nodes=builder.nodes[start:])


def _unbroadcast(gradient: Value, shape: Shape) -> Value:
    """Sums a gradient over the axes along which an input of that shape was broadcast."""
    for dim, gradient_dim in zip(reversed(shape), reversed(gradient.shape), strict=False):
        # A symbol that differs from the result's may or may not be 1 at run time.
        if not isinstance(dim, int) and dim != gradient_dim:
            raise ShapeUndecidedError
    return gradient.sum_to(shape)
