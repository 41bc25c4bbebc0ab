"""Declares the reshapes and TRANSPOSE."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from roundel.errors import ModelError
from roundel.ir import Array, Dim, Shape, Tensor
from roundel.ir.dims import (
    always_at_most,
    divide_exactly,
    format_shape,
    is_negative,
    is_static,
    maximum,
    minimum,
    product,
    size_hint,
    surely_differ,
)
from roundel.ir.guards import assume_at_most, assume_equal, can_assume, must_be_at_most, must_equal
from roundel.ir.tensor import MAX_TENSOR_BYTES
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import (
    expect,
    expect_one_element,
    known_dims,
    known_list,
    resolve_axes,
    resolve_axis,
)
from roundel.ops.core.declaration import InferredShape, ShapeUndecidedError
from roundel.ops.core.dim_cases import is_read_from_data
from roundel.ops.core.registry import operator
from roundel.ops.core.shapes import with_minus_ones
from roundel.ops.core.traits import (
    Forms,
    ScaleRule,
    Support,
    ValueFlow,
    Versions,
)
from roundel.ops.core.value import Gradients, Value
from roundel.ops.tensor.base import (
    DATA,
    INDEX,
    UnaryDataMovement,
    each_type,
)


class Reshaping(UnaryDataMovement):
    """The base of operators that keep the elements and their order, and change only the shape."""

    @property
    def keeps_bytes(self) -> bool:
        """Whether the output can alias the input's buffer."""
        return not self.converts(self.x, self.output)

    def arrange(self, x: Array, *_: Array | None) -> Array:
        return x.reshape(self.output.static_shape)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [g.reshape(x.shape)]

    def vmap(self, batch: Batch) -> BatchResults:
        return [batch.operand(self.x)] if self.keeps_bytes else None


def _usual_reshape(shape: Shape, asked: Sequence[Dim]) -> list[Dim] | None:
    """Resolves 0 and -1, if it may be assumed that no symbol is either and no divisor is 0."""
    size, wanted = product(shape), list(asked)
    if 0 in asked and size != 0:
        if not assume_at_most(1, size):
            return None
        wanted[: len(shape)] = (ours or kept for ours, kept in zip(asked, shape, strict=False))
    given = product(length for length in wanted if length != -1)
    rest = divide_exactly(size, given) if -1 in wanted else None
    symbolic = [dim for dim in asked if not isinstance(dim, int)]
    # A 0 stands for itself if the input is empty, as it then is if the sizes divide it.
    is_factor = given == size or rest is not None
    may_be_free = -1 not in wanted and any(map(is_read_from_data, symbolic))
    at_most = always_at_most if may_be_free and not is_factor else assume_at_most
    if not all(at_most(0 if is_factor else 1, dim) for dim in symbolic):
        return None
    if -1 not in wanted:
        return wanted
    if rest is None:
        if given == 0 or (can_assume() and not assume_at_most(1, given)):
            return None
        rest = size // given
    elif can_assume() and not _keeps_symbols(shape, wanted) and not assume_at_most(1, given):
        return None
    return [rest if length == -1 else length for length in wanted]


def _keeps_symbols(shape: Shape, wanted: Sequence[Dim]) -> bool:
    """Whether only static axes change, in which case -1 means the same for an empty input."""
    before, after = (Counter(d for d in s if not isinstance(d, int)) for s in (shape, wanted))
    return before == after and 0 not in shape


def _exact_reshape(shape: Shape, asked: Sequence[Dim]) -> list[Dim] | None:
    """Resolves 0 and -1 by arithmetic, whichever entries turn out to hold them."""
    size, is_free = product(shape), list(map(is_negative, asked))
    if not must_be_at_most(sum(is_free), 1):
        return None
    wanted = [maximum(dim, -dim) for dim in asked]
    for axis, kept in enumerate(shape[: len(asked)]):
        is_kept = minimum(size, 1) * is_negative(wanted[axis] - 1)
        # No tensor passes this limit. It makes one symbol of the sum, so that products stay short.
        wanted[axis] = minimum(wanted[axis] + kept * is_kept, MAX_TENSOR_BYTES + 1)
    # With no elements any size would do. TFLite finds it among the dimensions that are not 0.
    before, after = (product(maximum(dim, 1) for dim in dims) for dims in (shape, wanted))
    rest = (before * is_negative(product(wanted) - 1) + size) // after
    # The maximum likewise makes one symbol of each size.
    return [maximum(dim + (rest - 1) * free, 0) for dim, free in zip(wanted, is_free, strict=True)]


