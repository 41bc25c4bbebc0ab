"""Declares overlap-add in any number of axes, which is the core of col2im."""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import product
from roundel.ir.guards import must_be_at_most
from roundel.ops.core.checks import INDEX_TYPES, expect, expect_rank
from roundel.ops.core.declaration import Operator
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.shapes import MAX_WINDOW_SPAN
from roundel.ops.core.value import Value, concatenate
from roundel.ops.tensor.scatter_into import iota

OVERLAP_ADD_CODE = "RoundelOverlapAdd"


@custom_operator(OVERLAP_ADD_CODE)
class OverlapAdd(Operator):
    """Sums the overlapping blocks of [plane, *block positions, *places in a block] into planes.

    Along an axis, place j of block i goes to i * stride + j * dilation.
    """

    x: Tensor

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()

    signatures = tuple((dtype,) for dtype in (DType.FLOAT32, *INDEX_TYPES))

    def check(self) -> None:
        steps = (*self.strides, *self.dilations)
        expect(
            len(self.strides) == len(self.dilations) > 0
            and all(0 < step <= MAX_WINDOW_SPAN for step in steps),
            f"it needs a stride and a dilation from 1 to {MAX_WINDOW_SPAN} for each axis",
        )
        expect_rank(self.x, 1 + len(steps))
        has_blocks = all(must_be_at_most(1, dim) for dim in self.x.shape[1:])
        expect(has_blocks, f"tensor {self.x} has no blocks")

    def infer(self) -> list[Dim]:
        planes, *dims = self.x.shape
        axes = zip(dims, self.strides, dims[len(self.strides) :], self.dilations, strict=False)
        return [planes, *((n - 1) * stride + (m - 1) * step + 1 for n, stride, m, step in axes)]

    def evaluate(self, x: Array) -> Array:
        sums, count = np.zeros(self.output.static_shape, x.dtype), len(self.strides)
        for block in np.ndindex(x.shape[1 : 1 + count]):
            axes = zip(block, self.strides, x.shape[1 + count :], self.dilations, strict=True)
            spans = [slice(i * stride, i * stride + m * step, step) for i, stride, m, step in axes]
            sums[:, *spans] += x[:, *block]
        return sums

    def decompose(self, x: Value) -> Sequence[Value]:
        (planes, *dims), count = self.infer(), len(self.strides)
        like, entries = x.builder.value(0, DType.INT32), product(x.shape[1:])
        places = [
            iota(like, x.shape[1:], axis) * stride + iota(like, x.shape[1:], count + axis) * step
            for axis, (stride, step) in enumerate(zip(self.strides, self.dilations, strict=True))
        ]
        tuples = concatenate([place.reshape([entries, 1]) for place in places], 1)
        updates, shape = x.reshape([planes, entries]).transpose([1, 0]), [*dims, planes]
        sums = tuples.apply(
            "SCATTER_ND", updates, x.builder.shape_value(shape), dtype=x.dtype, shape=shape
        )
        return [sums.moveaxis(-1, 0)]
