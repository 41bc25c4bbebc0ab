"""What finding an idiom takes: who makes and reads each tensor, and views through reshapes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Node, Tensor
from roundel.kernels.lowering.registry import LoweringContext
from roundel.kernels.view import NeedsStaticShapeError, View
from roundel.ops import Operator
from roundel.ops.tensor.reshape_pad import Reshaping, Transpose


class FusedOp(Operator):
    """Only the compiler makes one. It is named for its anchor part, and the rest are its own."""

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
    """A tensor as it lies in the buffer of another."""

    view: View
    #: For a result, the operators that it no longer goes through.
    steps: tuple[Operator, ...] = ()

    @property
    def tensor(self) -> Tensor:
        assert isinstance(self.view.buffer, Tensor)
        return self.view.buffer

    def at(self, context: LoweringContext) -> View:
        return context.view(self.tensor).restrided(self.view.shape, self.view.strides)


class Wiring:
    def __init__(self, operators: Sequence[Operator], outputs: Sequence[Tensor]) -> None:
        self.operators, self._outputs = operators, set(outputs)
        self.places = {op: place for place, op in enumerate(operators)}
        self._makers = {tensor: op for op in operators for tensor in op.outputs}
        self.readers: dict[Tensor, list[Operator]] = defaultdict(list)
        for op in operators:
            for tensor in op.node.operands:
                self.readers[tensor].append(op)
        self._replaced: dict[Operator, Sequence[Operator]] = {}

    def is_free(self, op: Operator) -> bool:
        return op not in self._replaced

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._outputs

    def reader(self, tensor: Tensor) -> Operator | None:
        """The one that alone needs the tensor, and just once."""
        readers = self.readers[tensor]
        is_alone = len(readers) == 1 and not self.is_output(tensor)
        return readers[0] if is_alone and self.is_free(readers[0]) else None

    def maker(self, tensor: Tensor, *, private: bool = True) -> Operator | None:
        op = self._makers.get(tensor)
        return op if op and self.is_free(op) and (not private or self.reader(tensor)) else None

    def source(self, tensor: Tensor) -> Alias:
        """Looks back through the transposes and reshapes that strides can express."""
        found = Alias(View.dense(tensor))
        steps: tuple[Transpose | Reshaping, ...] = ()
        while (op := rearranging(self.maker(tensor, private=False))) is not None:
            tensor, steps = op.x, (op, *steps)
            if view := seen_through(tensor, steps):
                found = Alias(view)
        return found

    def destination(self, tensor: Tensor) -> Alias:
        """Looks ahead in the same way, for as long as the last axis stays in one piece."""
        found = Alias(View.dense(tensor))
        steps: tuple[Transpose | Reshaping, ...] = ()
        while (op := rearranging(self.reader(tensor))) is not None:
            tensor, steps = op.output, (op, *steps)
            if (view := seen_through(tensor, steps, backward=True)) and view.strides[-1] == 1:
                found = Alias(view, steps)
        return found

    def replace(self, parts: Iterable[Operator], place: Operator, *others: Operator) -> None:
        self._replaced.update(dict.fromkeys(parts, ()))
        self._replaced[place] = others
        for op in others:
            for tensor in op.node.operands:
                self.readers[tensor].append(op)

    def adopt(self, idiom: FusedOp) -> None:
        self.replace(idiom.parts, max(idiom.parts, key=self.places.__getitem__), idiom)

    def rewritten(self) -> list[Operator]:
        """Without what only the replaced operators needed."""
        needed, kept = set(self._outputs), []
        every = [new for old in self.operators for new in self._replaced.get(old, [old])]
        for op in reversed(every):
            if not needed.isdisjoint(op.node.outputs) or op.node.touches_state:
                needed.update(op.node.operands)
                kept.append(op)
        return kept[::-1]


def rearranging(op: Operator | None) -> Transpose | Reshaping | None:
    return op if isinstance(op, Transpose | Reshaping) and not op.unknown_shape_inputs else None


def seen_through(
    tensor: Tensor, steps: Sequence[Transpose | Reshaping], *, backward: bool = False
) -> View | None:
    """The tensor after the steps, or with them undone. None if strides cannot express that."""
    view = View.dense(tensor)
    try:
        for op in steps:
            if isinstance(op, Transpose):
                view = view.transposed(np.argsort(op.order).tolist() if backward else op.order)
            else:
                view = view.reshaped((op.x if backward else op.output).shape)
    except NeedsStaticShapeError:
        return None
    return view
