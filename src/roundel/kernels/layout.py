"""How a tensor is arranged in its buffer. Dense always works; the rest saves kernels time."""

from dataclasses import dataclass
from typing import NamedTuple

from roundel.ir import Dim, Tensor
from roundel.kernels.copy import copy_run
from roundel.kernels.images.window import images_in_range
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import CACHE_LINE, Border, View, require_static


class Layout(NamedTuple):
    stored_unsigned: bool = False
    border: Border = Border()

    def view(self, tensor: Tensor) -> View:
        """With a border, one gap between two rows serves as the right and the left of it."""
        if self.border.is_empty:
            return View.dense(tensor, stored_unsigned=self.stored_unsigned)
        top, bottom, left, right, _ = self.border
        height, width, depth = map(require_static, tensor.shape[1:])
        line = CACHE_LINE // tensor.dtype.numpy.itemsize
        alignment = line if width * depth >= 4 * line else 1

        def aligned(elements: int) -> int:
            return -(-elements // alignment) * alignment

        pitch = aligned((width + max(left, right)) * depth)
        head = aligned(left * depth) + top * pitch
        strides = (head + (height + bottom) * pitch, pitch, depth, 1)
        return View(
            tensor, tensor.dtype, tensor.shape, strides, head, self.stored_unsigned, self.border
        )

    def size_in_bytes(self, tensor: Tensor) -> Dim:
        padded = None if self.border.is_empty else tensor.shape[0] * self.view(tensor).strides[0]
        return (tensor.size if padded is None else padded) * tensor.dtype.numpy.itemsize


@dataclass(frozen=True)
class FillBorder(Kernel):
    """Writes all of an image's buffer but the image. The arena keeps nothing between runs."""

    image: View
    head: int
    fill: View

    @classmethod
    def of(cls, image: View) -> "FillBorder":
        return cls(image, require_static(image.offset), image.stored_constant(image.border.fill))

    @property
    def rows(self) -> Dim:
        return self.image.shape[0] * self.image.shape[1]

    def emit(self, builder: KernelBuilder) -> None:
        image = self.image
        height, width, depth = map(require_static, image.shape[1:])
        pitch = require_static(image.strides[1])
        fill = builder.pointer(self.fill).load()
        for batch, start, stop in images_in_range(builder, image.shape[:1], height):
            first = builder.pointer(image, batch)
            with builder.when(builder.index(start).equals(0)):
                copy_run(builder, first + -self.head, fill, self.head)
            with builder.loop(start, stop) as row:
                copy_run(builder, first + row * pitch + width * depth, fill, pitch - width * depth)
            with builder.when(builder.index(stop).equals(height)):
                copy_run(builder, first + height * pitch, fill, image.border.bottom * pitch)
