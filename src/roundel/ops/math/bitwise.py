"""Declares the bitwise operators, the shifts and BITCAST.

TFLite has no AND, OR or left shift, so those are custom operators of Roundel's.
"""

import numpy as np

from roundel.ir import Array, DType
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Support
from roundel.ops.math.elementwise import Unary, same_type
from roundel.ops.math.logic import Pairwise

AND_CODE, OR_CODE, LEFT_SHIFT_CODE = "RoundelBitwiseAnd", "RoundelBitwiseOr", "RoundelLeftShift"

_INTEGERS = tuple(dtype for dtype in MOVABLE_TYPES if dtype.numpy.kind in "iu")
_IN_LITERT = Support("8 u8 16 uint16 int32 uint32", ranks=(0, 4))


class Bitwise(Pairwise):
    """The base of the operators on the bits of two integers, whatever scales they have."""

    signatures = same_type(3, *_INTEGERS)
    ignores_scales = True


@custom_operator(AND_CODE)
class BitwiseAnd(Bitwise):
    """The bits that are set in both a and b."""

    function = np.bitwise_and


@custom_operator(OR_CODE)
class BitwiseOr(Bitwise):
    """The bits that are set in a or in b."""

    function = np.bitwise_or


@operator("BITWISE_XOR", options="BitwiseXorOptions")
class BitwiseXor(Bitwise):
    """The bits that differ between a and b."""

    function = np.bitwise_xor
    litert = _IN_LITERT


class Shift(Bitwise):
    """The base of the shifts. As in LiteRT, the amount is clamped to the type's bit positions."""

    @property
    def longest(self) -> int:
        return self.a.dtype.numpy.itemsize * 8 - 1

    def evaluate(self, a: Array, b: Array) -> Array:
        return super().evaluate(a, np.clip(b, 0, self.longest).astype(a.dtype))


@operator("RIGHT_SHIFT", options="RightShiftOptions")
class RightShift(Shift):
    """a >> b, which keeps the sign. b is clamped to lie between 0 and the type's bits less 1."""

    function = np.right_shift
    litert = _IN_LITERT


@custom_operator(LEFT_SHIFT_CODE)
class LeftShift(Shift):
    """a << b, which wraps. b is clamped to lie between 0 and the type's bits less 1."""

    function = np.left_shift


def _of_width(size: int) -> tuple[DType, ...]:
    return tuple(t for t in MOVABLE_TYPES if t.numpy.itemsize == size and t is not DType.BOOL)


@operator("BITCAST", options="BitcastOptions")
class Bitcast(Unary):
    """The bits of x, read as another type of the same width."""

    signatures = tuple((_of_width(size), _of_width(size)) for size in (1, 2, 4, 8))
    exact_in_floats = True
    ignores_scales = True
    litert = Support()

    def evaluate(self, x: Array) -> Array:
        return x.copy().view(self.output.dtype.numpy)
