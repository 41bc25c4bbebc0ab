"""Counts a model's multiply-accumulates (MACs), including those in loops and branches.

A count is a formula in the dynamic axes of the inputs, or None if it is unknown: the data decides a
shape, a trip count or a branch, or Roundel does not know the operator.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from roundel.analysis.trip_count import trip_count
from roundel.errors import RoundelError
from roundel.ir import Dim, Graph, Model, Node, Shape, Tensor
from roundel.ir.dims import symbols_in
from roundel.ops import OPERATORS, bind, declaration_of
from roundel.ops.composite.base import Composite
from roundel.ops.control.control_flow import If, While
from roundel.ops.core.inference import Inferrer
from roundel.ops.core.linking import link
from roundel.ops.core.shape_values import is_shape_like
from roundel.passes.simplify import fold_if_small

#: MACs by the kind of operator. A kind that is missing has none.
Counts: TypeAlias = Mapping[str, Dim | None]
_Shapes: TypeAlias = Sequence[Shape | None]


class MacCount(NamedTuple):
    #: For one run of the graph. What a subgraph computes counts for its own operators.
    by_kind: Counts
    #: By each node's first output, for one run of the node, with its subgraphs.
    by_node: Mapping[Tensor, Dim | None]
    #: The trip count of each WHILE, by its first output.
    iterations: Mapping[Tensor, Dim | None]


def count_macs(model: Model, input_shapes: Sequence[Shape], index: int = 0) -> MacCount:
    counter = _Counter(model, input_shapes)
    nodes = model.graphs[index].nodes
    composites = {n.origin: n.kind for n in nodes if issubclass(declaration_of(n), Composite)}
    by_kind = counter.graph(link(model, index), input_shapes, composites)
    return MacCount(by_kind, counter.by_node, counter.iterations)


def total(counts: Iterable[Dim | None]) -> Dim | None:
    result: Dim = 0
    for count in counts:
        if count is None:
            return None
        result = result + count
    return result


def _summed(parts: Iterable[Counts]) -> Counts:
    sums: dict[str, Dim | None] = {}
    for part in parts:
        sums |= {kind: total([sums.get(kind, 0), count]) for kind, count in part.items()}
    return sums


def _repeated(counts: Counts, times: Dim | None) -> Counts:
    return {
        kind: None if count is None or times is None else count * times
        for kind, count in counts.items()
        if count != 0
    }


def _inferred(graph: Graph, shapes: _Shapes) -> Inferrer:
    inferrer = Inferrer(fold_if_small, "", {})
    try:
        inferrer.run(graph, shapes)
    except RoundelError:
        # A branch may not suit the shapes, which is an error only if it is taken.
        inferrer = Inferrer(None, "", {})
        inferrer.undecided.update(graph.tensors)
    return inferrer


def _shapes(tensors: Iterable[Tensor], inferrer: Inferrer) -> list[Shape | None]:
    return [None if t in inferrer.undecided else inferrer.inferred.get(t, t).shape for t in tensors]


def _scalar(tensor: Tensor, inferrer: Inferrer) -> Dim | None:
    if tensor in inferrer.undecided or not is_shape_like(tensor) or tensor.size != 1:
        return None
    value: Dim | None = inferrer.shape_values.elements(tensor).item()
    return value


class _Counter:
    def __init__(self, model: Model, input_shapes: Sequence[Shape]) -> None:
        self.symbols = symbols_in(dim for shape in input_shapes for dim in shape)
        self.declared = set(model.all_tensors)
        self.by_node: dict[Tensor, Dim | None] = {}
        self.iterations: dict[Tensor, Dim | None] = {}

    def known(self, count: Dim | None) -> Dim | None:
        """Rejects a count in terms of a size that the data decides."""
        return count if count is not None and symbols_in([count]) <= self.symbols else None

    def graph(
        self, graph: Graph, shapes: _Shapes, composites: Mapping[int | None, str] | None = None
    ) -> Counts:
        """`composites` has, by origin, the operators whose inlined nodes count as theirs."""
        inferrer, parts = _inferred(graph, shapes), []
        for node in graph.nodes:
            parts.append(self.node(node, inferrer))
            count = total(parts[-1].values())
            if composites and node.origin is not None and node.origin in composites:
                parts[-1] = {composites[node.origin]: count}
            # Linking splits off a fused TANH, which then has the output of the file's node.
            if node.op == "TANH" and node.operands[0] not in self.declared:
                count = self.by_node.get(node.operands[0], count)
            _note(self.by_node, node, count)
        return _summed(parts)

    def node(self, declared: Node, inferrer: Inferrer) -> Counts:
        node = declared.rewired(inferrer.inferred)
        if node.subgraphs:
            shapes = _shapes(declared.operands, inferrer)
            values = [_scalar(tensor, inferrer) for tensor in node.operands]
            if node.op == While.name:
                return self.loop(declared, shapes, values)
            if node.op == If.name:
                return self.branch(node, shapes[1:], values[0])
            # CALL_ONCE, which has no outputs, is no part of a usual run.
            return self.graph(node.subgraphs[0], shapes) if node.outputs else {}
        kind = OPERATORS.get(node.kind)
        if kind and not kind.defines("macs"):
            return {}
        is_decided = kind and inferrer.undecided.isdisjoint(node.outputs)
        return {node.kind: self.known(bind(node).macs()) if is_decided else None}

    def loop(self, node: Node, shapes: _Shapes, values: Sequence[Dim | None]) -> Counts:
        condition, body = node.subgraphs
        # A shape that an iteration changes is unknown in all of them.
        while True:
            after = _shapes(body.outputs, _inferred(body, shapes))
            steady = [old if old == new else None for old, new in zip(shapes, after, strict=True)]
            if steady == shapes:
                break
            shapes = steady
        trips = self.known(trip_count(condition, body, values))
        _note(self.iterations, node, trips)
        tests, steps = (self.graph(graph, shapes) for graph in node.subgraphs)
        return _summed([_repeated(tests, total([trips, 1])), _repeated(steps, trips)])

    def branch(self, node: Node, shapes: _Shapes, condition: Dim | None) -> Counts:
        then, otherwise = (self.graph(graph, shapes) for graph in node.subgraphs)
        if isinstance(condition, int):
            return then if condition else otherwise
        return {
            kind: then.get(kind, 0) if then.get(kind, 0) == otherwise.get(kind, 0) else None
            for kind in (*then, *otherwise)
        }


def _note(table: dict[Tensor, Dim | None], node: Node, count: Dim | None) -> None:
    """Records a node's count, which is unknown if two calls of its graph disagree."""
    for output in node.outputs[:1]:
        table[output] = count if table.get(output, count) == count else None
