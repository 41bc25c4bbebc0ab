"""Declares ARG_MAX, ARG_MIN and TOPK_V2. Ties go to the lower index."""

from math import inf
from typing import ClassVar

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import minimum, product
from roundel.ir.guards import must_be_at_most
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import (
    INDEX_CODES,
    INDEX_TYPES,
    NUMBER_TYPES,
    expect,
    expect_numbered,
    expect_one_element,
    expect_rank,
    known_dims,
)
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Forms, ScaleRule, Support, Versions
from roundel.ops.math.conversion import needs_rescaling, rescale
from roundel.ops.math.reduction import AlongAxis

_COUNT_TYPES = (DType.INT16, *INDEX_TYPES)


def argsort_descending(x: Array) -> Array:
    """Returns the indices that sort the last axis in descending order, with NaN first."""
    return np.asarray(x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1])


class ArgMinMax(AlongAxis):
    output_type: int = INDEX_CODES[DType.INT64]

    signatures = (((*NUMBER_TYPES, DType.BOOL), INDEX_TYPES, INDEX_TYPES),)
    finds_max: ClassVar[bool]
    ranks_values = True
    quantized_forms = Forms.INT8 | Forms.ONE

    def infer(self) -> InferredShape:
        axis = self.resolved_axis
        others = [dim for number, dim in enumerate(self.x.shape) if number != axis]
        length = self.x.shape[axis]
        is_possible = must_be_at_most(minimum(product(others), 1), length)
        expect(is_possible, f"axis {axis} of tensor {self.x} is empty")
        expect_numbered(length, self.x, DType.INT32)
        return others

    def evaluate(self, x: Array, axis: Array) -> Array:
        if not x.size:
            return np.empty(self.output.static_shape, self.output.dtype.numpy)
        if self.x.dtype is DType.FLOAT32:
            x = np.where(np.isnan(x), -inf if self.finds_max else inf, x)
        found = x.argmax(self.resolved_axis) if self.finds_max else x.argmin(self.resolved_axis)
        return np.asarray(found, self.output.dtype.numpy)

    @property
    def dropped_axes(self) -> tuple[int, ...]:
        return (self.resolved_axis,)


@operator("ARG_MAX", options="ArgMaxOptions")
class ArgMax(ArgMinMax):
    """The index of the first greatest element along an axis. NaN counts as minus infinity."""

    finds_max = True
    litert = Support("float32 8 u8 int32 bool", indices="int64")
    tflite_micro = Support("float32 8", output_indices="int32")
    tflite_versions = Versions(int8=2, bool=3)


@operator("ARG_MIN", options="ArgMinOptions")
class ArgMin(ArgMinMax):
    """The index of the first least element along an axis. NaN counts as infinity."""

    finds_max = False
    litert = Support("float32 8 u8 int32 bool", indices="int64")
    tflite_micro = Support("float32 8", output_indices="int32")
    tflite_versions = Versions(int8=2, bool=3)


@operator("TOPK_V2", options="TopKV2Options")
class TopK(Operator):
    """The k greatest of the last axis in order, and their indices. NaN is the greatest."""

    x: Tensor
    k: Tensor

    signatures = tuple((dtype, _COUNT_TYPES, dtype, _COUNT_TYPES) for dtype in NUMBER_TYPES)
    output_count = 2
    shape_inputs = ("k",)
    ranks_values = True
    quantized_forms = Forms.ALL_INTEGER
    tflite_scale = ScaleRule.SHARED
    litert = Support("numbers", indices="int16", output_indices="int32 int16")

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        expect_one_element(self.k)
        needs_rescaling(self.x, self.output)
        for index_type in (DType.INT32, self.outputs[1].dtype):
            expect_numbered(self.x.shape[-1], self.x, index_type)

    def infer_all(self) -> list[InferredShape]:
        (k,) = known_dims(self.k)
        *outer, length = self.x.shape
        expect(
            must_be_at_most(0, k) and must_be_at_most(k, length),
            f"k is {k}, but must be from 0 to the last dimension of tensor {self.x}",
        )
        return [[*outer, k]] * 2

    def evaluate(self, x: Array, k: Array) -> list[Array]:
        order = argsort_descending(x)[..., : k.item()]
        values = rescale(np.take_along_axis(x, order, -1), self.x, self.output)
        return [values, order.astype(self.outputs[1].dtype.numpy)]
