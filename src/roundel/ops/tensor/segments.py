"""Declares the unsorted segment reductions, which are scatters into a tensor of initial values."""

from typing import ClassVar

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_equal
from roundel.ops.core.checks import expect, expect_one_element, known_sizes
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, index_out_of_range
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.tensor.base import DATA, INDEX, each_type, filled
from roundel.ops.tensor.gather import flat_indices
from roundel.ops.tensor.scatter_into import UFUNCS, Combine


class UnsortedSegment(Operator):
    """Combines the slices of x that have each id, in order. A negative id drops its slice."""

    x: Tensor
    ids: Tensor
    count: Tensor

    combine: ClassVar[Combine]
    signatures = each_type(DATA, INDEX, INDEX, DATA, among=(DType.FLOAT32, *INDEX))
    shape_inputs = ("count",)
    exact_in_floats = True

    @property
    def fault(self) -> Fault:
        return index_out_of_range(self.ids, self.output)

    @property
    def initial(self) -> Array:
        """What an empty segment holds."""
        dtype = self.x.dtype.numpy
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        values = {Combine.ADD: 0, Combine.MUL: 1, Combine.MAX: limits.min, Combine.MIN: limits.max}
        return np.array(values[self.combine], dtype)

    def check(self) -> None:
        expect_one_element(self.count)
        expect(
            self.ids.rank <= self.x.rank and all(map(must_equal, self.ids.shape, self.x.shape)),
            f"the shape of tensor {self.x} must start with that of tensor {self.ids}",
        )

    def infer(self) -> InferredShape:
        return [*known_sizes(self.count), *self.x.shape[self.ids.rank :]]

    def evaluate(self, x: Array, ids: Array, count: Array) -> Array:
        result, kept = filled(self.output, self.initial), ids >= 0
        places = flat_indices(ids[kept].reshape(-1, 1), result.shape[:1], 0, self.fault)
        UFUNCS[self.combine].at(result, places, x[kept])
        return result


@operator("UNSORTED_SEGMENT_SUM", options="UnsortedSegmentSumOptions")
class UnsortedSegmentSum(UnsortedSegment):
    """Row i is the sum of the slices of x whose id is i. Negative ids are dropped."""

    combine = Combine.ADD
    litert = Support("float32 int32")


@operator("UNSORTED_SEGMENT_PROD", options="UnsortedSegmentProdOptions")
class UnsortedSegmentProd(UnsortedSegment):
    """Row i is the product of the slices of x whose id is i."""

    combine = Combine.MUL
    litert = Support("float32 int32")


@operator("UNSORTED_SEGMENT_MAX", options="UnsortedSegmentMaxOptions")
class UnsortedSegmentMax(UnsortedSegment):
    """Row i is the maximum of the slices whose id is i and the type's least finite value."""

    combine = Combine.MAX
    litert = Support("float32 int32")


@operator("UNSORTED_SEGMENT_MIN", options="UnsortedSegmentMinOptions")
class UnsortedSegmentMin(UnsortedSegment):
    """Row i is the minimum of the slices whose id is i and the type's greatest finite value."""

    combine = Combine.MIN
    litert = Support("float32 int32")
