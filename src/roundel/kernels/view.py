"""Defines `View`, the strided window on a buffer through which kernels see all memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from roundel import lang
from roundel.ir import Array, Dim, DType, Shape, Tensor
from roundel.ir.dims import divide_exactly, is_static, product, shape_hint, size_hint
from roundel.lang.types import F16

_ELEMENTS = {
    DType.FLOAT32: lang.F32,
    DType.FLOAT64: lang.F64,
    DType.INT8: lang.I8,
    DType.UINT8: lang.U8,
    DType.BOOL: lang.U8,
    DType.INT16: lang.I16,
    DType.INT32: lang.I32,
    DType.INT64: lang.I64,
    DType.UINT16: lang.U16,
    DType.UINT32: lang.U32,
    DType.UINT64: lang.U64,
    # These are only copied as bits. Arithmetic unpacks them first, or uses `View.parts`.
    DType.FLOAT16: lang.U16,
    DType.BFLOAT16: lang.U16,
    DType.COMPLEX64: lang.U64,
}
#: An int8 value that is stored as unsigned, with its sign bit flipped, is this much greater.
UNSIGNED_OFFSET = 128
CACHE_LINE = 64


def element_of(dtype: DType) -> lang.Type:
    return _ELEMENTS[dtype]


class NeedsStaticShapeError(Exception):
    """A kernel needs this dimension at compile time, so the model is compiled for each shape."""


def require_static(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise NeedsStaticShapeError
    return dim


class Border(NamedTuple):
    """The padding, in pixels, around each image of an NHWC tensor. It holds `fill`."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0
    fill: int = 0

    @property
    def is_empty(self) -> bool:
        return not any(self[:4])

    def covers(self, other: Border) -> bool:
        wide_enough = all(own >= needed for own, needed in zip(self[:4], other[:4], strict=True))
        return other.is_empty or (wide_enough and self.fill == other.fill)


NO_BORDER = Border()


