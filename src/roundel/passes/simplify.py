"""Rewrites that change neither a graph's interface nor any value that it computes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from roundel import reference
from roundel.errors import InputError, ModelError
from roundel.ir import Graph, Shape, Tensor
from roundel.ir.dims import example, is_static
from roundel.ops import Operator
from roundel.ops.inference import Inference, infer
from roundel.ops.lengths import MAX_LENGTHS

#: A constant may grow to this many elements by folding. Beyond, computing it takes less room.
_SMALL_CONSTANT = 1 << 16


def simplify(graph: Graph, input_shapes: Sequence[Shape | None] | None = None) -> Inference:
    """Infers shapes while folding constants, since each can be what the other waits for."""
    return infer(remove_dead_nodes(graph), input_shapes, fold=_folded)


def infer_computed_shapes(graph: Graph, input_shapes: Sequence[Shape | None] | None) -> Inference:
    """Also decides the shapes that the graph works out from constants and from other shapes."""
    plain = infer(graph, input_shapes)
    try:
        return infer(graph, input_shapes, folded_if_short) if plain.undecided else plain
    except (ModelError, InputError):
        # It will fail in the same way when it runs, if it gets that far.
        return plain


def folded_if_short(operator: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
    is_short = all(example(tensor.size) <= MAX_LENGTHS for tensor in outputs)
    return _folded(operator, outputs) if is_short else None


def _folded(operator: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
    node = operator.node
    if operator.reads_only_shapes and all(is_static(t.shape) for t in node.operands):
        blanks = [
            t and np.broadcast_to(np.zeros((), bool), t.static_shape) for t in operator.inputs
        ]
        results = [np.asarray(operator.evaluate(*blanks))]
    elif node.subgraphs or node.templates or not _is_worth_folding(node.operands, outputs):
        return None
    else:
        results = reference.evaluate(node)
    return [reference.with_value(*both) for both in zip(outputs, results, strict=True)]


def _is_worth_folding(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    before, after = (sum(example(tensor.size) for tensor in side) for side in (inputs, outputs))
    return all(t.is_constant for t in inputs) and after <= max(before, _SMALL_CONSTANT)


def remove_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.touches_state:
            needed.update(node.operands)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)), listed_tensors=())
