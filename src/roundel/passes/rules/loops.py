"""Simplifies the bodies of loops, as TensorFlow's converter writes them."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeVar

from roundel.ir import DType, Tensor
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.reshape import Reshaping
from roundel.ops.tensor.slicing import Slice
from roundel.passes.engine.build_helpers import int32, is_filled_with
from roundel.passes.engine.editor import Editor, decline, require, same_quantization
from roundel.passes.engine.registry import Use, rule

_Kind = TypeVar("_Kind", bound=Operator)
#: Returns the operator that computes a tensor. It must not rely on shapes, since slices of a
#: varying size leave every shape in a loop's body undecided.
Producers: TypeAlias = Callable[[Tensor], Operator | None]


def _producer(producers: Producers, tensor: Tensor, kind: type[_Kind]) -> _Kind:
    if not isinstance(found := producers(tensor), kind):
        decline(f"{tensor.name!r} does not come from a {kind.__name__}")
    return found


def _first_entry(producers: Producers, vector: Tensor, others: int) -> Tensor:
    """Returns the scalar i of a vector that is assembled as [i, others, others, ...]."""
    first, *rest = _producer(producers, vector, Concatenation).node.operands
    require(all(is_filled_with(part, others) for part in rest), "it slices another axis too")
    scalar = _producer(producers, first, Reshaping).x
    require(scalar.shape == () and scalar.dtype is DType.INT32, "the row is no int32 scalar")
    return scalar


def match_row_update(op: Concatenation, producers: Producers) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x, i and the row of CONCATENATION(x[:i], row, x[i + 1:]), or declines."""
    if len(op.node.operands) != 3 or op.axis not in (0, -op.output.rank):
        decline("it does not join three parts on the first axis")
    require(not op.fused_activation_function, "it has an activation")
    first, row, last = op.node.operands
    before, after = _producer(producers, first, Slice), _producer(producers, last, Slice)
    stack = before.x
    require(after.x is stack, "the slices are of two tensors")
    require(row.shape[:1] == (1,), "the middle part is not one row")
    require(is_filled_with(before.begin, 0) and is_filled_with(after.size, -1), "rows are left out")
    index = _first_entry(producers, before.size, -1)
    step = _producer(producers, _first_entry(producers, after.begin, 0), Add)
    is_next = step.a is index and not step.fused_activation_function and is_filled_with(step.b, 1)
    require(is_next, "the second slice does not start at the next row")
    tensors = stack, first, row, last
    require(all(same_quantization(t, op.output) for t in tensors), "it changes a scale")
    return stack, index, row


@rule("fuse_row_update", Concatenation, use=Use.DEFAULT, any_shape=True)
def row_update(op: Concatenation, g: Editor) -> Tensor:
    """CONCATENATION(x[:i], row, x[i + 1:]) = DYNAMIC_UPDATE_SLICE(x, row, [i, 0, ...])

    This is how a Keras layer stacks its outputs. The update works in place, where the concatenation
    copies the whole sequence at each step.
    """
    stack, index, row = match_row_update(op, g.producer_of_any_shape)
    # The outputs are declared, since no shape is inferred from undecided operands.
    corner = Tensor(g.fresh_name("corner"), DType.INT32, (stack.rank,))
    (corner,) = g.builder.add_all("MUL", [index, int32([1, *[0] * (stack.rank - 1)])], [corner])
    updated = replace(op.output, name=g.fresh_name("updated"), shape=stack.shape)
    return g.builder.add_all("DYNAMIC_UPDATE_SLICE", [stack, row, corner], [updated])[0]
