"""Defines the base classes of data-movement operators, which only copy elements."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ops.core.checks import (
    CARRIED_TYPES,
    INDEX_TYPES,
    expect_zero_point_in_range,
)
from roundel.ops.core.declaration import Operator, TypeSignature
from roundel.ops.core.traits import Forms, ScaleRule, ValueFlow
from roundel.ops.math.conversion import needs_rescaling, rescale

#: In `each_type`, stands for the type of the elements.
DATA = None
INDEX = INDEX_TYPES


def each_type(
    *entries: DType | tuple[DType, ...] | None, among: Sequence[DType] = CARRIED_TYPES
) -> Sequence[TypeSignature]:
    return [tuple(entry or dtype for entry in entries) for dtype in among]


def scalar_like(tensor: Tensor, number: int = 0) -> Array:
    """Returns a scalar of the tensor's type that holds `number`, or else the empty string."""
    return np.array(b"" if tensor.dtype is DType.STRING else number, tensor.dtype.numpy)


def zero_of(tensor: Tensor) -> Array:
    """Returns the stored value that means zero: the zero point, if the tensor is quantized."""
    expect_zero_point_in_range(tensor)
    return scalar_like(tensor, tensor.zero_point)


def filled(tensor: Tensor, value: Array) -> Array:
    return np.full(tensor.static_shape, value.reshape(()), tensor.dtype.numpy)


def subarray(x: Array, corner: Iterable[int], shape: Sequence[int]) -> Array:
    """Returns a view of x that has the given shape and starts at `corner`."""
    box = tuple(slice(first, first + n) for first, n in zip(corner, shape, strict=True))
    return x[box] if box else x


class DataMovement(Operator):
    """An operator each of whose output elements is a copy of an input element."""

    exact_in_floats = True

    #: Whether values are converted if the two ends differ in scale or zero point. Otherwise the
    #: stored values are copied whatever they mean, as TFLite copies them.
    rescales: ClassVar[bool] = False
    keeps_range = True
    value_flow = ValueFlow.COPIED
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.SHARED

    @property
    def sources(self) -> Sequence[Tensor]:
        """The inputs whose elements are moved."""
        raise NotImplementedError

    def check(self) -> None:
        for source in self.sources:
            for output in self.outputs:
                self.converts(source, output)

    def converts(self, source: Tensor, output: Tensor) -> bool:
        return self.rescales and needs_rescaling(source, output)

    def requantized(self, x: Array, source: Tensor, output: Tensor) -> Array:
        """Requantizes values of `source` to the scale of `output`, if the operator rescales."""
        return np.asarray(rescale(x, source, output)) if self.converts(source, output) else x


class UnaryDataMovement(DataMovement):
    """Moves the elements of its first input to its one output."""

    x: Tensor

    @property
    def sources(self) -> Sequence[Tensor]:
        return [self.x]

    def arrange(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        """Computes an output that is not empty. `x` already has the output's scale."""
        raise NotImplementedError

    def evaluate(self, x: Array, *others: Array | None) -> Array:
        if 0 in self.output.shape:
            return np.empty(self.output.static_shape, x.dtype)
        return self.arrange(self.requantized(x, self.x, self.output), *others)
