"""Specializes nodes whose shape operands come at run time to the shapes that the file declares.

The operand's value is inferred from the declared shape, and guard nodes check on each run that the
actual operand agrees.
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
from roundel.ops.tensor.pad import Pad
from roundel.ops.tensor.reshape import Reshape

_MAX_CANDIDATES = 256


class OperandGuard(NamedTuple):
    """A run-time check that a shape operand has the value that the code was compiled for."""

    operand: Tensor
    #: A value that passes.
    example: Array
    #: A boolean that the added nodes compute.
    holds: Tensor
    #: What has gone wrong if it is false.
    problem: str
    #: The operand's position among the model's inputs, if it is one.
    input: int | None = None


class Specialization(NamedTuple):
    nodes: list[Node]
    guards: list[OperandGuard]


class _Candidate(NamedTuple):
    numbers: Sequence[int]
    #: An equivalent value for each number, such as an axis that counts from the end.
    synonyms: Sequence[int] | None = None


def specialize(node: Node) -> Specialization | None:
    """Specializes the node, if exactly one value of its operands gives the declared shapes."""
    op = OPERATORS[node.kind](node)
    unknown = op.unknown_shape_inputs
    # A dynamic batch takes its hint, as that of the inputs does.
    if not unknown or not all(is_static(output.shape[1:]) for output in node.outputs):
        return None
    if isinstance(op, Pad):
        return _specialize_pad(op)
    names = [n for n in op.shape_inputs if getattr(op, n) in unknown and any(_candidates(op, n))]
    tensors = [getattr(op, name) for name in names]
    tried = islice(product(*(_candidates(op, name) for name in names)), _MAX_CANDIDATES)
    fitting = [
        (fixed, candidates)
        for candidates in tried
        if (fixed := _with_constants(node, tensors, candidates))
    ]
    if not names or len(fitting) != 1:
        return None
    ((fixed, candidates),) = fitting
    builder, guards = GraphBuilder(), []
    for tensor, (numbers, synonyms) in zip(tensors, candidates, strict=True):
        value = _as_value_of(tensor, numbers)
        agrees = builder.add("EQUAL", tensor, value, dtype=DType.BOOL)
        if synonyms is not None:
            other = builder.add("EQUAL", tensor, _as_value_of(tensor, synonyms), dtype=DType.BOOL)
            agrees = builder.add("LOGICAL_OR", agrees, other)
        problem = f"{node}: tensor {tensor.name!r} does not hold {format_shape(numbers)}"
        guards.append(OperandGuard(tensor, value, _all(builder, agrees), problem))
    return Specialization([*_checks(builder, node), fixed], guards)


def _candidates(op: Any, name: str) -> Iterator[_Candidate]:
    """Yields the values of an operand that might give the declared shapes."""
    declared, count = op.output.static_shape, getattr(op, name).size
    x = op.x.static_shape if hasattr(op, "x") else ()
    match name:
        case "size" if isinstance(op, Resize):
            yield _Candidate(declared[1:3])
        case "shape" | "dims" | "output_shape" | "size":
            yield _Candidate(declared, [-1] * len(declared) if isinstance(op, Reshape) else None)
        case "multiples":
            yield _Candidate(
                [after // max(before, 1) for after, before in zip(declared, x, strict=False)]
            )
        case "depth" | "k" | "max_output_size":
            yield from (_Candidate([dim]) for dim in dict.fromkeys(declared))
        case "fft_length" if len(declared) > 1:
            yield _Candidate([declared[-2], max(2 * declared[-1] - 2, 1)])
        case "sizes":
            by_axis = zip(*(output.static_shape for output in op.outputs), strict=False)
            yield from (_Candidate(sizes, [-1] * len(sizes)) for sizes in dict.fromkeys(by_axis))
        case "axis" | "axes":
            rank = max(len(x), len(declared))
            for axes in combinations(range(rank), count):
                yield _Candidate(axes, [axis - rank for axis in axes])
        case "permutation":
            for order in permutations(range(len(x))):
                if tuple(x[axis] for axis in order) == declared:
                    yield _Candidate(order, [axis - len(x) for axis in order])


def _as_value_of(tensor: Tensor, numbers: Sequence[int]) -> Array:
    return np.array(numbers, tensor.dtype.numpy).reshape(tensor.static_shape)


def _with_constants(
    node: Node, tensors: Sequence[Tensor], candidates: Sequence[_Candidate]
) -> Node | None:
    """Returns the node with these constant operands, if it then gives the declared shapes."""
    constants = {}
    for tensor, (numbers, _) in zip(tensors, candidates, strict=True):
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


def _specialize_pad(op: Pad) -> Specialization | None:
    """Guards only each axis's total padding, since the kernel reads how it is split at run time."""
    paddings, declared, shape = op.paddings, op.output.static_shape, op.x.static_shape
    added = [after - before for after, before in zip(declared, shape, strict=False)]
    if (
        not shape
        or paddings.shape != (len(shape), 2)
        or len(declared) != len(shape)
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
    guard = OperandGuard(paddings, example, _all(builder, agrees), problem)
    sized = replace(op.node, output_shape_hints=(Tensor("template", DType.BOOL, (0, *declared)),))
    return Specialization([*_checks(builder, op.node), sized], [guard])


def _all(builder: GraphBuilder, conditions: Tensor) -> Tensor:
    axes = np.arange(conditions.rank, dtype=np.int32)
    return builder.add("REDUCE_ALL", conditions, axes) if conditions.rank else conditions


def _checks(builder: GraphBuilder, checked: Node) -> list[Node]:
    return [replace(node, origin=checked.origin) for node in builder.graph().nodes]
