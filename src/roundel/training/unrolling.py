"""Unrolls control flow and decomposes operators, wherever a gradient will have to pass."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from roundel.autodiff.reverse_mode import Dependents
from roundel.errors import UnsupportedError, located
from roundel.ir import Graph, Node, Tensor
from roundel.ir.dims import is_static
from roundel.ops import Operator, bind
from roundel.ops.control.control_flow import CallGraph, ControlFlow, If, While
from roundel.ops.control.variables import AssignVariable, ReadVariable
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.inference import raise_if_unsupported
from roundel.ops.math.random import Sampler
from roundel.passes.simplify import simplify
from roundel.training.dequantizing import clamp_to_range, in_floats, is_quantized

MAX_NODES = 50_000


def unrolled(graph: Graph, inputs: Sequence[Tensor], sources: Iterable[Tensor]) -> Graph:
    """Returns the linked graph for these inputs, without state and with its constants folded.

    Downstream of `sources`, loops and branches with constant conditions are inlined, and operators
    that have a decomposition in place of a VJP are decomposed.
    """
    unroller = _Unroller(sources)
    outputs = unroller.copy(graph, inputs, None)
    return Graph(tuple(inputs), tuple(outputs), tuple(unroller.tape.nodes), graph.name)


def fold_node(node: Node) -> Graph:
    """Returns a graph of the node with inferred shapes, which is empty if it folds to constants."""
    inference = simplify(Graph((), node.outputs, (node,)))
    raise_if_unsupported(inference.unsupported)
    shapes = (tensor.shape for tensor in inference.graph.outputs)
    if not inference.is_complete or not all(map(is_static, shapes)):
        raise UnsupportedError(f"{node} has a shape that depends on data, so it cannot be trained")
    return inference.graph


class _Unroller:
    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.tape = GraphBuilder("step", require_shapes=True)
        self.varying = Dependents(sources)
        self.visited = 0

    def copy(self, graph: Graph, inputs: Sequence[Tensor], origin: int | None) -> list[Tensor]:
        """Copies a graph's nodes to the tape. A subgraph's nodes take their caller's `origin`."""
        known = dict(zip(graph.inputs, inputs, strict=True))
        for declared in graph.nodes:
            self.visited += 1
            if max(self.visited, len(self.tape.nodes)) > MAX_NODES:
                raise UnsupportedError(
                    f"unrolled for training, the model has over {MAX_NODES:,} nodes",
                    remedy="use shorter sequences, or train only the layers after its loops",
                )
            operands = tuple(known.get(t, t) if t else None for t in declared.inputs)
            node = replace(
                declared, inputs=operands, origin=declared.origin if origin is None else origin
            )
            add = (
                self._add_in_floats
                if self.varying.reach(node) and is_quantized(declared)
                else self._add
            )
            known.update(zip(node.outputs, add(_stateless(node)), strict=True))
        return [known.get(tensor, tensor) for tensor in graph.outputs]

    def _add_in_floats(self, node: Node) -> Sequence[Tensor]:
        self.tape.derive_from(node)
        results, before = self._add(in_floats(node, self.tape)), len(self.tape.nodes)
        pairs = zip(node.outputs, results, strict=True)
        clamped = [clamp_to_range(node, declared, result, self.tape) for declared, result in pairs]
        self.varying.follow(self.tape.nodes[before:])
        return clamped

    def _add(self, node: Node) -> Sequence[Tensor]:
        before, is_varying = len(self.tape.nodes), self.varying.reach(node)
        if is_varying and node.subgraphs:
            if (outputs := self._inline_control_flow(bind(node))) is not None:
                return outputs
            del self.tape.nodes[before:]
        alone = fold_node(node)
        outputs = self._decompose(bind(alone.nodes[0])) if is_varying and alone.nodes else None
        if outputs is None:
            self.tape.nodes[before:] = alone.nodes
        self.varying.follow(self.tape.nodes[before:])
        return outputs or alone.outputs

    def _decompose(self, op: Operator) -> list[Tensor] | None:
        """Returns the decomposed outputs, or None. Autodiff reports an operator left whole."""
        if op.defines("decompose"):
            self.tape.derive_from(op.node)
            with suppress(UnsupportedError):
                return [term.tensor for term in op.decompose(*self.tape.values(op.inputs))]
        return None

    def _inline_control_flow(self, op: Operator) -> list[Tensor] | None:
        graphs, origin = op.node.subgraphs, op.node.origin
        with located(op.node):
            if isinstance(op, CallGraph):
                return self.copy(graphs[0], op.arguments, origin)
            if isinstance(op, If) and op.condition.value is not None:
                branch = graphs[0] if op.condition.value.all() else graphs[1]
                return self.copy(branch, op.arguments, origin)
            if isinstance(op, While):
                values = list(op.values)
                while (condition := self.copy(graphs[0], values, origin)[0].value) is not None:
                    if not condition.all():
                        return values
                    values = self.copy(graphs[1], values, origin)
        return None


def _stateless(node: Node) -> Node:
    """Resets a recurrent layer's state for each sample, since samples come in any order."""
    if not node.touches_state:
        return node
    op = bind(node, shapes_known=False)
    if isinstance(op, Sampler):
        raise UnsupportedError(
            f"{node} draws random numbers, which training cannot follow",
            remedy="export the model with its noise as an input",
        )
    if isinstance(op, ControlFlow | ReadVariable | AssignVariable):
        raise UnsupportedError(
            f"{node} carries a variable from run to run, which training cannot follow",
            remedy="export the model with its state as inputs and outputs",
        )

    def initial(variable: Tensor) -> Tensor:
        stored = np.full(variable.size_in_bytes, variable.initial_bytes, np.uint8)
        return replace(variable, data=stored, is_variable=False, state_key="")

    return node.rewired({t: initial(t) for t in node.operands if t.is_variable})
