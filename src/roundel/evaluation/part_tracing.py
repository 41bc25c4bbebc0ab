"""Traces each element of an output back to the tensor that it was copied from.

The nodes that assemble the output (concatenations, slice assignments and scatters, and the data
movement after them) are run by the reference on labels in place of values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.ir import Array, DType, Graph, Node, Tensor
from roundel.ops import OPERATORS, bind
from roundel.ops.core.traits import ValueFlow
from roundel.ops.math.logic import SelectV2
from roundel.ops.tensor.base import DataMovement
from roundel.ops.tensor.scatter import ScatterNd


def data_dependent(graph: Graph) -> set[Tensor]:
    """Returns the tensors that depend on the inputs' values, and not just on their shapes."""
    found = {*graph.inputs, *(tensor for tensor in graph.tensors if tensor.is_variable)}
    for node in graph.nodes:
        reads_shapes = node.kind in OPERATORS and OPERATORS[node.kind].reads_only_shapes
        if not node.operands or not (reads_shapes or found.isdisjoint(node.operands)):
            found.update(node.outputs)
    return found


def moved_operands(node: Node, varying: set[Tensor]) -> Sequence[Tensor]:
    """Returns the operands whose elements the node only moves. `varying` is `data_dependent`."""
    declaration = OPERATORS.get(node.kind)
    if declaration is None or not issubclass(declaration, DataMovement | SelectV2 | ScatterNd):
        return ()
    op = bind(node)
    if isinstance(op, ScatterNd):
        return [op.updates]
    if isinstance(op, SelectV2):
        # With a fixed condition it is a slice assignment, and otherwise a computation.
        return () if op.condition in varying else [op.a, op.b]
    assert isinstance(op, DataMovement)
    clamps = getattr(op, "fused_activation_function", None)
    return () if clamps or op.value_flow is ValueFlow.COMPUTED else op.sources


def mapped_operand(node: Node, varying: set[Tensor]) -> Tensor | None:
    """Returns the one operand that depends on the data, if the node maps it element by element."""
    operands = varying.intersection(node.operands)
    declaration = OPERATORS.get(node.kind)
    # An operator with subgraphs or state cannot be bound before linking.
    if not declaration or declaration.subgraph_options or declaration.state_inputs:
        return None
    is_map = len(operands) == 1 and bind(node).is_elementwise
    return operands.pop() if is_map else None


def move_labels(node: Node, operands: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Runs a node that moves elements on float32 labels. Other operands may be constants."""
    inputs = tuple(
        Tensor.constant(t.name, operands[t]) if t and t in operands else t for t in node.inputs
    )
    outputs = tuple(replace(t, dtype=DType.FLOAT32, quantization=None) for t in node.outputs)
    results = reference.evaluate(replace(node, inputs=inputs, outputs=outputs))
    return dict(zip(node.outputs, results, strict=True))


class PartTracer:
    """Labels the elements of the outputs that a graph assembles from several tensors."""

    def __init__(self, graph: Graph) -> None:
        varying, assembled = data_dependent(graph), set[Tensor]()
        steps: list[tuple[Node, Sequence[Tensor], Tensor | None]] = []
        for node in graph.nodes:
            moved = moved_operands(node, varying)
            is_downstream = not assembled.isdisjoint(node.operands)
            mapped = mapped_operand(node, varying) if is_downstream and not moved else None
            if len(moved) > 1 or mapped in assembled or not assembled.isdisjoint(moved):
                assembled.update(node.outputs)
                steps.append((node, moved, mapped))
        needed = set(graph.outputs)
        self._steps = []
        for node, moved, mapped in reversed(steps):
            if not needed.isdisjoint(node.outputs):
                needed.update([mapped] if mapped else moved)
                self._steps.append((node, moved, mapped))
        self._steps.reverse()
        self._outputs = [tensor for tensor in graph.outputs if tensor in assembled]
        operands = dict.fromkeys(t for node, *_ in self._steps for t in node.operands)
        labelled = assembled & needed
        #: The tensors whose values or shapes `origins` needs.
        self.tensors = [t for t in operands if t.data is None and t not in labelled]

    def origins(self, values: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """Returns for each assembled output the number of each element's source, on one sample."""
        labels: dict[Tensor, Array] = {}
        sources = 0

        def value(tensor: Tensor) -> Array:
            found = values.get(tensor, labels.get(tensor, tensor.value))
            return np.zeros(tensor.static_shape, np.float32) if found is None else found

        for node, moved, mapped in self._steps:
            if mapped:
                shape = np.broadcast_shapes(*(value(tensor).shape for tensor in node.operands))
                # The results have ranges of their own, so they count as new sources.
                old = labels[mapped].astype(np.intp)
                renumbered = sources + np.cumsum(np.bincount(old.reshape(-1), minlength=1) > 0)
                sources = int(renumbered[-1])
                labels[node.outputs[0]] = np.broadcast_to(renumbered.astype(np.float32)[old], shape)
                continue
            for tensor in moved:
                if tensor not in labels:
                    sources += 1
                    labels[tensor] = np.full(value(tensor).shape, sources, np.float32)
            operands = {t: labels[t] if t in moved else value(t) for t in node.operands}
            labels |= move_labels(node, operands)
        return {tensor: labels[tensor].astype(np.intp) for tensor in self._outputs}
