"""Describes how a tensor is laid out in its buffer, and fills the borders of padded images.

Images are NHWC, and a dense buffer always works. One that convolutions read may also have a border
that holds the zero point, and may store int8 as unsigned for x86's dot product. Both only save
time: without them, `Window` copies bands of the image into padded scratch. Between
layers that compute in float16, floats are stored in that type.
"""

from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim, Tensor
from roundel.ir.dims import ceil_div, maximum
from roundel.kernels.copy import copy_run
from roundel.kernels.images.window import images_in_range
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import CACHE_LINE, Border, View, require_static
from roundel.lang import Index, Pointer, Value, minimum


class Layout(NamedTuple):
    """How a tensor is stored. `View` describes the fields, and the defaults are dense."""

    stored_unsigned: bool = False
    border: Border = Border()
    stored_half: bool = False

    def view(self, tensor: Tensor) -> View:
        """Returns the tensor's view. One gap between rows is both the right and the left border."""
        if self.stored_half:
            return self._replace(stored_half=False).view(tensor).as_half()
        if self.border.is_empty:
            return View.dense(tensor, stored_unsigned=self.stored_unsigned)
        top, bottom, left, right, _ = self.border
        height, width, depth = *tensor.shape[1:3], require_static(tensor.shape[3])
        line = CACHE_LINE // tensor.dtype.numpy.itemsize
        alignment = 1 if isinstance(width, int) and width * depth < 4 * line else line

        def aligned(elements: Dim) -> Dim:
            return ceil_div(elements, alignment) * alignment

        pitch = aligned((width + max(left, right)) * depth)
        head = aligned(left * depth) + top * pitch
        strides = (head + (height + bottom) * pitch, pitch, depth, 1)
        return View(
            tensor, tensor.dtype, tensor.shape, strides, head, self.stored_unsigned, self.border
        )

    def size_in_bytes(self, tensor: Tensor) -> Dim:
        padded = None if self.border.is_empty else tensor.shape[0] * self.view(tensor).strides[0]
        itemsize = 2 if self.stored_half else tensor.dtype.numpy.itemsize
        return (tensor.size if padded is None else padded) * itemsize


@dataclass(frozen=True)
class FillBorder(Kernel):
    """Fills the border of an image. It runs every time, since the arena's memory is reused."""

    image: View
    head: Dim
    fill: View

    @classmethod
    def of(cls, image: View) -> "FillBorder":
        return cls(image, image.offset, image.stored_constant(image.border.fill))

    @property
    def rows(self) -> Dim:
        return self.image.shape[0] * self._rows_per_image

    @property
    def _rows_per_image(self) -> Dim:
        # An image with no rows still has a border, which a window can read.
        return maximum(self.image.shape[1], 1)

    def emit(self, builder: KernelBuilder) -> None:
        image = self.image
        height, width, depth = map(builder.size, image.shape[1:])
        pitch = builder.size(image.strides[1])
        head = builder.size(self.head)
        rows = self._rows_per_image
        fill = builder.pointer(self.fill).load()
        for batch, start, stop in images_in_range(builder, image.shape[:1], rows):
            first = builder.pointer(image, batch)
            with builder.when(builder.index(start).equals(0)):
                self._fill_lines(builder, first + -head, fill, head)
            end = stop if rows == image.shape[1] else minimum(stop, height)
            with builder.loop(start, end) as row:
                copy_run(builder, first + row * pitch + width * depth, fill, pitch - width * depth)
            with builder.when(builder.index(stop).equals(builder.size(rows))):
                self._fill_lines(builder, first + height * pitch, fill, image.border.bottom * pitch)

    def _fill_lines(
        self, builder: KernelBuilder, first: Pointer, fill: Value, length: Index
    ) -> None:
        """Fills whole rows. At a symbolic width they are whole cache lines, and need no tail."""
        if isinstance(length, int):
            copy_run(builder, first, fill, length)
            return
        lanes = builder.isa.lanes_of(first.element)
        with builder.loop(0, length, lanes) as start:
            copy_run(builder, first + start, fill, lanes)