@operator("RESHAPE", options="ReshapeOptions")
class Reshape(Reshaping):
    """The shape is the second input if that is a vector, else the option. One entry may be -1.

    As in ONE, a 0 keeps that dimension unless the input is empty, and a node that gives
    no shape takes the one that its output is declared with.
    """

    shape: Tensor | None
    new_shape: tuple[int, ...] = ()

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("shape",)
    one_scale = ScaleRule.SHARED
    litert = Support()
    tflite_micro = Support("numbers float16 uint32 uint64 bool complex64", indices="int64")

    def _asked(self) -> Sequence[Dim]:
        if self.shape is not None and (self.shape.rank == 1 or not self.new_shape):
            return known_dims(self.shape)
        if not self.new_shape and (self.node.options is None or surely_differ(self.x.size, 1)):
            return with_minus_ones(self.output.shape)
        # Old converters wrote a scalar's shape as [0].
        return [] if self.new_shape == (0,) and self.x.size == 1 else self.new_shape

    def infer(self) -> InferredShape:
        x, asked = self.x, self._asked()
        shape = None
        if asked.count(-1) <= 1 and all(must_be_at_most(-1, dim) for dim in asked):
            shape = _usual_reshape(x.shape, asked)
            if shape is None:
                if not is_static([*x.shape, *asked]) and not can_assume():
                    raise ShapeUndecidedError
                shape = _exact_reshape(x.shape, asked)
        if shape is None or not must_equal(x.size, product(shape)):
            raise ModelError(f"tensor {x} cannot take the shape {format_shape(asked[:16])}")
        return shape

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


def _is_one(dim: Dim) -> bool:
    """The rank must be known, so a symbolic size is assumed to be 1 if its hint is, or else not."""
    if size_hint(dim) == 1 and assume_equal(dim, 1):
        return True
    if assume_at_most(1, maximum(dim - 1, 1 - dim)):
        return False
    raise ShapeUndecidedError


@operator("SQUEEZE", options="SqueezeOptions")
class Squeeze(Reshaping):
    """Drops the listed dimensions, which must be 1; with none listed, every dimension of 1."""

    squeeze_dims: tuple[int, ...] = ()

    signatures = each_type(DATA, DATA)
    rescales = True
    litert = Support()
    tflite_micro = Support("numbers float16 uint32 uint64 bool complex64")
    tflite_versions = Versions(string=2)

    def infer(self) -> InferredShape:
        if not self.squeeze_dims:
            return [dim for dim in self.x.shape if not _is_one(dim)]
        dropped = resolve_axes(self.squeeze_dims, self.x)
        for axis in dropped:
            expect(
                must_equal(self.x.shape[axis], 1),
                f"axis {axis} of tensor {self.x} cannot be dropped: its dimension is not 1",
            )
        return [dim for axis, dim in enumerate(self.x.shape) if axis not in dropped]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


def resolve_new_axis(axis: int, tensor: Tensor) -> int:
    """Returns the position in the result of an axis that is added to the tensor."""
    places = tensor.rank + 1
    expect(-places <= axis < places, f"tensor {tensor} cannot get a new axis {axis}")
    return axis % places


@operator("EXPAND_DIMS", options="ExpandDimsOptions")
class ExpandDims(Reshaping):
    """Adds a dimension of 1. A scalar becomes a vector whatever the axis, as ONE allows."""

    axis: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("axis",)
    rescales = True
    litert = Support(indices="int64")
    tflite_micro = Support("float32 8 16")

    def infer(self) -> InferredShape:
        expect_one_element(self.axis)
        axis = resolve_new_axis(known_list(self.axis)[0], self.x) if self.x.rank else 0
        return [*self.x.shape[:axis], 1, *self.x.shape[axis:]]

    def homogeneous_inputs(self) -> Sequence[Tensor]:
        return [self.x]


@operator("DENSIFY", options="DensifyOptions")
class Densify(Reshaping):
    """A sparse constant with its zeros written out."""

    signatures = each_type(DATA, DATA)
    value_flow = ValueFlow.COMPUTED
    quantized_forms = Forms.NONE
    litert = Support()

    def infer(self) -> InferredShape:
        return self.x.shape


@operator("TRANSPOSE", options="TransposeOptions")
class Transpose(UnaryDataMovement):
    """Axis i of the output is axis permutation[i] of the input."""

    permutation: Tensor

    signatures = each_type(DATA, INDEX, DATA)
    shape_inputs = ("permutation",)
    one_scale = ScaleRule.SHARED
    litert = Support("any", ranks=(1, 8))
    tflite_micro = Support("float32 8 16", ranks=(1, 5))

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(resolve_axis(axis, self.x) for axis in known_list(self.permutation))

    def infer(self) -> InferredShape:
        expect(
            sorted(self.order) == list(range(self.x.rank)),
            f"{format_shape(self.order[:16])} is not a permutation of the axes of tensor {self.x}",
        )
        return [self.x.shape[axis] for axis in self.order]

    def arrange(self, x: Array, permutation: Array) -> Array:
        return x.transpose(self.order)

    def vjp(self, g: Value, y: Value, x: Value, *_: Value) -> Gradients:
        return [g.transpose(np.argsort(self.order).tolist())]

    def vmap(self, batch: Batch) -> BatchResults:
        new_axis = self.order[:1] != (0,)
        order = [0, *(axis + 1 for axis in self.order)] if new_axis else self.order
        return batch.apply(
            self, x=batch.operand(self.x, new_axis), permutation=batch.indices(order)
        )
