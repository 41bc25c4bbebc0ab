"""Describes Arm Cortex-M: the base instruction set, the DSP extension, and Helium (MVE)."""

from dataclasses import replace

from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.targets.registry import ANY_DEVICE, register_device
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
        return _instruction("vqrdmulhq_s32", *x.broadcast_with(mantissa))

    def rounding_shift(self, x: Value, bits: Value) -> Value:
        if x.lanes != self.lanes:
            return super().rounding_shift(x, bits)
        # The instruction rounds ties up, so negative numbers that will be shifted lose one first.
        x, leftward = x.broadcast_with(-bits)
        nudged = _instruction("vqaddq_s32", x, (x & leftward) >> 31)
        return _instruction("vrshlq_s32", nudged, leftward)


CORTEX_M0 = register_device(
    replace(ANY_DEVICE, name="cortex-m0", triple="thumbv6m-none-eabi", pointer_bits=32, registers=6)
)
CORTEX_M4 = register_device(
    replace(
        CORTEX_M0, name="cortex-m4", triple="thumbv7em-none-eabi", features=("dsp",), registers=10
    )
)
CORTEX_M55 = register_device(
    Helium(
        "cortex-m55",
        triple="thumbv8.1m.main-none-eabi",
        pointer_bits=32,
        features=("dsp", "mve"),
        lanes=4,
        registers=8,
        packs_bytes=False,
        unroll_budget=8,
    )
)
