"""Builds the VJPs of convolutions and pools from ordinary operators. Images are NHWC."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from roundel.ops.core.declaration import require_static
from roundel.ops.core.shapes import Padding, WindowAxis
from roundel.ops.core.value import Value


class WindowGeometry(NamedTuple):
    """The geometry of a sliding window: its size, stride, dilation and padding on each axis."""

    rows: WindowAxis
    columns: WindowAxis
    #: The padding before the image.
    top: int
    left: int

    @classmethod
    def over(
        cls, x: Value, window_axes: Sequence[WindowAxis], padding: Padding
    ) -> "WindowGeometry":
        rows, columns = window_axes
        height, width = map(require_static, x.shape[1:3])
        top, left = rows.pads(height, padding)[0], columns.pads(width, padding)[0]
        return cls(rows, columns, top, left)

    def covered(self, x: Value, outputs: Value) -> Value:
        """Returns the padded image, without the pixels that no window reaches."""
        batch, *_, depth = x.shape
        height, width = map(require_static, outputs.shape[1:3])
        shape = [batch, self.rows.reach(height), self.columns.reach(width), depth]
        return x.pad_to([0, self.top, self.left, 0], shape)

    def filter_gradient(self, x: Value, g: Value, groups: int = 1) -> Value:
        """Returns the filter's gradient, as [group input channel, height, width, output channel].

        It is a convolution of the image by the gradient, with batch and channels exchanged, and
        strides and dilations too.
        """
        batch, height, width, depth = x.shape
        if (
            groups == 1
            and self.rows == self.columns == WindowAxis(1)
            and x.shape[:3] == g.shape[:3]
        ):
            pixels, rows = x.reshape([-1, depth]), g.reshape([-1, g.shape[3]])
            return pixels.matmul(rows, transpose_a=True).reshape([depth, 1, 1, -1])
        if groups == 1:
            image = x.transpose([3, 1, 2, 0])
        else:
            grouped = x.reshape([batch, height, width, groups, require_static(depth) // groups])
            image = grouped.transpose([4, 1, 2, 3, 0]).reshape([-1, height, width, groups * batch])
        return self.covered(image, g).apply(
            "CONV_2D",
            g.transpose([3, 1, 2, 0]),
            None,
            padding=Padding.VALID,
            stride_h=self.rows.dilation,
            stride_w=self.columns.dilation,
            dilation_h_factor=self.rows.stride,
            dilation_w_factor=self.columns.stride,
        )

    def image_gradient(self, op: str, x: Value, g: Value, filters: Value) -> Value:
        """Returns the input's gradient: the dilated gradient convolved with flipped filters."""
        rows, columns = self.rows, self.columns
        _, height, width, _ = x.shape
        shape = [g.shape[0], height + rows.span - 1, width + columns.span - 1, g.shape[3]]
        corner = [0, rows.span - 1 - self.top, columns.span - 1 - self.left, 0]
        return (
            g.dilate([1, rows.stride, columns.stride])
            .pad_to(corner, shape)
            .apply(
                op,
                filters.flip(1, 2),
                None,
                padding=Padding.VALID,
                dilation_h_factor=rows.dilation,
                dilation_w_factor=columns.dilation,
            )
        )


class PoolingCells:
    """An image cut into cells of one stride each way, so that a pool's window is a few of them.

    A piece is [batch, output row, row of the cell, output column, column of the cell, channel].
    """

    def __init__(self, geometry: WindowGeometry, x: Value, y: Value) -> None:
        self._x, self._corner = x, [0, geometry.top, geometry.left, 0]
        batch, height, width, depth = y.shape
        cell_rows, cell_height, row_parts = self._along(geometry.rows, require_static(height))
        cell_columns, cell_width, column_parts = self._along(
            geometry.columns, require_static(width)
        )
        self._grid = [batch, cell_rows, cell_height, cell_columns, cell_width, depth]
        self._flat = [batch, cell_rows * cell_height, cell_columns * cell_width, depth]
        self._boxes = [
            ([0, row, 0, column, 0, 0], [batch, height, tall, width, wide, depth])
            for (row, tall), (column, wide) in product(row_parts, column_parts)
        ]

    @staticmethod
    def _along(window_axis: WindowAxis, outputs: int) -> tuple[int, int, list[tuple[int, int]]]:
        """Returns the count and size of the cells, and how much of each the first window covers."""
        size = window_axis.stride if outputs > 1 else window_axis.taps
        parts = [min(size, window_axis.taps - first) for first in range(0, window_axis.taps, size)]
        return outputs + len(parts) - 1, size, list(enumerate(parts))

    @staticmethod
    def for_each_window(values: Value) -> Value:
        batch, height, width, depth = values.shape
        return values.reshape([batch, height, 1, width, 1, depth])

    def pieces(self, padding: float) -> list[Value]:
        grid = self._x.pad_to(self._corner, self._flat, padding).reshape(self._grid)
        return [grid.slice(*box) for box in self._boxes]

    def overlaid(self, pieces: Sequence[Value]) -> Value:
        """Sums the pieces back into an image. A single piece is used for every cell."""
        every = pieces if len(pieces) > 1 else [*pieces] * len(self._boxes)
        first, *others = (
            piece.broadcast_to(shape).pad_to(firsts, self._grid)
            for piece, (firsts, shape) in zip(every, self._boxes, strict=True)
        )
        total = sum(others, first).reshape(self._flat)
        return total.pad_to([-n for n in self._corner], self._x.shape)
