"""Rewrites that change neither a graph's interface nor any value that it computes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from roundel import reference
from roundel.errors import InputError, ModelError
from roundel.ir import Graph, Node, Shape, Tensor
from roundel.ir.analysis import UseDef, remove_dead_nodes
from roundel.ir.dims import is_static, size_hint
from roundel.ops import Operator
from roundel.ops.core.inference import Inference, infer
from roundel.ops.core.shape_values import MAX_LENGTHS

#: A constant may grow to this many elements by folding. Beyond, computing it takes less room.
_SMALL_CONSTANT = 1 << 16
#: A constant may swell this many times over on its way to a smaller one, so many nodes later.
_MOST_SWELLING, _MOST_STEPS = 16, 8

Readers: TypeAlias = Callable[[Tensor], Iterable[Node]]


def simplify(graph: Graph, input_shapes: Sequence[Shape | None] | None = None) -> Inference:
    """Infers shapes while folding constants, since each can be what the other waits for."""
    graph = remove_dead_nodes(graph)
    return infer(graph, input_shapes, partial(_folded, readers=UseDef.of(graph).consumers))


def infer_computed_shapes(graph: Graph, input_shapes: Sequence[Shape | None] | None) -> Inference:
    """Also decides the shapes that the graph works out from constants and from other shapes."""
    plain = infer(graph, input_shapes)
    try:
        return infer(graph, input_shapes, folded_if_short) if plain.undecided else plain
    except (ModelError, InputError):
        # It will fail in the same way when it runs, if it gets that far.
        return plain


def folded_if_short(operator: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
    is_short = all(size_hint(tensor.size) <= MAX_LENGTHS for tensor in outputs)
    return _folded(operator, outputs) if is_short else None


def _folded(
    operator: Operator, outputs: Sequence[Tensor], readers: Readers = lambda _: ()
) -> list[Tensor] | None:
    node = operator.node
    if operator.reads_only_shapes and all(is_static(t.shape) for t in node.operands):
        blanks = [
            t and np.broadcast_to(np.zeros((), bool), t.static_shape) for t in operator.inputs
        ]
        results = [np.asarray(operator.evaluate(*blanks))]
    elif node.subgraphs or node.output_shape_hints or not _is_worth_folding(node, outputs, readers):
        return None
    else:
        results = reference.evaluate(node)
    return [reference.with_value(*both) for both in zip(outputs, results, strict=True)]


def _is_worth_folding(node: Node, outputs: Sequence[Tensor], readers: Readers) -> bool:
    if not all(tensor.is_constant for tensor in node.operands):
        return False
    before, after = (sum(size_hint(t.size) for t in side) for side in (node.operands, outputs))
    if after <= max(before, _SMALL_CONSTANT):
        return True
    return shrinks_again(node, sum(tensor.size_in_bytes for tensor in node.operands), readers)


def shrinks_again(node: Node, size: int, readers: Readers) -> bool:
    """Whether a result only serves to make a constant of at most `size` bytes, as in a resize."""
    for _ in range(_MOST_STEPS):
        result, *others = node.outputs
        if others or result.size_in_bytes > _MOST_SWELLING * size:
            return False
        found = list(islice(readers(result), 2))
        if len(found) != 1 or found[0].subgraphs or found[0].touches_state:
            return False
        node = found[0]
        if not all(tensor.is_constant or tensor is result for tensor in node.operands):
            return False
        if sum(tensor.size_in_bytes for tensor in node.outputs) <= size:
            return True
    return False
