"""Arithmetic on tensors of known shape that records operators. Derivatives are written in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, TypeAlias

import numpy as np

from roundel.errors import located
from roundel.ir import Array, DType, Node, Tensor
from roundel.ops.core.declaration import bind, make_node, require_static

Operand: TypeAlias = "Term | Array | float"
#: For the first inputs of an operator, in order. None is zero.
Gradients: TypeAlias = "Sequence[Term | None]"


def int32s(numbers: Any) -> Array:
    return np.array(numbers, np.int32)


class Tape:
    """The nodes so far, each checked and with its shapes inferred."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: What new tensors are named after, and the place in the file that new nodes cite.
        self.subject = "step"
        self.origin: int | None = None

    def about(self, node: Node, role: str = "") -> None:
        self.subject, self.origin = node.outputs[0].name + role, node.origin

    def term(self, given: Tensor | Operand) -> Term:
        if isinstance(given, Term):
            return given
        if not isinstance(given, Tensor):
            value = given if isinstance(given, np.ndarray) else np.array(given, np.float32)
            given = Tensor.constant(f"{self.subject}/constant", value)
        return Term(self, given)

    def terms(self, tensors: Iterable[Tensor | None]) -> list[Term | None]:
        return [Term(self, tensor) if tensor else None for tensor in tensors]

    def zeros(self, shape: Sequence[int]) -> Term:
        return self.term(0.0).broadcast(shape)

    def add(self, node: Node) -> list[Term]:
        """Adds the node with new outputs, which are like its own but for their shapes."""
        with located(node):
            shapes = [tuple(map(require_static, shape)) for shape in bind(node).infer_all()]  # type: ignore[arg-type]
            outputs = tuple(replace(t, shape=s) for t, s in zip(node.outputs, shapes, strict=True))
            for tensor in outputs:
                tensor.check_limits()
        self.nodes.append(replace(node, outputs=outputs))
        return [Term(self, tensor) for tensor in outputs]

    def apply(
        self, op: str, *operands: Operand | None, like: Term | DType = DType.FLOAT32, **options: Any
    ) -> Term:
        """`like` gives the result's type and any quantization."""
        name = f"{self.subject}/{op.lower()}{len(self.nodes)}"
        if isinstance(like, Term):
            output = Tensor(name, like.tensor.dtype, (), like.tensor.quantization)
        else:
            output = Tensor(name, like, ())
        inputs = [None if operand is None else self.term(operand).tensor for operand in operands]
        return self.add(replace(make_node(op, inputs, output, **options), origin=self.origin))[0]


