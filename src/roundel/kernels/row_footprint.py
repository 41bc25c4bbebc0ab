"""Which bytes of a buffer each row of a kernel touches, so that a planner can reuse the rest."""

from typing import NamedTuple

import numpy as np

from roundel.ir import Array, Tensor
from roundel.ir.dims import shape_hint, size_hint
from roundel.kernels.view import View


class RowFootprint(NamedTuple):
    """For each row, the first byte that it touches and the one after the last."""

    tensor: Tensor
    firsts: Array
    ends: Array

    @classmethod
    def of(cls, view: View, axes: int) -> "RowFootprint":
        """For a kernel whose rows are the entries of the view's leading axes."""
        assert isinstance(view.buffer, Tensor)
        shape, strides = shape_hint(view.shape), shape_hint(view.strides)
        offsets = np.array([size_hint(view.offset)])
        for length, stride in zip(shape[:axes], strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(length) * stride).reshape(-1)
        spans = [(n - 1) * stride for n, stride in zip(shape[axes:], strides[axes:], strict=True)]
        before, after = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        size = view.element.bytes
        return cls(view.buffer, (offsets + before) * size, (offsets + after + 1) * size)
