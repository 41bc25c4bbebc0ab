"""Defines blockwise quantization: weights of 2, 4 or 8 bits with a scale for every few of them.

It is the one form of TFLite's BlockwiseQuantization, ONNX's blocked DequantizeLinear and
onnxruntime's MatMulNBits. The constant holds signed codes, packed in row-major order.
"""

from typing import NamedTuple

import numpy as np

from roundel.errors import ModelError
from roundel.ir.dims import ceil_div
from roundel.ir.dtypes import Array, DType

#: The bits of each type that the codes may have.
CODE_BITS = {DType.INT2: 2, DType.INT4: 4, DType.INT8: 8}
CODE_TYPES = {bits: dtype for dtype, bits in CODE_BITS.items()}


class Blocks(NamedTuple):
    """real = (code - zero_point) * scale, with one pair for each block along the last axis."""

    #: The codes in a block. The last block of a row may be short.
    size: int
    #: Float16 or float32, in the tensor's shape but for the last axis, which counts blocks.
    scales: Array
    #: In the same shape. They need not be whole numbers. None stands for zeros.
    zero_points: Array | None = None
    #: Whether it stands for the result of a DEQUANTIZE, so that layers multiply by it in floats.
    is_dequantized: bool = False

    @staticmethod
    def shape_for(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
        """Returns the shape of the scales for codes of this shape."""
        if size < 1 or not shape or 0 in shape:
            raise ModelError(f"the shape {list(shape)} does not divide into blocks of {size}")
        return *shape[:-1], ceil_div(shape[-1], size)

    def real(self, codes: Array) -> Array:
        """Dequantizes to float32."""
        block_of = np.arange(codes.shape[-1]) // self.size
        real = codes.astype(np.float32)
        if self.zero_points is not None:
            real -= self.zero_points[..., block_of]
        real *= self.scales[..., block_of]
        return real
