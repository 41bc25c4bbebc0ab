"""Declares the cumulative product, which Circle lacks."""

import numpy as np

from roundel.ir import Array, DType
from roundel.ops.core.checks import INDEX_TYPES, known_list, resolve_axes
from roundel.ops.core.declaration import InferredShape
from roundel.ops.core.registry import custom_operator
from roundel.ops.math.reduction import AlongAxis

CUMPROD_CODE = "RoundelCumprod"


@custom_operator(CUMPROD_CODE)
class Cumprod(AlongAxis):
    """Running products along an axis, from either end, with or without each element itself."""

    exclusive: bool = False
    reverse: bool = False

    signatures = tuple((dtype, INDEX_TYPES, dtype) for dtype in (DType.FLOAT32, *INDEX_TYPES))

    def infer(self) -> InferredShape:
        resolve_axes(known_list(self.axis), self.x)
        return self.x.shape

    def evaluate(self, x: Array, axis: Array) -> Array:
        direction = -1 if self.reverse else 1
        products = np.cumprod(np.moveaxis(x, self.resolved_axis, 0)[::direction], 0, x.dtype)
        if self.exclusive:
            products = np.concatenate([np.ones_like(products[:1]), products[:-1]])
        return np.moveaxis(products[::direction], 0, self.resolved_axis)
