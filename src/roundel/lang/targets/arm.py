"""AArch64 NEON, with and without the dot product instructions."""

from dataclasses import replace

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Target
from roundel.lang.types import F32, I8, I16, I32, U8, U16
from roundel.lang.values import Value


def _instruction(llvm: str, c: str, *arguments: Value) -> Value:
    """An instruction whose result is four int32 lanes."""
    casts = (f"(int{a.type.bits}x{a.lanes}_t){{{i}}}" for i, a in enumerate(arguments))
    intrinsic = Intrinsic(f"llvm.aarch64.neon.{llvm}", f"{c}({', '.join(casts)})", "arm_neon.h")
    return arguments[0].builder.intrinsic(intrinsic, I32.of(4), *arguments)


class Neon(Target):
    def dot(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if "dotprod" in self.features:
            return _instruction("sdot.v4i32.v16i8", "vdotq_s32", sums, inputs, weights)
        halves = [
            inputs.shuffle(half).to(I16) * weights.shuffle(half).to(I16)
            for half in (range(8), range(8, 16))
        ]
        pairs = [_instruction("saddlp.v4i32.v8i16", "vpaddlq_s16", half) for half in halves]
        return sums + _instruction("addp.v4i32", "vpaddq_s32", *pairs)

    def pick(self, table: Pointer, indices: Value) -> Value:
        """By the four bytes of each entry."""
        places = ((indices & 7) * 0x04040404 + 0x03020100).bits_as(U8)
        halves = ((table + first).load(4).bits_as(U8) for first in (0, 4))
        call = (
            "vqtbl2q_u8(((uint8x16x2_t){{{{(uint8x16_t){0}, (uint8x16_t){1}}}}}), (uint8x16_t){2})"
        )
        intrinsic = Intrinsic("llvm.aarch64.neon.tbl2.v16i8", call, "arm_neon.h")
        return indices.builder.intrinsic(intrinsic, U8.of(16), *halves, places).bits_as(I32)

    def widen_half(self, bits: Value) -> Value:
        if bits.lanes != self.lanes:
            return super().widen_half(bits)
        call = "vcvt_f32_f16((float16x4_t){0})"
        intrinsic = Intrinsic("llvm.aarch64.neon.vcvthf2fp", call, "arm_neon.h")
        return bits.builder.intrinsic(intrinsic, F32.of(4), bits.to(U16))

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        if x.lanes != self.lanes:
            return super().high_multiply(x, mantissa)
        return _instruction("sqrdmulh.v4i32", "vqrdmulhq_s32", *x.matched(mantissa))

    def rounding_shift(self, x: Value, bits: Value) -> Value:
        if x.lanes != self.lanes:
            return super().rounding_shift(x, bits)
        # The instruction rounds ties up, so negative numbers that will be shifted lose one first.
        x, leftward = x.matched(-bits)
        nudged = _instruction("sqadd.v4i32", "vqaddq_s32", x, (x & leftward) >> 31)
        return _instruction("srshl.v4i32", "vrshlq_s32", nudged, leftward)


NEON = Neon(
    "neon",
    lanes=4,
    registers=32,
    dot_temporaries=4,
    dot_input=I8,
    pick_bits=3,
    unroll_budget=48,
    architecture="aarch64",
)
NEON_DOT = replace(
    NEON,
    name="neon-dot",
    dot_temporaries=0,
    unroll_budget=96,
    features=("dotprod",),
    c_flags=("-march=armv8.2-a+dotprod",),
)
