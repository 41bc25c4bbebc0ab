"""Infers the output shapes of one node, for whole-graph inference and for the graph builder.

A dimension that a shape rule cannot express in the input's symbols gets a fresh symbol.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from roundel.errors import ModelError
from roundel.ir import Node, Symbol, Tensor
from roundel.ir.dims import size_hint, symbols_in
from roundel.ops.core.declaration import InferredShape, Operator, ShapeUndecidedError


def output_shapes(operator: Operator) -> Sequence[InferredShape]:
    """Applies the operator's shape rule. Raises ShapeUndecidedError if it depends on data."""
    if hints := operator.node.output_shape_hints:
        return [hint.shape[1:] for hint in hints]
    if any(tensor.symbolic_value is None for tensor in operator.unknown_shape_inputs):
        raise ShapeUndecidedError
    shapes = operator.infer_all()
    if len(shapes) != len(operator.outputs):
        raise ModelError(f"has {len(operator.outputs)} outputs, but gives {len(shapes)}")
    return shapes


def fresh_symbol_prefix(node: Node, wanted: str, used: Counter[str]) -> str:
    """Returns a prefix for a node's new symbols that neither `used` nor its inputs have.

    Symbols of one name are taken to be equal. A node's position alone would not be unique: each
    graph has its own positions, and passes make nodes share one.
    """
    in_inputs = symbols_in(dim for tensor in node.operands for dim in tensor.shape)
    prefix = wanted
    while used[prefix] or any(symbol.name.startswith(f"{prefix}_") for symbol in in_inputs):
        prefix = f"{wanted}v{used[wanted]}"
        used[wanted] += 1
    used[prefix] += 1
    return prefix


def shaped_outputs(
    node: Node, shapes: Sequence[InferredShape], wanted_prefix: str, used: Counter[str]
) -> tuple[Tensor, ...]:
    """Returns copies of the node's outputs with these shapes, and a symbol for each None."""
    needs_symbols = any(None in shape for shape in shapes)
    prefix = fresh_symbol_prefix(node, wanted_prefix, used) if needs_symbols else ""
    return tuple(
        _with_shape(tensor, shape, f"{prefix}_{number}" if number else prefix)
        for number, (tensor, shape) in enumerate(zip(node.outputs, shapes, strict=True))
    )


def _with_shape(tensor: Tensor, dims: InferredShape, prefix: str) -> Tensor:
    declared = tensor.shape if tensor.rank == len(dims) else [1] * len(dims)
    shape = tuple(
        Symbol(f"{prefix}_axis{axis}", size_hint(declared[axis])).dim if dim is None else dim
        for axis, dim in enumerate(dims)
    )
    shaped = replace(tensor, shape=shape)
    shaped.check_limits()
    return shaped
