"""Checks new values of symbolic dimensions quickly, before a compiled program runs with them.

A deep model repeats a few kinds of node, so the operators' checks run on one node of each kind.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from roundel.errors import RoundelError
from roundel.ir import DType, Graph, Node, Shape, Symbol, Tensor
from roundel.ir.dims import evaluate, is_static, size_hint
from roundel.ops import bind
from roundel.ops.core.declaration import ShapeUndecidedError
from roundel.ops.core.inference import infer
from roundel.ops.core.node_shapes import output_shapes
from roundel.passes.simplify import simplify

#: The values of a larger constant cannot affect a shape.
_MAX_SHAPE_CONSTANT_SIZE = 64


class ShapeGuards:
    """One representative of each kind of node that has a symbolic shape."""

    def __init__(self, graph: Graph, shapes: Sequence[Shape]) -> None:
        inference = simplify(graph, shapes)
        self._is_complete = inference.is_complete
        self._inputs = inference.graph.inputs
        nodes = (
            node
            for node in inference.graph.nodes
            if not all(is_static(tensor.shape) for tensor in (*node.operands, *node.outputs))
        )
        self._nodes = list({_kind_key(node): node for node in nodes}.values())

    def accept(self, values: Mapping[Symbol, int]) -> bool:
        """Returns whether each node passes its checks and gives the shapes that were compiled.

        If not, only checking the whole graph can tell whether something is wrong, and what.
        """

        @cache
        def sized(dtype: DType, shape: Shape) -> Shape:
            numbers = tuple(evaluate(dim, values) for dim in shape)
            Tensor("", dtype, numbers).check_limits()
            return numbers

        def resized(node: Node) -> Node:
            varying = (t for t in (*node.operands, *node.outputs) if not is_static(t.shape))
            return node.rewired({t: replace(t, shape=sized(t.dtype, t.shape)) for t in varying})

        if not self._is_complete or 0 in values.values():
            return False
        try:
            for tensor in self._inputs:
                sized(tensor.dtype, tensor.shape)
            return all(_passes_checks(resized(node)) for node in self._nodes)
        except (RoundelError, ShapeUndecidedError):
            return False


def _passes_checks(node: Node) -> bool:
    op = bind(node)
    if op.unknown_shape_inputs and not node.output_shape_hints:
        # Its shape is made of other dimensions, and was worked out for all of their values.
        return True
    expected = [tensor.shape for tensor in node.outputs]
    if not (node.subgraphs or node.output_shape_hints):
        return list(map(tuple, output_shapes(op))) == expected
    inference = infer(Graph((), node.outputs, (node,)))
    return inference.is_complete and [t.shape for t in inference.graph.outputs] == expected


def _kind_key(node: Node) -> Hashable:
    def of(tensor: Tensor) -> Hashable:
        is_short = tensor.is_constant and size_hint(tensor.size) <= _MAX_SHAPE_CONSTANT_SIZE
        value = tensor.data.tobytes() if is_short and tensor.data is not None else None
        return tensor.dtype, tensor.shape, tensor.quantization, tensor.is_constant, value

    if node.subgraphs or node.output_shape_hints or node.op == "CUSTOM":
        return node
    return node.op, repr(node.options), *(t and of(t) for t in (*node.inputs, *node.outputs))
