"""Makes every shape in a graph static, adding run-time guards, or explains why it cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.compiler.pipeline import without_kernels
from roundel.errors import InputError, ModelError, UnsupportedError
from roundel.firmware.operands import OperandGuard, Specialization, specialize
from roundel.ir import DType, Graph, Node, Shape
from roundel.ir.dims import format_shape, is_static
from roundel.ops import make_node
from roundel.ops.core.inference import Inference, describe_obstacles, raise_if_unsupported
from roundel.passes.simplify import simplify


class StaticGraph(NamedTuple):
    #: After the model's outputs, it has one for each guard.
    graph: Graph
    guards: list[OperandGuard]
    #: What was assumed to make it static.
    notes: list[str]


def static_graph(graph: Graph, shapes: Sequence[Shape]) -> StaticGraph:
    """Fixes a linked graph's inputs at these shapes, and specializes its shape operands."""
    notes = [
        f"The dynamic input {t.name[:80]!r} is fixed at {format_shape(shape)}."
        for t, shape in zip(graph.inputs, shapes, strict=True)
        if not is_static(t.shape)
    ]
    try:
        inference = simplify(graph, shapes)
    except ModelError as error:
        if not notes:
            raise
        listed = ", ".join(map(format_shape, shapes))
        raise InputError(f"the model cannot take inputs of shape {listed}: {error}") from error
    refuse_without_kernels(inference)
    guards: list[OperandGuard] = []
    while node := next(_dynamic_nodes(inference), None):
        fixed = _taken_branch(node) if node.subgraphs else specialize(node)
        if fixed is None:
            raise _shape_refusal(node)
        graph = inference.graph
        positions = {tensor: number for number, tensor in enumerate(graph.inputs)}
        guards += [guard._replace(input=positions.get(guard.operand)) for guard in fixed.guards]
        nodes = (new for old in graph.nodes for new in (fixed.nodes if old is node else [old]))
        outputs = *graph.outputs, *(guard.holds for guard in fixed.guards)
        inference = simplify(replace(graph, nodes=tuple(nodes), outputs=outputs), shapes)
        raise_if_unsupported(inference.unsupported)
    return StaticGraph(inference.graph, guards, notes)


def refuse_without_kernels(inference: Inference) -> None:
    graph = inference.graph
    raise_if_unsupported(inference.unsupported)
    if phrases := describe_obstacles((node, "") for node in without_kernels(graph)):
        raise UnsupportedError(
            f"cannot export {', '.join(phrases)}: C has no kernel for an operator on strings or "
            "one that is defined in Python",
            remedy="cut the model there with roundel edit",
        )
    for tensor in (t for t in (*graph.inputs, *graph.outputs) if t.dtype is DType.STRING):
        raise UnsupportedError(f"cannot export tensor {tensor}: strings have no fixed size")


def _taken_branch(node: Node) -> Specialization | None:
    """Inlines the branch of an IF whose condition is constant, as fixed shapes often make it."""
    if node.op != "IF" or node.operands[0].value is None:
        return None
    condition, *arguments = node.operands
    branch = node.subgraphs[0 if np.any(condition.value) else 1]
    # Another IF may call the same subgraph.
    copies = {t: replace(t) for inner in branch.nodes for t in inner.outputs if not t.is_variable}
    branch = branch.rewired(copies | dict(zip(branch.inputs, arguments, strict=True)))
    results = zip(branch.outputs, node.outputs, strict=True)
    return Specialization([*branch.nodes, *(make_node("CAST", [x], y) for x, y in results)], [])


def _dynamic_nodes(inference: Inference) -> Iterator[Node]:
    for node in inference.graph.nodes:
        is_dynamic = any(t in inference.undecided or not is_static(t.shape) for t in node.outputs)
        if is_dynamic or any(map(_has_dynamic_shapes, node.subgraphs)):
            yield node


def _has_dynamic_shapes(graph: Graph) -> bool:
    inference = simplify(graph, [tensor.static_shape for tensor in graph.inputs])
    return any(_dynamic_nodes(inference))


def _shape_refusal(node: Node) -> UnsupportedError:
    cause = "shapes in its subgraphs depend" if node.subgraphs else "its output's shape depends"
    return UnsupportedError(
        f"cannot export {node}: {cause} on the data, and C needs the size of every buffer",
        remedy="give it constant operands, or cut the model there with roundel edit",
    )
