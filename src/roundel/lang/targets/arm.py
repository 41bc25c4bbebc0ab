"""Describes AArch64 NEON: the baseline, the dot product (SDOT) and the int8 matrix product."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy.typing as npt

from roundel.lang.pointers import Pointer
from roundel.lang.shuffles import concatenate
from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.targets.options import Target
from roundel.lang.targets.registry import register_host
from roundel.lang.types import F16, F32, I8, I16, I32, U8, U16, Kind, Type
from roundel.lang.values import Operand, Value

FLOAT16_FEATURE = "fullfp16"
_C_KINDS = {Kind.INT: "int", Kind.UINT: "uint", Kind.FLOAT: "float"}
_INT32X4, _INT16X8 = I32.of(4), I16.of(8)


def _cast(number: int, value: Value) -> str:
    return f"({_C_KINDS[value.type.kind]}{value.type.bits}x{value.lanes}_t){{{number}}}"


def instruction(llvm: str, c: str, result: Type, *arguments: Value) -> Value:
    casts = ", ".join(_cast(*argument) for argument in enumerate(arguments))
    intrinsic = Intrinsic(f"llvm.aarch64.neon.{llvm}", f"{c}({casts})", "arm_neon.h")
    return arguments[0].builder.intrinsic(intrinsic, result, *arguments)


def widening_multiply(a: Value, b: Value) -> Value:
    """Multiplies two 64-bit signed vectors by SMULL. LLVM fuses an addition into SMLAL."""
    wide = Type(Kind.INT, 2 * a.type.bits, a.lanes)
    return instruction(f"smull.v{wide.lanes}i{wide.bits}", f"vmull_s{a.type.bits}", wide, a, b)


def pair_sums(halfwords: Value) -> Value:
    return instruction("saddlp.v4i32.v8i16", "vpaddlq_s16", _INT32X4, halfwords)


def halves(vector: Value) -> list[Value]:
    half = vector.lanes // 2
    return [vector.lanes_from(first, half) for first in (0, half)]


def from_table(parts: Sequence[Value], indices: Value, beyond: Value | None = None) -> Value:
    """Looks up bytes by TBL or TBX. An index past the table gives 0, or that lane of `beyond`."""
    fallback, count = [beyond] if beyond is not None else [], len(parts)
    arguments = [*fallback, *parts, indices]
    casts = [_cast(*argument) for argument in enumerate(arguments)]
    if count > 1:
        members = "{{{{" + ", ".join(casts[len(fallback) : -1]) + "}}}}"
        casts[len(fallback) : -1] = [f"((uint8x16x{count}_t){members})"]
    name = f"tb{'x' if fallback else 'l'}{count}"
    call = f"vq{name}q_u8({', '.join(casts)})"
    intrinsic = Intrinsic(f"llvm.aarch64.neon.{name}.v16i8", call, "arm_neon.h")
    return indices.builder.intrinsic(intrinsic, U8.of(16), *arguments)


class Neon(Isa):
    shuffles_bytes = True

    def shuffle_bytes(self, table: Value, indices: Value) -> Value:
        return from_table([table], indices)

    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if "dotprod" in self.features:
            return instruction("sdot.v4i32.v16i8", "vdotq_s32", _INT32X4, sums, inputs, weights)
        pairs = map(pair_sums, map(widening_multiply, halves(inputs), halves(weights)))
        return sums + instruction("addp.v4i32", "vpaddq_s32", _INT32X4, *pairs)

    def translate_bytes(self, table: Pointer, codes: Value) -> Value:
        entries = None
        for first in range(0, 256, 64):
            parts = [(table.to(U8) + first + part).load(16) for part in range(0, 64, 16)]
            entries = from_table(parts, codes ^ first, entries)
        assert entries is not None
        return entries

    def widen_half(self, bits: Value) -> Value:
        if bits.lanes != self.lanes:
            return super().widen_half(bits)
        call = "vcvt_f32_f16((float16x4_t){0})"
        intrinsic = Intrinsic("llvm.aarch64.neon.vcvthf2fp", call, "arm_neon.h")
        return bits.builder.intrinsic(intrinsic, F32.of(4), bits.to(U16))

    def extreme(self, a: Value, b: Operand, *, greater: bool) -> Value:
        if a.type not in (F32.of(4), F16.of(8)):
            return super().extreme(a, b, greater=greater)
        name, element = "max" if greater else "min", f"f{a.type.bits}"
        names = f"f{name}.v{a.lanes}{element}", f"v{name}q_{element}"
        return instruction(*names, a.type, *a.broadcast_with(b))

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        if x.lanes != self.lanes:
            return super().high_multiply(x, mantissa)
        return instruction("sqrdmulh.v4i32", "vqrdmulhq_s32", _INT32X4, *x.broadcast_with(mantissa))

    def rounding_shift(self, x: Value, bits: Value) -> Value:
        if x.lanes != self.lanes:
            return super().rounding_shift(x, bits)
        # The instruction rounds ties up, so negative numbers that will be shifted lose one first.
        x, leftward = x.broadcast_with(-bits)
        nudged = instruction("sqadd.v4i32", "vqaddq_s32", _INT32X4, x, (x & leftward) >> 31)
        return self.shift_ties_up(nudged, leftward)

    def shift_operands(self, bits: npt.NDArray[Any]) -> list[npt.NDArray[Any]]:
        return [-bits]

    def shift_ties_up(self, x: Value, *operands: Value) -> Value:
        whole = (value.resized(4) for value in x.broadcast_with(*operands))
        return instruction("srshl.v4i32", "vrshlq_s32", _INT32X4, *whole).resized(x.lanes)

    def narrow_to_int16(self, low: Value, high: Value, *, fits_int16: bool) -> Value:
        if fits_int16:
            return low.bitcast(I16).shuffle(range(0, 16, 2), high.bitcast(I16))
        return concatenate(
            [instruction("sqxtn.v4i16", "vqmovn_s32", I16.of(4), v) for v in (low, high)]
        )

    def saturating_add_int16(self, a: Value, b: Value) -> Value:
        return instruction("sqadd.v8i16", "vqaddq_s16", _INT16X8, *a.broadcast_with(b))

    def narrow_to_bytes(self, low: Value, high: Value, byte: Type) -> Value:
        names = ("sqxtn.v8i8", "vqmovn_s16") if byte.is_signed else ("sqxtun.v8i8", "vqmovun_s16")
        return concatenate([instruction(*names, byte.of(8), words) for words in (low, high)])


def is_neon(isa: Isa) -> bool:
    return isinstance(isa, Neon)


def with_float16(target: Target) -> Target:
    """Enables float16 arithmetic, if the target is Armv8.2 or later. The CPU must then have it."""
    if "dotprod" not in target.isa.features:
        return target
    isa = replace(target.isa, features=(*target.isa.features, FLOAT16_FEATURE))
    return replace(target, isa=isa).with_options(float16=True)


NEON = register_host(
    Neon(
        "neon",
        rank=10,
        lanes=4,
        registers=32,
        has_lane_multiply=True,
        translates_bytes=True,
        unroll_budget=64,
        triple="aarch64-linux-gnu",
        # An out-of-order core loses nothing by code that is scheduled for an in-order one.
        tuning="cortex-a53",
        schedules_in_order=True,
    )
)
NEON_DOT = register_host(
    replace(
        NEON,
        name="neon-dot",
        rank=20,
        dot_input=I8,
        features=("dotprod",),
        tuning="cortex-a55",
        c_flags=("-march=armv8.2-a+dotprod",),
    )
)
NEON_I8MM = register_host(
    replace(
        NEON_DOT,
        name="neon-i8mm",
        rank=30,
        features=("dotprod", "i8mm"),
        # Every chip with this extension has out-of-order cores, where larger tiles gain more.
        tuning="neoverse-v2",
        schedules_in_order=False,
        c_flags=("-march=armv8.2-a+dotprod+i8mm",),
    )
)
