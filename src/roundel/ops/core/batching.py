"""Provides what batching rules (`Operator.vmap`) are written with, after JAX's vmap.

A batch holds several copies of a graph. Each tensor that depends on the inputs is replaced by
those of all the copies, concatenated along its first axis. An operator that treats the entries of
that axis alike is reused as it is. Any other gets a new leading axis for the copies.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from roundel.ir import Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.declaration import Operator
from roundel.ops.core.value import Value, int32s

#: An operator's outputs for all the copies in order, in any shape. None if the rule does not apply.
BatchResults: TypeAlias = Sequence[Value] | None


class Batch:
    def __init__(self, inputs: Iterable[Tensor], copies: int) -> None:
        self.tape, self.copies = GraphBuilder("step", require_shapes=True), copies
        #: The batched form of each tensor that differs between the copies.
        self.batched = {t: self.tape.value(replace(t, shape=self.batched_shape(t))) for t in inputs}

    def batched_shape(self, tensor: Tensor) -> tuple[int, ...]:
        first, *rest = tensor.static_shape or (1,)
        return (self.copies * first, *rest)

    def operand(self, tensor: Tensor, new_axis: bool = False) -> Value:
        """Returns the tensor for all the copies, which with `new_axis` get a leading axis."""
        shape = (self.copies, *tensor.static_shape)
        whole = self.batched.get(tensor) or self.tape.value(tensor).broadcast_to(shape)
        return whole.reshape(shape if new_axis else self.batched_shape(tensor))

    def indices(self, values: object) -> Value:
        return self.tape.value(int32s(values))

    def varies_only(self, op: Operator, tensor: Tensor) -> bool:
        """Checks that the copies share all of the operator's inputs but this one."""
        return all(t is tensor or t not in self.batched for t in op.node.operands)

    def apply(
        self, op: Operator, options: dict[str, int] | None = None, **new: Value
    ) -> list[Value]:
        """Adds the operator with some inputs replaced, by name."""
        named = zip(op.declared_inputs, op.node.inputs, strict=False)
        inputs = [new[name].tensor if name in new else tensor for name, tensor in named]
        return self.apply_to(op, inputs, options)

    def apply_to(
        self, op: Operator, inputs: Iterable[Tensor | None], options: dict[str, int] | None = None
    ) -> list[Value]:
        """Adds the operator with all its inputs replaced."""
        record = op.node.options
        if record and options:
            record = record.updated(options)
        node = replace(op.node, inputs=tuple(inputs), options=record)
        return list(map(self.tape.value, self.tape.add_node(node)))

    def per_image(self, op: Operator, x: Tensor) -> BatchResults:
        """Batches an operator whose input `x` already has a batch axis."""
        return self.apply(op, x=self.operand(x)) if self.varies_only(op, x) else None

    def per_row(self, op: Operator, x: Tensor) -> BatchResults:
        """Batches an operator that takes each row of its input `x` alone."""
        return self.apply(op, x=self.operand(x, x.rank < 2)) if self.varies_only(op, x) else None

    def broadcasting(self, op: Operator, least_rank: int, *required: Tensor) -> BatchResults:
        """Batches an operator whose inputs broadcast, if all the `required` ones are batched.

        An output with fewer than `least_rank` axes has none that broadcasts.
        """
        shape, operands = op.output.static_shape, op.node.operands

        def fits(tensor: Tensor) -> bool:
            if tensor in self.batched:
                return tensor.rank == len(shape) and tensor.shape[0] == shape[0]
            return tensor.rank < len(shape) or tensor.shape[0] == 1

        def aligned(tensor: Tensor) -> Value:
            ones = [1] * (len(shape) - tensor.rank)
            return self.batched[tensor].reshape([self.copies, *ones, *tensor.static_shape])

        all_fit = len(shape) >= least_rank and all(map(fits, operands))
        new = {t: self.batched[t] if all_fit else aligned(t) for t in operands if t in self.batched}
        if any(tensor not in new for tensor in required):
            return None
        return self.apply_to(op, (new[t].tensor if t in new else t for t in operands))
