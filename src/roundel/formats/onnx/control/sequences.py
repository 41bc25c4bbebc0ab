"""Represents ONNX's sequences and optionals by tensors, so that the model has only those.

A sequence whose length is known at import is a list of values. Any other is one tensor, in which
the elements are stacked. If they differ in size they are padded, and a table holds their shapes.
An optional is its element, or `ABSENT`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import NoReturn, TypeAlias

from roundel.errors import UnsupportedError
from roundel.formats.onnx.arrays import concat, fill, positions, scalar, wrap_negative
from roundel.ir import Dim, DType
from roundel.ir.dims import maximum
from roundel.ops.core.checks import expect
from roundel.ops.core.shapes import common_dims
from roundel.ops.core.value import Value, int32s, stack, where

#: The shape of every element of a sequence, with None where they may differ.
ElementShape: TypeAlias = tuple[Dim | None, ...]


class Absent(Enum):
    """An optional without an element."""

    ABSENT = 0


ABSENT = Absent.ABSENT


@dataclass(frozen=True)
class Stacked:
    """A sequence as one tensor, whose first axis counts the elements."""

    tensor: Value
    element_shape: ElementShape
    #: An int32 matrix with each element's shape, if they may differ.
    shapes: Value | None = None

    @classmethod
    def of(cls, tensor: Value) -> "Stacked":
        return cls(tensor, tensor.shape[1:])

    @property
    def length(self) -> Value:
        return self.tensor.builder.dim_value(self.tensor.shape[0])

    def shape_table(self) -> Value:
        count, *dims = self.tensor.shape
        builder = self.tensor.builder
        return self.shapes or builder.shape_value(dims).broadcast_to([count, len(dims)])

    def index(self, position: Value) -> Value:
        """Returns a position, which may count from the end, as an index."""
        return wrap_negative(scalar(position), self.length)

    def at(self, index: Value) -> Value:
        element = self.tensor.take(index)
        if self.shapes is None:
            return element
        return _cropped(element, self.shapes.take(index), self.element_shape)

    def take(self, indices: Value) -> "Stacked":
        shapes = self.shapes and self.shapes.take(indices)
        return Stacked(self.tensor.take(indices), self.element_shape, shapes)

    def stacked(self) -> Value:
        """Returns the elements along a new first axis. They must have one shape."""
        return self._without_padding(range(len(self.element_shape)))

    def concatenated(self, axis: int) -> Value:
        rank = len(self.element_shape)
        expect(-rank <= axis < rank, f"its elements have no axis {axis}")
        axis %= rank
        rows = self._without_padding([a for a in range(rank) if a != axis]).moveaxis(0, axis)
        count, size = rows.shape[axis : axis + 2]
        merged = rows.reshape([*rows.shape[:axis], count * size, *rows.shape[axis + 2 :]])
        if self.element_shape[axis] is not None:
            return merged
        is_used = positions(rows.builder, size) < self.shape_table().narrow(1, axis, 1)
        used = is_used.reshape([count * size]).apply("WHERE", dtype=DType.INT64)
        return merged.take(used.squeeze(1), axis)

    def _without_padding(self, axes: Sequence[int]) -> Value:
        """Crops axes on which the elements must agree. If they do not, an index is out of range."""
        padded = [axis for axis in axes if self.element_shape[axis] is None]
        if self.shapes is None or not padded:
            return self.tensor
        sizes = self.shapes.take(int32s(padded), 1)
        largest = sizes.reduce("REDUCE_MAX", 0, keepdims=True).maximum(0)
        agree = sizes.equal(largest).reduce("REDUCE_ALL", [0, 1])
        agreed = largest.take((~agree).astype(DType.INT32))
        dims, builder = list(enumerate(self.tensor.shape, -1)), self.tensor.builder
        box = [
            agreed.take(padded.index(a)) if a in padded else builder.dim_value(d) for a, d in dims
        ]
        return _cropped(self.tensor, stack(box, 0), [None if a in padded else d for a, d in dims])


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known at import."""

    elements: tuple[Value, ...]
    #: The same sequence as one tensor, if that costs less than joining the elements.
    as_stacked: Stacked | None = None


@dataclass(frozen=True)
class Appended:
    """In a loop's body, the elements that have been appended to a sequence that is not read."""

    #: Makes the loop be traced again, with the whole sequence among its variables.
    demand_whole: Callable[[], NoReturn]
    elements: tuple[Value, ...] = ()


TensorSequence: TypeAlias = Listed | Stacked
#: Whatever a name in an ONNX graph can stand for.
Item: TypeAlias = Value | TensorSequence | Appended | Absent


def as_sequence(item: Item) -> TensorSequence:
    if isinstance(item, Appended):
        item.demand_whole()
    expect(isinstance(item, Listed | Stacked), "it takes a sequence, but gets none")
    assert isinstance(item, Listed | Stacked)
    return item


