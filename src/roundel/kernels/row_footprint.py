"""Describes which part of a buffer each output row of a kernel touches.

This is what row-wise fusion (`compiler/schedule/`) knows about a kernel. A `RowWindow` gives the
input rows by a formula, and a `RowFootprint` gives the bytes in a table with an entry for each row.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from roundel.ir import Array, Dim, Tensor
from roundel.ir.dims import shape_hint, size_hint
from roundel.kernels.view import View
from roundel.lang import Value
from roundel.ops.core.shapes import WindowAxis

_ROW_AXIS = -3
_Rows = TypeVar("_Rows", Array, Value)


class RowWindow(NamedTuple):
    """A window that slides down an NHWC image. By default, output row n reads input row n."""

    image: View
    axis: WindowAxis = WindowAxis(1)
    top_padding: Dim = 0

    @property
    def height(self) -> Dim:
        return self.image.shape[_ROW_AXIS]

    @property
    def pitch(self) -> Dim:
        """The distance from one row of the image to the next, in elements."""
        return self.image.strides[_ROW_AXIS]

    def input_rows(self, start: _Rows, stop: _Rows, top: _Rows | int) -> tuple[_Rows, _Rows]:
        """Returns the range of input rows that a range of output rows reads, padding included.

        `top` is the value of `top_padding`.
        """
        first, last = (row * self.axis.stride - top for row in (start, stop - 1))
        return first, last + self.axis.span

    def footprint(self, output_height: int) -> "RowFootprint":
        """Tabulates `input_rows` in bytes, for each output row of each image of the batch."""
        rows = np.arange(output_height)
        first, end = self.input_rows(rows, rows + 1, size_hint(self.top_padding))
        image_rows = RowFootprint.of(self.image, self.image.rank - 2)

        def look_up(table: Array, row: Array) -> Array:
            height = size_hint(self.height)
            return table.reshape(-1, height)[:, row.clip(0, height - 1)].reshape(-1)

        return RowFootprint(
            image_rows.tensor, look_up(image_rows.firsts, first), look_up(image_rows.ends, end - 1)
        )


class RowFootprint(NamedTuple):
    """For each row of a kernel, the first byte of a tensor that it touches, and the end."""

    tensor: Tensor
    firsts: Array
    ends: Array

    @classmethod
    def of(cls, view: View, axes: int) -> "RowFootprint":
        """Returns the footprint of a kernel whose rows are the entries of the leading axes."""
        assert isinstance(view.buffer, Tensor)
        shape, strides = shape_hint(view.shape), shape_hint(view.strides)
        offsets = np.array([size_hint(view.offset)])
        for dim, stride in zip(shape[:axes], strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(dim) * stride).reshape(-1)
        spans = [(n - 1) * stride for n, stride in zip(shape[axes:], strides[axes:], strict=True)]
        before, after = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        size = view.element.bytes
        return cls(view.buffer, (offsets + before) * size, (offsets + after + 1) * size)
