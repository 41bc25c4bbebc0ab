"""Holds a graph's bound operators while patterns among them are replaced by fused operators."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from roundel.compiler.selections import Selection
from roundel.ir import Dim, Node, Tensor
from roundel.ir.analysis import UseDef, live_nodes
from roundel.kernels.lowering.registry import LoweringContext
from roundel.kernels.view import NeedsStaticShapeError, View
from roundel.ops import Operator
from roundel.ops.tensor.reshape import Reshaping, Transpose
from roundel.passes.engine.editor import has_known_meaning


class FusedOp(Operator):
    """Several operators that one kernel computes. Errors and profiles cite the `anchor`."""

    def __init__(
        self,
        anchor: Operator,
        parts: Iterable[Operator],
        inputs: Iterable[Tensor | None],
        outputs: tuple[Tensor, ...],
    ) -> None:
        self.anchor, self.parts = anchor, [anchor, *parts]
        self.inputs, self.outputs = tuple(inputs), outputs
        self.node = Node(self.name, self.inputs, outputs, origin=anchor.node.origin)


class Alias(NamedTuple):
    """A tensor as a strided view of another tensor's buffer."""

    view: View
    #: For a result, the transposes and reshapes that the view makes needless.
    steps: tuple[Operator, ...] = ()

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.view.buffer, Tensor)
        return self.view.buffer

    def at(self, context: LoweringContext) -> View:
        return context.view(self.tensor).restrided(
            self.view.shape, self.view.strides, self.view.offset
        )


class OperatorGraph:
    """A use-def analysis in terms of operators, from which replaced operators are hidden.

    A replaced operator still counts as a use of its operands, which errs towards fusing less.
    """

    def __init__(self, operators: Sequence[Operator], outputs: Sequence[Tensor]) -> None:
        self.operators = operators
        #: The place of each original operator in the execution order.
        self.positions = {op: position for position, op in enumerate(operators)}
        self._bound = {op.node: op for op in operators}
        self._use_def = UseDef(self._bound, outputs)
        self._replacements: dict[Operator, Sequence[Operator]] = {}

    def is_available(self, op: Operator) -> bool:
        """Whether the operator is an original one that no pattern has taken."""
        return op in self.positions and op not in self._replacements

    def is_output(self, tensor: Tensor) -> bool:
        return self._use_def.is_output(tensor)

    def producer(self, tensor: Tensor) -> Operator | None:
        node = self._use_def.producers.get(tensor)
        op = self._bound[node] if node else None
        return op if op and self.is_available(op) and tensor in op.outputs else None

    def consumers(self, tensor: Tensor) -> list[Operator]:
        return [self._bound[node] for node in self._use_def.consumers(tensor)]

    def sole_consumer(self, tensor: Tensor) -> Operator | None:
        """Returns the available operator that alone uses the tensor, as just one operand."""
        if not self._use_def.has_one_use(tensor):
            return None
        op = next(iter(self.consumers(tensor)), None)
        return op if op and self.is_available(op) and op.node.operands.count(tensor) == 1 else None

    def has_one_use(self, tensor: Tensor) -> bool:
        return self.sole_consumer(tensor) is not None

    def source(self, tensor: Tensor) -> Alias:
        """Returns an input as a view, from before the transposes and reshapes that produce it."""
        found = Alias(View.dense(tensor))
        steps: tuple[Transpose | Reshaping, ...] = ()
        while (op := as_rearrangement(self.producer(tensor))) is not None:
            tensor, steps = op.x, (op, *steps)
            if view := view_through(tensor, steps):
                found = Alias(view)
        return found

    def destination(self, tensor: Tensor) -> Alias:
        """Returns a result as a view of its transposed or reshaped form, with contiguous rows."""
        found = Alias(View.dense(tensor))
        steps: tuple[Transpose | Reshaping, ...] = ()
        while (op := as_rearrangement(self.sole_consumer(tensor))) is not None:
            tensor, steps = op.output, (op, *steps)
            if (view := view_through(tensor, steps, backward=True)) and view.strides[-1] == 1:
                found = Alias(view, steps)
        return found

    def replace(self, parts: Iterable[Operator], at: Operator, *new: Operator) -> None:
        """Removes the parts, and puts the new operators where `at` stood."""
        self._replacements.update(dict.fromkeys(parts, ()))
        self._replacements[at] = new
        for op in new:
            self._bound[op.node] = op
            self._use_def.add(op.node)

    def fuse(self, fused: FusedOp) -> None:
        """Puts a fused operator where the last of its parts stood."""
        self.replace(fused.parts, max(fused.parts, key=self.positions.__getitem__), fused)

    def live_operators(self) -> list[Operator]:
        """Returns the operators after replacement and dead-code elimination."""
        nodes = [new.node for old in self.operators for new in self._replacements.get(old, [old])]
        return [self._bound[node] for node in live_nodes(nodes, self._use_def.outputs)]


def is_number(tensor: Tensor, number: float | Dim) -> bool:
    """Whether the tensor is a constant of this one element."""
    return tensor.size == 1 and tensor.value is not None and bool(tensor.value.item() == number)


def as_rearrangement(op: Operator | None) -> Transpose | Reshaping | None:
    return op if isinstance(op, Transpose | Reshaping) and has_known_meaning(op) else None


def view_through(
    tensor: Tensor, steps: Sequence[Transpose | Reshaping | Selection], *, backward: bool = False
) -> View | None:
    """Returns the tensor after the steps, or with them undone, if strides can express that."""
    view = View.dense(tensor)
    try:
        for op in steps:
            if isinstance(op, Transpose):
                view = view.transposed(np.argsort(op.order).tolist() if backward else op.order)
            elif isinstance(op, Selection):
                view = op.within(view)
            else:
                view = view.reshaped((op.x if backward else op.output).shape)
    except NeedsStaticShapeError:
        return None
    return view