def as_tensor(item: Item) -> Value:
    expect(isinstance(item, Value), "it takes a tensor, but gets a sequence or an empty optional")
    assert isinstance(item, Value)
    return item


def is_empty_list(item: Item) -> bool:
    return isinstance(item, Listed) and not item.elements


def common_shape(a: ElementShape, b: ElementShape) -> ElementShape:
    if len(a) != len(b):
        raise UnsupportedError("with a sequence of dynamic length whose elements differ in rank")
    return common_dims(a, b)


def as_stacked(sequence: TensorSequence) -> Stacked:
    if isinstance(sequence, Stacked):
        return sequence
    expect(sequence.elements, "its sequence is empty")
    return sequence.as_stacked or joined([Stacked.of(x.expand_dims(0)) for x in sequence.elements])


def empty_stack(zero: Value, element_shape: ElementShape) -> Stacked:
    return Stacked.of(fill(zero, [0, *(0 if dim is None else dim for dim in element_shape)]))


def joined(sequences: Sequence[TensorSequence]) -> Stacked:
    """Returns the elements of all the sequences, one after another."""
    parts = [as_stacked(part) for part in sequences if not is_empty_list(part)]
    element_shape = reduce(common_shape, (part.element_shape for part in parts))
    if None not in element_shape:
        return Stacked(concat([part.tensor for part in parts], 0), element_shape)
    columns = zip(*(part.tensor.shape[1:] for part in parts), strict=True)
    largest = [reduce(maximum, dims) for dims in columns]
    tensor = concat([_padded(part.tensor, largest) for part in parts], 0)
    return Stacked(tensor, element_shape, concat([part.shape_table() for part in parts], 0))


def reordered(sequence: Stacked, count: Dim, source: Callable[[Value], Value]) -> Stacked:
    """Returns `count` elements, where `source` maps their indices to those in the sequence."""
    return sequence.take(source(positions(sequence.tensor.builder, count)))


def inserted(sequence: TensorSequence, element: Value, position: Value | None) -> TensorSequence:
    if isinstance(sequence, Listed) and (
        position is None or position.number is not None or not sequence.elements
    ):
        elements, count = list(sequence.elements), len(sequence.elements)
        index = count if position is None or position.number is None else int(position.number)
        expect(abs(index) <= count, f"position {index} is outside a sequence of {count}")
        elements.insert(index, element)
        return Listed(tuple(elements))
    longer = joined([sequence, Listed((element,))])
    if position is None:
        return longer
    last = longer.length - 1
    at = _checked(wrap_negative(scalar(position), last), longer)
    return reordered(
        longer, longer.tensor.shape[0], lambda i: where(i < at, i, where(i > at, i - 1, last))
    )


def appended(sequence: Item, element: Item) -> Item:
    if isinstance(sequence, Appended):
        return Appended(sequence.demand_whole, (*sequence.elements, as_tensor(element)))
    return inserted(as_sequence(sequence), as_tensor(element), None)


def erased(sequence: TensorSequence, position: Value) -> TensorSequence:
    if isinstance(sequence, Listed) and position.number is not None:
        index = _listed_index(sequence, position.number)
        return Listed(sequence.elements[:index] + sequence.elements[index + 1 :])
    whole = as_stacked(sequence)
    at = _checked(whole.index(position), whole)
    return reordered(
        whole, maximum(whole.tensor.shape[0] - 1, 0), lambda i: where(i < at, i, i + 1)
    )


def element_at(sequence: TensorSequence, position: Value) -> Value:
    if isinstance(sequence, Listed) and position.number is not None:
        return sequence.elements[_listed_index(sequence, position.number)]
    whole = as_stacked(sequence)
    return whole.at(whole.index(position))


def _listed_index(sequence: Listed, position: float) -> int:
    count = len(sequence.elements)
    expect(-count <= position < count, f"position {position} is outside a sequence of {count}")
    return int(position) % count


def _checked(index: Value, sequence: Stacked) -> Value:
    """Returns the index in int32, by a GATHER that refuses one outside the sequence."""
    return positions(index.builder, sequence.tensor.shape[0]).take(index)


def _cropped(x: Value, sizes: Value, shape: Sequence[Dim | None]) -> Value:
    return x.apply("SLICE", int32s([0] * x.rank), sizes, shape=shape)


def _padded(x: Value, element_shape: Sequence[Dim]) -> Value:
    shape = (x.shape[0], *element_shape)
    if shape == x.shape:
        return x
    added = x.builder.shape_value([whole - dim for whole, dim in zip(shape, x.shape, strict=True)])
    return x.apply("PAD", stack([x.coerce(int32s([0] * x.rank)), added], 1), shape=shape)