@dataclass(frozen=True, eq=False)
class Term:
    tape: Tape
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.static_shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> int:
        return prod(self.shape)

    def apply(self, op: str, *others: Operand | None, **options: Any) -> Term:
        return self.tape.apply(op, self, *others, **{"like": self, **options})

    def __add__(self, other: Operand) -> Term:
        return self.apply("ADD", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("SUB", other)

    def __rsub__(self, other: float) -> Term:
        return self.tape.apply("SUB", other, self)

    def __mul__(self, other: Operand) -> Term:
        return self if isinstance(other, float | int) and other == 1 else self.apply("MUL", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("DIV", other)

    def __neg__(self) -> Term:
        return self.apply("NEG")

    def __gt__(self, other: float) -> Term:
        return self.apply("GREATER", other, like=DType.BOOL)

    def __lt__(self, other: float) -> Term:
        return self.apply("LESS", other, like=DType.BOOL)

    def equals(self, other: Operand) -> Term:
        return self.apply("EQUAL", other, like=DType.BOOL)

    def choose(self, where_true: Operand, otherwise: Operand) -> Term:
        return self.tape.apply("SELECT_V2", self, where_true, otherwise)

    def cast(self, dtype: DType = DType.FLOAT32) -> Term:
        return self if self.tensor.dtype is dtype else self.apply("CAST", like=dtype)

    def clamped(self, low: float, high: float) -> Term:
        raised = self.apply("MAXIMUM", low) if low > -inf else self
        return raised.apply("MINIMUM", high) if high < inf else raised

    def unless_clamped(self, result: Term, low: float, high: float) -> Term:
        """This gradient, but zero where the result has come to rest on a bound."""
        above = (result > low).choose(self, 0.0) if low > -inf else self
        return (result < high).choose(above, 0.0) if high < inf else above

    def matmul(self, other: Operand, left: bool = False, right: bool = False) -> Term:
        """`left` and `right` transpose the operands."""
        return self.apply("BATCH_MATMUL", other, adjoint_lhs=left, adjoint_rhs=right)

    def reduced(self, op: str, axes: Iterable[int]) -> Term:
        """The axes stay, with a length of 1."""
        long = [axis for axis in axes if self.shape[axis] != 1]
        return self.apply(op, int32s(long), keep_dims=True) if long else self

    def sum(self, *axes: int) -> Term:
        return self.reduced("SUM", axes)

    def mean(self, *axes: int) -> Term:
        return self.reduced("MEAN", axes)

    def summed_to(self, shape: Sequence[int]) -> Term:
        """Undoes broadcasting from the shape."""
        aligned = (1,) * (self.rank - len(shape)) + tuple(shape)
        return self.sum(*(axis for axis, n in enumerate(aligned) if n == 1)).reshaped(shape)

    def reshaped(self, shape: Sequence[int]) -> Term:
        return self if tuple(shape) == self.shape else self.apply("RESHAPE", int32s(shape))

    def broadcast(self, shape: Sequence[int]) -> Term:
        if prod(shape) == self.size:
            return self.reshaped(shape)
        return self.apply("BROADCAST_TO", int32s(shape))

    def transposed(self, order: Iterable[int]) -> Term:
        axes = list(order)
        return self if axes == sorted(axes) else self.apply("TRANSPOSE", int32s(axes))

    def reversed(self, *axes: int) -> Term:
        long = [axis for axis in axes if self.shape[axis] != 1]
        return self.apply("REVERSE_V2", int32s(long)) if long else self

    def joined(self, others: Sequence[Term], axis: int) -> Term:
        return self.apply("CONCATENATION", *others, axis=axis) if others else self

    def box(self, firsts: Sequence[int], shape: Sequence[int]) -> Term:
        if tuple(shape) == self.shape:
            return self
        return self.apply("SLICE", int32s(firsts), int32s(shape))

    def cut(self, axis: int, first: int, length: int) -> Term:
        firsts, shape = [0] * self.rank, list(self.shape)
        firsts[axis], shape[axis] = first, length
        return self.box(firsts, shape)

    def split(self, count: int, axis: int) -> list[Term]:
        if count == 1:
            return [self]
        parts = [
            replace(self.tensor, name=f"{self.tensor.name}/{n}", data=None) for n in range(count)
        ]
        inputs = [self.tape.term(int32s(axis)).tensor, self.tensor]
        node = make_node("SPLIT", inputs, *parts, num_splits=count)
        return self.tape.add(replace(node, origin=self.tape.origin))

    def placed(self, firsts: Sequence[int], shape: Sequence[int], among: float = 0.0) -> Term:
        """With its corner at `firsts` in a tensor of that shape. What falls outside is cut off."""
        starts = np.maximum(np.negative(firsts), 0)
        lengths = np.minimum(self.shape, np.subtract(shape, firsts)) - starts
        if (lengths <= 0).any():
            return self.tape.term(among).broadcast(shape)
        kept, before = self.box(starts.tolist(), lengths.tolist()), np.maximum(firsts, 0)
        margins = int32s([before, shape - before - lengths]).T
        if not margins.any():
            return kept
        return kept.apply("PADV2", margins, among) if among else kept.apply("PAD", margins)

    def spread(self, steps: Sequence[int]) -> Term:
        """With each entry of an axis followed by zeros, up to that axis's step."""
        result = self
        for axis, step in enumerate(steps):
            shape = result.shape
            if step > 1 and shape[axis] > 1:
                outer, inner = prod(shape[: axis + 1]), prod(shape[axis + 1 :])
                gapped = result.reshaped([outer, inner]).placed([0, 0], [outer, step * inner])
                result = gapped.reshaped([*shape[:axis], shape[axis] * step, *shape[axis + 1 :]])
        return result