@dataclass(frozen=True)
class View:
    """A shape, strides and an offset in a buffer. Strides and offset count elements, not bytes."""

    #: The tensor that owns the storage or, in a kernel's cache key, the number of a parameter.
    buffer: Tensor | int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0
    #: Whether int8 is stored with its sign bit flipped, as x86's u8 × s8 dot product needs.
    stored_unsigned: bool = False
    border: Border = NO_BORDER
    #: Whether float32 values are stored as float16, which `dtype` then is.
    stored_half: bool = False

    @classmethod
    def dense(cls, tensor: Tensor, *, stored_unsigned: bool = False) -> View:
        return cls(
            tensor, tensor.dtype, tensor.shape, dense_strides(tensor.shape), 0, stored_unsigned
        )

    @classmethod
    def constant(cls, value: Array) -> View:
        return cls.dense(Tensor.constant("", value))

    @classmethod
    def scratch(cls, dtype: DType, shape: Shape, *, stored_unsigned: bool = False) -> View:
        """Returns a view of temporary memory that lives for one step of the program."""
        return cls.dense(Tensor("", dtype, shape), stored_unsigned=stored_unsigned)

    @classmethod
    def half_constant(cls, constant: View) -> View:
        """Returns a copy of a float32 constant that is stored as float16."""
        return cls.constant(np.array(constant.value, np.float16, order="C")).as_half()

    def as_half(self) -> View:
        return replace(self, dtype=DType.FLOAT16, stored_half=True)

    @property
    def element(self) -> lang.Type:
        """The type as stored."""
        if self.stored_half:
            return F16
        return lang.U8 if self.stored_unsigned else _ELEMENTS[self.dtype]

    @property
    def stored_offset(self) -> int:
        """The stored value minus the tensor's value: 128 if `stored_unsigned`, else 0."""
        return UNSIGNED_OFFSET if self.stored_unsigned else 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size_in_bytes(self) -> int:
        return size_hint(product(self.shape)) * self.element.bytes

    @property
    def value(self) -> Array | None:
        """The elements, if they are constant."""
        whole = self.buffer.value if isinstance(self.buffer, Tensor) else None
        if whole is None or not is_static([self.offset]):
            return None
        if not whole.flags.c_contiguous and self._is_all_of(whole):
            # Flattening a strided constant would copy it.
            return whole.reshape(shape_hint(self.shape))
        if not whole.flags.c_contiguous and (columns := self._columns_of(whole)) is not None:
            return whole[:, columns].reshape(shape_hint(self.shape))
        flat = whole.reshape(-1).view(self.dtype.numpy)
        steps = [size_hint(stride) * flat.itemsize for stride in self.strides]
        # A dynamic length that a constant was broadcast to has a stride of 0, so any will do.
        shape, start = shape_hint(self.shape), size_hint(self.offset) * flat.itemsize
        return np.ndarray(shape, flat.dtype, flat, 0 if 0 in shape else start, steps)

    @property
    def is_constant(self) -> bool:
        """Whether it has a `value`. This does not compute or decode one."""
        is_tensor_constant = isinstance(self.buffer, Tensor) and self.buffer.is_constant
        return is_tensor_constant and is_static([self.offset])

    def _is_all_of(self, whole: Array) -> bool:
        """Checks that this views each of the array's elements, in order."""
        (merged,) = merge_axes([self])
        run = merged.shape, merged.strides, self.offset, self.dtype.numpy
        return run == ((whole.size,), (1,), 0, whole.dtype)

    def _columns_of(self, whole: Array) -> slice | None:
        """Returns which columns of a matrix this views, if it views all their rows."""
        (merged,), first = merge_axes([self]), size_hint(self.offset)
        if whole.ndim != 2 or whole.dtype != self.dtype.numpy or merged.rank != 2:
            return None
        end = first + size_hint(merged.shape[1])
        has_all_rows = (merged.shape[0], *merged.strides) == (*whole.shape, 1)
        return slice(first, end) if has_all_rows and end <= whole.shape[1] else None

    def parts(self) -> View:
        """Views complex numbers as floats, with a last axis for the real and imaginary parts."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return View(self.buffer, DType.FLOAT32, (*self.shape, 2), strides, 2 * self.offset)

    def stored_constant(self, value: float) -> View:
        """Returns a scalar constant that stores `value` as this view would."""
        dtype = DType.UINT8 if self.stored_unsigned else self.dtype
        constant = View.constant(np.array(value + self.stored_offset, dtype.numpy))
        return constant.as_half() if self.stored_half else constant

    def offset_of(self, position: Sequence[Dim]) -> Dim:
        """Returns the offset from the first element to a position on the leading axes."""
        total: Dim = 0
        for index, stride in zip(position, self.strides, strict=False):
            total = total + index * stride
        return total

    def restrided(
        self, shape: Sequence[Dim], strides: Sequence[Dim], extra_offset: Dim = 0
    ) -> View:
        offset = self.offset + extra_offset
        place = tuple(shape), tuple(strides), offset
        return View(
            self.buffer, self.dtype, *place, self.stored_unsigned, stored_half=self.stored_half
        )

    def transposed(self, order: Sequence[int]) -> View:
        return self.restrided([self.shape[a] for a in order], [self.strides[a] for a in order])

    def adjoint(self) -> View:
        """Swaps the last two axes."""
        *batch, rows, columns = range(self.rank)
        return self.transposed([*batch, columns, rows])

    def sliced(self, axis: int, start: Dim, length: Dim) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.restrided(shape, self.strides, start * self.strides[axis])

    def stepped(self, axis: int, start: Dim, length: Dim, step: int) -> View:
        strides = (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :])
        sliced = self.sliced(axis, start, length)
        return sliced.restrided(sliced.shape, strides)

    def reversed(self, axis: int) -> View:
        strides = (*self.strides[:axis], -self.strides[axis], *self.strides[axis + 1 :])
        return self.restrided(self.shape, strides, (self.shape[axis] - 1) * self.strides[axis])

    def divided(self, axis: int, *lengths: Dim) -> View:
        """Splits one axis into several, whose dimensions multiply to the original."""
        steps = (step * self.strides[axis] for step in dense_strides(lengths))
        shape = (*self.shape[:axis], *lengths, *self.shape[axis + 1 :])
        return self.restrided(shape, (*self.strides[:axis], *steps, *self.strides[axis + 1 :]))

    def at(self, index: Dim, axis: int = 0) -> View:
        """Selects one index of an axis, and drops the axis."""
        shape, strides = ((*both[:axis], *both[axis + 1 :]) for both in (self.shape, self.strides))
        return self.restrided(shape, strides, index * self.strides[axis])

    def expanded(self, axis: int) -> View:
        """Inserts an axis of size 1."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self.restrided(shape, strides)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        added = len(shape) - self.rank
        strides: list[Dim] = [0] * added
        for own, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True):
            if own not in (1, wanted):
                raise NeedsStaticShapeError
            strides.append(stride if own == wanted else 0)
        return self.restrided(shape, strides)

    def reshaped(self, shape: Sequence[Dim]) -> View:
        """Reshapes without copying. Axes that merge must be evenly spaced in memory."""
        if self.strides == dense_strides(self.shape):
            return self.restrided(shape, dense_strides(shape))
        (merged,) = merge_axes([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides: list[Dim] = []
        left: Dim | None = 1
        stride: Dim = 0
        for length in reversed(shape):
            if left == 1 and length != 1:
                left, stride = runs.pop()
            strides.append(stride)
            left = divide_exactly(left or 0, length)
            if left is None:
                raise NeedsStaticShapeError
            stride = stride * length
        return self.restrided(shape, strides[::-1])


def dense_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def merge_axes(views: Sequence[View]) -> list[View]:
    """Coalesces axes that are contiguous in all views of one shape, and drops axes of size 1."""
    shape: list[Dim] = []
    columns: list[list[Dim]] = []
    for axis, length in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if length == 1:
            continue
        if columns and columns[-1] == [stride * length for stride in strides]:
            length = length * shape.pop()
            columns.pop()
        shape.append(length)
        columns.append(strides)
    return [
        view.restrided(shape, [column[number] for column in columns])
        for number, view in enumerate(views)
    ]


def as_rows(views: Sequence[View], widths: Sequence[int] = ()) -> list[View]:
    """Coalesces axes but keeps at least two: the first for threads, the last for vectors."""
    merged = merge_axes(views)
    if merged[0].rank > 1:
        return merged
    length = product(merged[0].shape)
    known = product(dim for dim in views[0].shape if isinstance(dim, int))
    rows: Dim = 1
    width = length
    for candidate in (*widths, 1024, 512, 256, known):
        if candidate != 1 and (quotient := divide_exactly(length, candidate)) is not None:
            rows, width = quotient, candidate
            break
    steps = [view.strides[0] if view.rank else 1 for view in merged]
    return [v.restrided((rows, width), (s * width, s)) for v, s in zip(merged, steps, strict=True)]
