"""Declares separable interpolation at arbitrary points, for grid sampling and deformable layers.

Ordinary operators compute each point's taps and their weights, so one operator serves every filter
and every kind of padding.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add, mul

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import expect, expect_equal, expect_rank
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.value import Value, where

INTERPOLATE_CODE = "RoundelInterpolate"
#: The pixels that one point may read. A cubic filter in three dimensions has 64.
_MAX_PIXELS = 64


@custom_operator(INTERPOLATE_CODE)
class Interpolate(Operator):
    """Weighted sums of pixels, from [batch, *axes, channels] to [batch, points, channels].

    `taps` and `weights` are [axis, tap, batch, point]. A point reads a pixel for each choice of one
    tap from every axis, with the product of their weights. Pixels outside the image are zeros.
    """

    x: Tensor
    taps: Tensor
    weights: Tensor

    signatures = ((DType.FLOAT32, DType.INT32, DType.FLOAT32, DType.FLOAT32),)
    coordinate_inputs = ("taps", "weights")

    def check(self) -> None:
        expect_rank(self.taps, 4)
        expect_rank(self.weights, 4)
        axes, count = map(require_static, self.taps.shape[:2])
        expect_rank(self.x, axes + 2)
        expect(
            axes > 0 and 0 < count**axes <= _MAX_PIXELS,
            f"a point must read from 1 to {_MAX_PIXELS} pixels",
        )
        expect(
            all(map(must_equal, self.taps.shape, self.weights.shape)),
            f"tensors {self.taps} and {self.weights} must have one shape",
        )
        expect_equal("the batch size", self.x, self.x.shape[0], self.taps, self.taps.shape[2])
        has_pixels = all(must_be_at_most(1, dim) for dim in self.x.shape[1:-1])
        expect(has_pixels, f"tensor {self.x} has no pixels")

    def infer(self) -> InferredShape:
        return [*self.taps.shape[2:], self.x.shape[-1]]

    def _pixels(self) -> Iterator[list[tuple[int, int]]]:
        """Yields each pixel's (axis, tap) pairs, in the order of the sum."""
        axes, count = map(require_static, self.taps.shape[:2])
        return (list(enumerate(choice)) for choice in product(range(count), repeat=axes))

    def evaluate(self, x: Array, taps: Array, weights: Array) -> Array:
        padded = np.pad(x, [(0, 0), *[(0, 1)] * len(taps), (0, 0)])
        dims = np.reshape(x.shape[1:-1], (-1, 1, 1, 1))
        taps, batch = np.where((taps >= 0) & (taps < dims), taps, dims), np.arange(len(x))[:, None]
        terms = (
            padded[batch, *(taps[pair] for pair in pairs)]
            * reduce(mul, (weights[pair] for pair in pairs))[..., None]
            for pairs in self._pixels()
        )
        return np.asarray(reduce(add, terms))

    def decompose(self, x: Value, taps: Value, weights: Value) -> Sequence[Value]:
        batch, *dims, channels = x.shape
        pixels = x.reshape([batch, reduce(mul, dims), channels])
        terms = []
        for pairs in self._pixels():
            places: list[Value] = []
            insides = []
            for axis, tap in pairs:
                index, dim = taps.take(axis).take(tap), x.builder.dim_value(dims[axis])
                clipped = index.clip(0, dim - 1)
                insides.append(clipped.equal(index))
                places.append(places[-1] * dim + clipped if places else clipped)
            inside = reduce(Value.__and__, insides).expand_dims(-1)
            weight = reduce(mul, (weights.take(axis).take(tap) for axis, tap in pairs))
            read = pixels.apply("GATHER", places[-1], axis=1, batch_dims=1)
            terms.append(where(inside, read, 0) * weight.expand_dims(-1))
        return [reduce(add, terms)]
