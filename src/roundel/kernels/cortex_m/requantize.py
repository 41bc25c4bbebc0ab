"""Emits int8 requantization in Cortex-M assembly, bit-exact with the reference's two roundings.

The first rounding is a high multiply. The second is a plain shift, after adding half of its divisor
and, since ties go away from zero, subtracting one from a negative number. The zero point is folded
into the same addend. A 16x8 layer rounds only once, so the high multiply is all that it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.ir import Array, DType
from roundel.kernels.gemm.operands import GemmOperands
from roundel.kernels.view import View
from roundel.lang import I8, I16
from roundel.lang.assembly import Assembler, Condition, Register, Shifted

#: Shifted further, a zero point would not fit in the addend.
_MAX_SHIFT_WITH_ZERO_POINT = 22
#: Accumulators below this still fit int32 when scaled by 256.
SMALL_SUM = 2**23
#: A doubled weight still fits a halfword when it is shifted this far.
_MAX_WEIGHT_SHIFT = 7
#: The preferred common shift. It suits most depthwise layers, which then share their code.
_USUAL_COMMON_SHIFT = 11
#: Helium saturates a byte by moving it to the top of its lane.
_TOP_BYTE = 24


class RequantEmitter(NamedTuple):
    """Emits one accumulator's requantization. The fields are all that the code depends on."""

    bounds: tuple[int, int]
    #: Whether any negative sum escapes the clamp.
    has_negatives: bool
    #: What is added after the shift, if it could not go into the addends.
    late_zero_point: int
    #: The shift of every channel, if `ChannelParams.with_common_shift` found one.
    common_shift: int | None = None

    def on_scalar(
        self, a: Assembler, doubled: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        """Requantizes a core register that holds twice the accumulator, in place."""
        x = doubled
        if self.common_shift is None:
            mantissa, addend, shift = factors
            a("smmlar", spare if self.has_negatives else x, x, mantissa, addend)
            if self.has_negatives:
                a("add", x, spare, Shifted(x, "asr", 31))
            a("asr", x, x, shift)
            a.offset(x, x, self.late_zero_point)
            a("ssat", x, 8, x)
        else:
            a("smmla", x, x, *factors[:2])
            a("ssat", x, 8, Shifted(x, "asr", self.common_shift))
        for bound, limit, beyond in zip(self.bounds, I8.limits, ("lt", "gt"), strict=True):
            if bound != limit:
                _limit(a, x, bound, beyond)

    def on_vector(
        self, a: Assembler, x: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        """Requantizes a vector in place, by `ChannelParams.vector_factors` in any registers."""
        mantissa, addend, shift = factors
        if self.has_negatives:
            a("vshr.s32", spare, x, 31)
        a("vqrdmulh.s32", x, x, mantissa)
        a("vadd.i32", x, x, addend)
        if self.has_negatives:
            a("vadd.i32", x, x, spare)
        a("vqshl.s32", x, *([x, shift] if shift.bank == x.bank else [shift]))
        if self.late_zero_point:
            _splat(a, spare, self.late_zero_point)
            a("vadd.i32", x, x, spare)
            a("vqshl.s32", x, x, _TOP_BYTE)
        a("vshr.s32", x, x, _TOP_BYTE)
        for bound, limit, keep in zip(self.bounds, I8.limits, ("vmax", "vmin"), strict=True):
            if bound != limit:
                _splat(a, spare, bound)
                a(f"{keep}.s32", x, x, spare)


def _limit(a: Assembler, x: Register, bound: Register | int, beyond: str) -> None:
    """Replaces x by the bound if comparing the two meets the condition `beyond`."""
    a("cmp", x, bound)
    a("it", Condition(beyond))
    a(f"mov{beyond}", x, bound)


def _splat(a: Assembler, vector: Register, byte: int) -> None:
    a(*(("vmov.i32", vector, byte) if byte >= 0 else ("vmvn.i32", vector, ~byte)))


class Int16RequantEmitter(NamedTuple):
    """Emits a 16x8 layer's requantization. Its factors are a Q0.31 multiplier and the bounds."""

    bounds: tuple[int, int]

    def on_scalar(
        self, a: Assembler, doubled: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        x = doubled
        a("smmulr", x, x, factors[0])
        if self.bounds == I16.limits:
            a("ssat", x, 16, x)
        elif self.bounds == (0, I16.limits[1]):
            a("usat", x, 15, x)
        else:
            for bound, beyond in zip(factors[1:], ("lt", "gt"), strict=True):
                _limit(a, x, bound, beyond)

    def on_vector(
        self, a: Assembler, x: Register, factors: Sequence[Register], spare: Register
    ) -> None:
        """Leaves the results in the lower halves of the lanes. The factors are core registers."""
        a("vqrdmulh.s32", x, x, factors[0])
        ends = zip(self.bounds, I16.limits, factors[1:], ("vmax", "vmin"), strict=True)
        for bound, limit, factor, keep in ends:
            if bound != limit:
                a("vdup.32", spare, factor)
                a(f"{keep}.s32", x, x, spare)
        a("vqmovnb.s32", x, x)


AnyRequantEmitter: TypeAlias = RequantEmitter | Int16RequantEmitter


class ChannelParams(NamedTuple):
    """A layer's weights, biases and requantization factors, each indexed by output channel."""

    filters: Array
    #: The bias, with the input's zero point folded in.
    biases: Array
    #: The mantissa, the addend and the right shift.
    factors: Array
    #: The greatest magnitude that any accumulator can reach.
    accumulator_bound: int
    requant: AnyRequantEmitter
    #: Whether the weights fit four bits, and should stay packed.
    is_int4: bool

    @classmethod
    def of(cls, operands: GemmOperands, x: View) -> "ChannelParams | None":
        """Returns None for a layer that needs the general kernels."""
        all_int8 = x.dtype is operands.output_type is DType.INT8
        if not (all_int8 and operands.multiplier and operands.is_packable):
            return None
        if operands.filters.dtype != np.int8 or 0 in (*operands.filters.shape, *x.shape):
            return None
        least, greatest = operands.accumulator_limits()
        accumulator_bound = np.maximum(-least, greatest)
        mantissa, exponent = (
            np.broadcast_to(part, accumulator_bound.shape) for part in operands.multiplier
        )
        zero_point, (low, high) = operands.output_zero_point, map(int, operands.bounds)
        lowest, highest = (
            np.clip(operands.multiplier.apply(x) + zero_point, low, high) for x in (least, greatest)
        )
        # A channel with a constant output often has a huge bias or shift. It then gets no weights,
        # and its addend alone gives that output.
        usual = (
            (exponent < 0)
            & (-exponent <= _MAX_SHIFT_WITH_ZERO_POINT)
            & (accumulator_bound < SMALL_SUM)
        )
        live = usual | (lowest != highest) | (exponent > 0) | (accumulator_bound >= 2**31)
        if (live & ((exponent >= 0) | (accumulator_bound >= 2**30))).any():
            return None
        shift = np.where(live, -exponent, 1)
        late_zero_point = zero_point if shift.max() > _MAX_SHIFT_WITH_ZERO_POINT else 0
        offset = np.where(live, zero_point, lowest) - late_zero_point
        addend = (offset << shift) + (1 << (shift - 1))
        return cls(
            operands.filters * live.reshape(-1, 1, 1, 1),
            operands.accumulators_at_zero() * live,
            np.stack([mantissa * live, addend, shift], axis=1),
            int((accumulator_bound * live).max()),
            RequantEmitter((low, high), low < zero_point, late_zero_point),
            operands.is_int4,
        )

    def with_common_shift(self) -> "ChannelParams":
        """Scales each channel's weights so that all have one shift, which SSAT applies for free.

        This is for kernels that store int16 weights. The high multiply then has spare low bits, so
        the addend does its rounding. A layer whose shifts are far apart is returned as it is.
        """
        requant = self.requant
        if not isinstance(requant, RequantEmitter) or requant.has_negatives:
            return self
        mantissa, addend, shift = self.factors.T
        used = shift[mantissa != 0]
        if not used.size or self.accumulator_bound >= SMALL_SUM:
            return self
        least, most = int(used.max()) + 1, int(used.min()) + _MAX_WEIGHT_SHIFT
        if least > min(most, _MAX_SHIFT_WITH_ZERO_POINT):
            return self
        common = min(max(_USUAL_COMMON_SHIFT, least), most)
        # A channel without a mantissa is a constant, which needs no weights.
        is_live = mantissa != 0
        scale = np.where(is_live, 1 << np.maximum(common - shift, 0), 0)
        addend = np.where(is_live, addend * scale + scale // 2, addend >> shift << common)
        return self._replace(
            filters=self.filters * scale.reshape(-1, 1, 1, 1),
            biases=self.biases * scale,
            factors=np.stack([mantissa, addend], axis=1),
            accumulator_bound=self.accumulator_bound * int(scale.max()),
            requant=requant._replace(common_shift=common),
        )

    @property
    def is_per_tensor(self) -> bool:
        return bool((self.factors == self.factors[0]).all())

    @property
    def vector_factors(self) -> Array:
        """The factors with left shifts in place of right shifts, as Helium takes them."""
        if isinstance(self.requant, Int16RequantEmitter):
            return self.factors
        top = 0 if self.requant.late_zero_point else _TOP_BYTE
        return np.asarray(self.factors * [1, 1, -1] + [0, 0, top])


def as_words(*parts: Array) -> Array:
    """Concatenates arrays as int32 words. Bytes and halfwords keep their size."""
    narrow = (part if part.itemsize < 4 else part.astype(np.int32) for part in parts)
    return np.concatenate([part.reshape(-1).view(np.int32) for part in map(np.copy, narrow)])
