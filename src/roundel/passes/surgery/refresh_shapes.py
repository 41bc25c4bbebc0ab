"""Infers again the shape that each tensor of a model should declare in its file."""

from collections.abc import Collection, Iterable, Sequence

from roundel.errors import ModelError, RoundelError, UnsupportedError, located
from roundel.formats.flatbuffer.calls import reachable_graphs
from roundel.ir import Graph, Model, Node, Shape, Symbol, Tensor
from roundel.ir.dims import format_shape, is_static, size_hint
from roundel.ops import Operator
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import Linker
from roundel.passes.simplify import fold_if_small

_RESHAPE_REMEDY = (
    "this RESHAPE has a constant shape, so export the model with -1 there or at the size "
    "you need, or make its input an output"
)


def infer_declared_shapes(
    model: Model, shapes: Sequence[Shape] | None = None
) -> dict[Tensor, Shape]:
    """Returns shapes for the main graph and its subgraphs, from new or declared input shapes.

    A tensor that cannot be inferred keeps its declared shape, unless it depends on an input that
    has changed. Then it declares only its rank.
    """
    graph = Linker(model).link(0)
    shapes = [tensor.shape for tensor in graph.inputs] if shapes is None else shapes
    pairs = zip(graph.inputs, shapes, strict=True)
    changed = {tensor for tensor, shape in pairs if shape != tensor.shape}
    declared = _DeclaredShapes({str(node) for node, _ in infer(graph).unsupported})
    # A subgraph that another signature also runs must still take that one's shapes.
    for number in reachable_graphs(model, set(model.entry_points) - {0}):
        declared.shapes.update((t, t.shape) for t in model.graphs[number].tensors if t.data is None)
    try:
        declared.visit(graph, shapes, changed)
    except RoundelError as error:
        reshapes = map(str, filter(_is_fixed_reshape, model.all_nodes))
        if error.places and error.places[-1] in reshapes:
            error.remedy = _RESHAPE_REMEDY
        raise
    return declared.shapes


def _is_fixed_reshape(node: Node) -> bool:
    return node.op == "RESHAPE" and all(tensor.data is not None for tensor in node.operands[1:])


def _dynamic_where_different(dims: Iterable[object], like: Shape) -> Shape:
    """Returns `like`, with a dynamic dimension wherever `dims` differs from it."""
    return tuple(
        dim if dim == other else Symbol("unknown", size_hint(dim)).dim
        for dim, other in zip(like, dims, strict=True)
    )


def _rank_only(shape: Shape) -> Shape:
    return _dynamic_where_different([None] * len(shape), shape)


class _DeclaredShapes:
    def __init__(self, unsupported: Collection[str]) -> None:
        self.shapes: dict[Tensor, Shape] = {}
        #: The nodes that Roundel could not run before either.
        self._unsupported = unsupported

    def _declare(self, tensor: Tensor, shape: Shape | None, *, changed: bool) -> None:
        """Records a shape. A subgraph with several callers declares only what holds for all."""
        if shape is None:
            shape = _rank_only(tensor.shape) if changed else tensor.shape
        earlier = self.shapes.get(tensor, shape)
        agree = len(earlier) == len(shape)
        self.shapes[tensor] = (
            _dynamic_where_different(earlier, shape) if agree else _rank_only(shape)
        )

    def visit(self, graph: Graph, shapes: Sequence[Shape | None], changed: set[Tensor]) -> None:
        """`changed` starts with the inputs that have changed, and gains what comes from them."""
        found = self._inferred(graph, shapes, changed=bool(changed))
        for tensor in graph.inputs:
            self._declare(tensor, found.get(tensor), changed=tensor in changed)
        for node in graph.nodes:
            affected = not changed.isdisjoint(node.operands)
            if affected:
                changed.update(node.outputs)
                _check_reshape(node, found)
            for tensor in node.outputs:
                self._declare(tensor, found.get(tensor), changed=affected)
            for subgraph in node.subgraphs:
                with located(node), located(f"subgraph {subgraph.name!r}"):
                    arguments = _arguments(node, found, len(subgraph.inputs))
                    if node.op == "IF" and not _suits(subgraph, arguments):
                        # A branch that does not suit the shapes is an error only if it is taken.
                        arguments = [None] * len(arguments)
                    self.visit(subgraph, arguments, set(subgraph.inputs if affected else ()))

    def _inferred(
        self, graph: Graph, shapes: Sequence[Shape | None], *, changed: bool
    ) -> dict[Tensor, Shape]:
        found = {
            t: shape for t, shape in zip(graph.inputs, shapes, strict=True) if shape is not None
        }

        def note(operator: Operator, outputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
            found.update(zip(operator.node.outputs, (t.shape for t in outputs), strict=True))
            return fold_if_small(operator, outputs)

        for node, lack in infer(graph, shapes, note).unsupported:
            if changed and str(node) not in self._unsupported:
                raise UnsupportedError(f"{node}: Roundel has no {node.kind} {lack}")
        return found


def _suits(graph: Graph, shapes: Sequence[Shape | None]) -> bool:
    try:
        infer(graph, shapes, fold_if_small)
    except ModelError:
        return False
    return True


def _arguments(node: Node, found: dict[Tensor, Shape], count: int) -> list[Shape | None]:
    """Returns the shapes that a node passes to its subgraphs: those of its last operands."""
    if node.op == "WHILE" and not all(tensor in found for tensor in node.outputs):
        return [None] * count
    passed = node.operands[len(node.operands) - count :]
    return [tensor.shape if tensor.data is not None else found.get(tensor) for tensor in passed]


def _check_reshape(node: Node, found: dict[Tensor, Shape]) -> None:
    """Refuses a constant RESHAPE of a dynamic shape, which would fit only one size."""
    if not _is_fixed_reshape(node) or node.operands[0] not in found or node.outputs[0] not in found:
        return
    before, after = found[node.operands[0]], found[node.outputs[0]]
    if is_static(after) and not is_static(before):
        with located(node):
            raise ModelError(f"a dynamic dimension cannot take the shape {format_shape(after)}")
