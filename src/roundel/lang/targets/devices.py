"""Microcontrollers, for which programs are only ever printed as C."""

from dataclasses import replace

from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.targets.options import CompileOptions
from roundel.lang.types import I32
from roundel.lang.values import Value


def _instruction(name: str, *arguments: Value) -> Value:
    casts = ", ".join(f"(int32x4_t){{{number}}}" for number in range(len(arguments)))
    intrinsic = Intrinsic("", f"{name}({casts})", "arm_mve.h")
    return arguments[0].builder.intrinsic(intrinsic, I32.of(4), *arguments)


class Helium(Isa):
    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        if x.lanes != self.lanes:
            return super().high_multiply(x, mantissa)
        return _instruction("vqrdmulhq_s32", *x.matched(mantissa))

    def rounding_shift(self, x: Value, bits: Value) -> Value:
        if x.lanes != self.lanes:
            return super().rounding_shift(x, bits)
        # The instruction rounds ties up, so negative numbers that will be shifted lose one first.
        x, leftward = x.matched(-bits)
        nudged = _instruction("vqaddq_s32", x, (x & leftward) >> 31)
        return _instruction("vrshlq_s32", nudged, leftward)


DEVICE_OPTIONS = CompileOptions(minimize_ram=True, cache_bytes=4 << 10, alignment=8)
ANY_DEVICE = Isa("portable", unroll_budget=8)
CORTEX_M0 = replace(ANY_DEVICE, name="cortex-m0", registers=6, architecture="thumb")
CORTEX_M4 = replace(
    ANY_DEVICE, name="cortex-m4", registers=10, architecture="thumb", features=("dsp",)
)
CORTEX_M55 = Helium(
    "cortex-m55",
    lanes=4,
    registers=8,
    packs_bytes=False,
    unroll_budget=8,
    architecture="thumb",
    features=("dsp", "mve"),
)
RV32IMC = replace(ANY_DEVICE, name="rv32imc", registers=20, architecture="riscv32")
