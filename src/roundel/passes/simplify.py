"""Infers shapes and folds constants together, without changing a graph's interface or values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from roundel import reference
from roundel.errors import InputError, ModelError
from roundel.ir import Graph, Node, Shape, Tensor
from roundel.ir.analysis import UseDef, remove_dead_nodes
from roundel.ir.dims import is_static, size_hint
from roundel.ir.guards import ShapeEnv
from roundel.ops import Operator
from roundel.ops.composite.base import Composite
from roundel.ops.control.custom_call import CallCustom
from roundel.ops.core.guarded_inference import infer_with_guards
from roundel.ops.core.inference import Inference, infer
from roundel.ops.core.shape_values import MAX_SHAPE_ELEMENTS
from roundel.ops.math.conversion import Dequantize, gives_bfloat16

#: Folding may grow a constant to this many elements. A larger one is computed at run time.
_SMALL_CONSTANT = 1 << 16
#: A constant may grow by this factor on its way to a smaller one, at most this many nodes later.
_MAX_GROWTH, _MAX_STEPS = 16, 8

_Consumers: TypeAlias = Callable[[Tensor], Iterable[Node]]


def simplify(graph: Graph, input_shapes: Sequence[Shape | None] | None = None) -> Inference:
    """Removes dead nodes, then infers shapes while folding constants, as each enables the other."""
    graph = remove_dead_nodes(graph)
    return infer(graph, input_shapes, partial(_fold, consumers=UseDef.of(graph).consumers))


def simplify_with_guards(graph: Graph, input_shapes: Sequence[Shape], env: ShapeEnv) -> Inference:
    """Does what `simplify` does, for the compiler: see `ops.core.guarded_inference`."""
    if not all(map(is_static, input_shapes)):
        # Inference will run several times, but the weights need folding only once.
        graph = simplify(graph, [None] * len(graph.inputs)).graph
    graph = remove_dead_nodes(graph)
    fold = partial(_fold, consumers=UseDef.of(graph).consumers)
    return infer_with_guards(graph, input_shapes, fold, env)


def infer_computed_shapes(graph: Graph, input_shapes: Sequence[Shape | None] | None) -> Inference:
    """Infers shapes, including those that the graph computes from constants and other shapes."""
    plain = infer(graph, input_shapes)
    try:
        return infer(graph, input_shapes, fold_if_small) if plain.undecided else plain
    except (ModelError, InputError):
        # It will fail in the same way when it runs, if it gets that far.
        return plain


def fold_if_small(operator: Operator, outputs: Sequence[Tensor]) -> list[Tensor] | None:
    is_small = all(size_hint(tensor.size) <= MAX_SHAPE_ELEMENTS for tensor in outputs)
    return _fold(operator, outputs) if is_small else None


def _fold(
    operator: Operator, outputs: Sequence[Tensor], consumers: _Consumers = lambda _: ()
) -> list[Tensor] | None:
    node = operator.node
    if isinstance(operator, Composite | CallCustom):
        return None
    if isinstance(operator, Dequantize) and (blocks := operator.x.blocks):
        # The kernels that read the result dequantize it as they go.
        dequantized = blocks._replace(is_dequantized=True)
        return [replace(operator.x, name=outputs[0].name, blocks=dequantized)]
    if operator.reads_only_shapes and all(is_static(t.shape) for t in node.operands):
        placeholders = [
            t and np.broadcast_to(np.zeros((), bool), t.static_shape) for t in operator.inputs
        ]
        results = [np.asarray(operator.evaluate(*placeholders))]
    elif (
        node.subgraphs or node.output_shape_hints or not _is_worth_folding(node, outputs, consumers)
    ):
        return None
    else:
        results = reference.evaluate(node)
    return [reference.with_value(*both) for both in zip(outputs, results, strict=True)]


def _is_worth_folding(node: Node, outputs: Sequence[Tensor], consumers: _Consumers) -> bool:
    if not all(tensor.is_constant for tensor in node.operands) or gives_bfloat16(node):
        return False
    before, after = (sum(size_hint(t.size) for t in side) for side in (node.operands, outputs))
    if after <= max(before, _SMALL_CONSTANT):
        return True
    return feeds_smaller_constant(
        node, sum(tensor.size_in_bytes for tensor in node.operands), consumers
    )


def feeds_smaller_constant(node: Node, size: int, consumers: _Consumers) -> bool:
    """Whether a result is only used to compute a constant of at most `size` bytes."""
    for _ in range(_MAX_STEPS):
        result, *others = node.outputs
        if others or result.size_in_bytes > _MAX_GROWTH * size:
            return False
        found = list(islice(consumers(result), 2))
        if len(found) != 1 or found[0].subgraphs or found[0].touches_state:
            return False
        node = found[0]
        if not all(tensor.is_constant or tensor is result for tensor in node.operands):
            return False
        if sum(tensor.size_in_bytes for tensor in node.outputs) <= size:
            return True
    return False
