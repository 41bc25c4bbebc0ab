"""Operands that set a shape and come only at run time, in a file that states that shape.

The code is made for the stated shape, and more nodes check on each run that the operands agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, permutations, product
from typing import Any, NamedTuple

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, DType, Graph, Node, Tensor
from roundel.ir.dims import format_shape, is_static
from roundel.ops import OPERATORS
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.inference import infer
from roundel.ops.nn.resize import Resize
from roundel.ops.tensor.reshape_pad import Pad, Reshape

_MOST_TRIED = 256


class Guard(NamedTuple):
    operand: Tensor
    #: A value that passes.
    example: Array
    #: A boolean that the added nodes compute.
    holds: Tensor
    #: What has gone wrong if it is false.
    problem: str
    #: The operand's position among the model's inputs, if it is one.
    input: int | None = None


class Settled(NamedTuple):
    nodes: list[Node]
    guards: list[Guard]


class _Guess(NamedTuple):
    numbers: Sequence[int]
    #: For each, another way to say the same, such as an axis that counts from the end.
    synonyms: Sequence[int] | None = None


def settled(node: Node) -> Settled | None:
    """None unless the file states the outputs' shapes, and those leave no doubt of the work."""
    op = OPERATORS[node.kind](node)
    unknown = op.unknown_shape_inputs
    # A dynamic batch is at its example, as the inputs' is.
    if not unknown or not all(is_static(output.shape[1:]) for output in node.outputs):
        return None
    if isinstance(op, Pad):
        return _with_any_margins(op)
    names = [n for n in op.shape_inputs if getattr(op, n) in unknown and any(_guesses(op, n))]
    tensors = [getattr(op, name) for name in names]
    tried = islice(product(*(_guesses(op, name) for name in names)), _MOST_TRIED)
    fitting = [(fixed, guesses) for guesses in tried if (fixed := _fixed(node, tensors, guesses))]
    if not names or len(fitting) != 1:
        return None
    ((fixed, guesses),) = fitting
    builder, guards = GraphBuilder(), []
    for tensor, (numbers, synonyms) in zip(tensors, guesses, strict=True):
        value = _as_value_of(tensor, numbers)
        agrees = builder.add("EQUAL", tensor, value, dtype=DType.BOOL)
        if synonyms is not None:
            other = builder.add("EQUAL", tensor, _as_value_of(tensor, synonyms), dtype=DType.BOOL)
            agrees = builder.add("LOGICAL_OR", agrees, other)
        problem = f"{node}: tensor {tensor.name!r} does not hold {format_shape(numbers)}"
        guards.append(Guard(tensor, value, _all(builder, agrees), problem))
    return Settled([*_checks(builder, node), fixed], guards)


def _guesses(op: Any, name: str) -> Iterator[_Guess]:
    """The values of an operand that might give the stated shapes."""
    stated, count = op.output.static_shape, getattr(op, name).size
    x = op.x.static_shape if hasattr(op, "x") else ()
    match name:
        case "size" if isinstance(op, Resize):
            yield _Guess(stated[1:3])
        case "shape" | "dims" | "output_shape" | "size":
            yield _Guess(stated, [-1] * len(stated) if isinstance(op, Reshape) else None)
        case "multiples":
            yield _Guess(
                [after // max(before, 1) for after, before in zip(stated, x, strict=False)]
            )
        case "depth" | "k" | "max_output_size":
            yield from (_Guess([length]) for length in dict.fromkeys(stated))
        case "fft_length" if len(stated) > 1:
            yield _Guess([stated[-2], max(2 * stated[-1] - 2, 1)])
        case "sizes":
            by_axis = zip(*(output.static_shape for output in op.outputs), strict=False)
            yield from (_Guess(sizes, [-1] * len(sizes)) for sizes in dict.fromkeys(by_axis))
        case "axis" | "axes":
            rank = max(len(x), len(stated))
            for axes in combinations(range(rank), count):
                yield _Guess(axes, [axis - rank for axis in axes])
        case "permutation":
            for order in permutations(range(len(x))):
                if tuple(x[axis] for axis in order) == stated:
                    yield _Guess(order, [axis - len(x) for axis in order])


def _as_value_of(tensor: Tensor, numbers: Sequence[int]) -> Array:
    return np.array(numbers, tensor.dtype.numpy).reshape(tensor.static_shape)


def _fixed(node: Node, tensors: Sequence[Tensor], guesses: Sequence[_Guess]) -> Node | None:
    """The node with these constants for operands, if it then gives the stated shapes."""
    constants = {}
    for tensor, (numbers, _) in zip(tensors, guesses, strict=True):
        if tensor.size != len(numbers):
            return None
        constants[tensor] = Tensor.constant(tensor.name, _as_value_of(tensor, numbers))
    fixed = node.rewired(constants)
    try:
        inference = infer(Graph((), node.outputs, (fixed,)))
    except ModelError:
        return None
    shapes = [tensor.shape for tensor in inference.graph.outputs]
    fits = inference.is_complete and shapes == [tensor.static_shape for tensor in node.outputs]
    return fixed if fits else None


def _with_any_margins(op: Pad) -> Settled | None:
    """The shape sets only the sum of each two margins. The kernel reads how they divide it."""
    paddings, stated, shape = op.paddings, op.output.static_shape, op.x.static_shape
    added = [after - before for after, before in zip(stated, shape, strict=False)]
    if (
        not shape
        or paddings.shape != (len(shape), 2)
        or len(stated) != len(shape)
        or min(added) < 0
    ):
        return None
    builder, kind = GraphBuilder(), paddings.dtype.numpy
    sums = builder.add("SUM", paddings, np.array([1], np.int32), keep_dims=True)
    agrees = builder.add(
        "LOGICAL_AND",
        builder.add("EQUAL", sums, np.array(added, kind)[:, np.newaxis], dtype=DType.BOOL),
        builder.add("GREATER_EQUAL", paddings, np.zeros((), kind), dtype=DType.BOOL),
    )
    example = np.array([[total // 2, total - total // 2] for total in added], kind)
    problem = f"{op.node}: tensor {paddings.name!r} does not add {format_shape(added)} in all"
    guard = Guard(paddings, example, _all(builder, agrees), problem)
    sized = replace(op.node, output_shape_hints=(Tensor("template", DType.BOOL, (0, *stated)),))
    return Settled([*_checks(builder, op.node), sized], [guard])


def _all(builder: GraphBuilder, truths: Tensor) -> Tensor:
    axes = np.arange(truths.rank, dtype=np.int32)
    return builder.add("REDUCE_ALL", truths, axes) if truths.rank else truths


def _checks(builder: GraphBuilder, checked: Node) -> list[Node]:
    return [replace(node, origin=checked.origin) for node in builder.graph().nodes]
