"""Declares BUCKETIZE, as a binary search that all the elements make in step."""

import numpy as np

from roundel.ir import DType, Tensor
from roundel.ops.composite.base import Composite
from roundel.ops.core.checks import INDEX_TYPES, expect
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.core.value import Value, where


@operator("BUCKETIZE", options="BucketizeOptions")
class Bucketize(Composite):
    """How many of the sorted boundaries each element reaches. NaN reaches them all."""

    x: Tensor
    boundaries: tuple[float, ...] = ()

    signatures = (((DType.FLOAT32, *INDEX_TYPES), DType.INT32),)
    litert = Support()

    def define(self, x: Value) -> Value:
        boundaries, x = np.array(self.boundaries, np.float32), x.astype(DType.FLOAT32)
        expect((boundaries[:-1] <= boundaries[1:]).all(), "its boundaries must be sorted")
        steps = max(boundaries.size.bit_length(), 1)
        # Entry n is the boundary that an element must reach to have a count of n.
        table = np.full(1 << steps, np.inf, np.float32)
        table[1 : boundaries.size + 1] = boundaries
        count = x.builder.value(0, DType.INT32)
        for bit in reversed(range(steps)):
            candidate = count + (1 << bit)
            count = where(x < x.coerce(table).take(candidate), count, candidate)
        return count.minimum(boundaries.size)
