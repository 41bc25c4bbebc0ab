"""From a sum to its int8 result, with both of the reference's roundings in a few instructions.

The first rounding is a high multiply. The second is a plain shift, once half a step has been added
and, since ties go away from zero, one taken off a negative number. The zero point rides in the
same addend.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.view import View
from roundel.lang import I8
from roundel.lang.assembly import Assembler, Condition, Register, Shifted

#: Shifted further, a zero point would not fit in the addend.
_MOST_SHIFT_WITH_ZERO_POINT = 22
#: Sums below this can be kept 256 times too large.
SMALL_SUM = 2**23
#: Helium saturates a byte by moving it to the top of its lane.
_TOP_BYTE = 24


class RequantEmitter(NamedTuple):
    """What the code depends on."""

    bounds: tuple[int, int]
    #: Whether any negative sum escapes the clamp.
    has_negatives: bool
    #: What is added after the shift, if it could not go into the addends.
    late_zero_point: int

    def on_scalar(
        self, a: Assembler, doubled: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        mantissa, addend, shift = factors
        x = doubled
        a("smmlar", spare if self.has_negatives else x, x, mantissa, addend)
        if self.has_negatives:
            a("add", x, spare, Shifted(x, "asr", 31))
        a("asr", x, x, shift)
        a.offset(x, x, self.late_zero_point)
        a("ssat", x, 8, x)
        for bound, limit, beyond in zip(self.bounds, I8.limits, ("lt", "gt"), strict=True):
            if bound != limit:
                a("cmp", x, bound)
                a("it", Condition(beyond))
                a(f"mov{beyond}", x, bound)

    def on_vector(
        self, a: Assembler, x: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        """The factors are vectors or scalars, and their shift is a `vector_shifts`."""
        mantissa, addend, shift = factors
        if self.has_negatives:
            a("vshr.s32", spare, x, 31)
        a("vqrdmulh.s32", x, x, mantissa)
        a("vadd.i32", x, x, addend)
        if self.has_negatives:
            a("vadd.i32", x, x, spare)
        a("vqshl.s32", x, *([x, shift] if shift.bank == x.bank else [shift]))
        if self.late_zero_point:
            _spread(a, spare, self.late_zero_point)
            a("vadd.i32", x, x, spare)
            a("vqshl.s32", x, x, _TOP_BYTE)
        a("vshr.s32", x, x, _TOP_BYTE)
        for bound, limit, keep in zip(self.bounds, I8.limits, ("vmax", "vmin"), strict=True):
            if bound != limit:
                _spread(a, spare, bound)
                a(f"{keep}.s32", x, x, spare)


def _spread(a: Assembler, vector: Register, byte: int) -> None:
    a(*(("vmov.i32", vector, byte) if byte >= 0 else ("vmvn.i32", vector, ~byte)))


class ChannelParams(NamedTuple):
    """A layer's numbers. Each array's first axis is the output channel."""

    filters: Array
    #: Where sums of weights times stored inputs begin.
    starts: Array
    #: The mantissa, the addend and the right shift.
    factors: Array
    #: The greatest magnitude that a sum can have.
    reach: int
    finishing: RequantEmitter

    @classmethod
    def of(cls, linear: GemmOperands, x: View) -> "ChannelParams | None":
        """None for a layer that needs the general kernels."""
        all_int8 = x.dtype is linear.output_type is DType.INT8
        if not (all_int8 and linear.multiplier and linear.is_packable):
            return None
        if linear.filters.dtype != np.int8 or 0 in (*linear.filters.shape, *x.shape):
            return None
        least, greatest = linear.accumulator_limits()
        reach = np.maximum(-least, greatest)
        mantissa, exponent = (np.broadcast_to(part, reach.shape) for part in linear.multiplier)
        zero_point, (low, high) = linear.output_zero_point, map(int, linear.bounds)
        lowest, highest = (
            np.clip(linear.multiplier.apply(x) + zero_point, low, high) for x in (least, greatest)
        )
        # A dead channel often has a vast bias or shift. It is then made a constant.
        usual = (exponent < 0) & (-exponent <= _MOST_SHIFT_WITH_ZERO_POINT) & (reach < SMALL_SUM)
        live = usual | (lowest != highest) | (exponent > 0) | (reach >= 2**31)
        if (live & ((exponent >= 0) | (reach >= 2**30))).any():
            return None
        shift = np.where(live, -exponent, 1)
        late = zero_point if shift.max() > _MOST_SHIFT_WITH_ZERO_POINT else 0
        addend = ((np.where(live, zero_point, lowest) - late) << shift) + (1 << (shift - 1))
        return cls(
            linear.filters * live.reshape(-1, 1, 1, 1),
            linear.accumulators_at_zero() * live,
            np.stack([mantissa * live, addend, shift], axis=1),
            int((reach * live).max()),
            RequantEmitter((low, high), low < zero_point, late),
        )

    @property
    def shares_factors(self) -> bool:
        return bool((self.factors == self.factors[0]).all())

    @property
    def vector_factors(self) -> Array:
        """With the shifts as Helium takes them: to the left."""
        top = 0 if self.finishing.late_zero_point else _TOP_BYTE
        return np.asarray(self.factors * [1, 1, -1] + [0, 0, top])


def as_words(*parts: Array) -> Array:
    """Arrays one after another. Bytes and halfwords keep their size; all else becomes a word."""
    narrow = (part if part.itemsize < 4 else part.astype(np.int32) for part in parts)
    return np.concatenate([part.reshape(-1).view(np.int32) for part in map(np.copy, narrow)])
