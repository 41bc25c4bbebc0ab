"""Describes Arm Cortex-M: the base instruction set, the DSP extension, and Helium (MVE)."""

from functools import cache

from roundel.lang.pointers import Pointer
from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.dsp import Dsp
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.targets.registry import register_device
from roundel.lang.types import F32, I16, I32, U32, lanes_for
from roundel.lang.values import Value


class Armv6M(Microcontroller):
    """Cortex-M0, whose only multiplication gives 32 bits. Wider products are built from halves."""

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        x, mantissa = x.broadcast_with(mantissa)
        x_high, x_low = x >> 16, (x & 0xFFFF).bitcast(U32)
        high, low = mantissa >> 16, mantissa & 0xFFFF
        carried = x_low * high.bitcast(U32) + (x_low * low.bitcast(U32) >> 16)
        middle = x_high * low + (carried & 0xFFFF).bitcast(I32) + 2**14
        return ((x_high * high + (carried >> 16).bitcast(I32)) << 1) + (middle >> 15)

    def fractional_multiply(self, x: Value, mantissa: Value) -> Value:
        # With a signed low half, the three lower products add up without overflow.
        x_low = x.to(I16).to(I32)
        x_high, high, low = (x - x_low) >> 16, mantissa >> 16, mantissa & 0xFFFF
        middle = (x_low * low >> 16) + x_low * high + x_high * low
        return (x_high * high << 2) + (middle >> 14)


@cache
def _load_multiple(count: int) -> Intrinsic:
    """Returns VLDM as a function. It needs consecutive registers, and takes the last ones."""
    name, vector, first = f"load_{count}_floats", f"f32x{lanes_for(count)}", 32 - count
    lanes = [f"x{lane}" for lane in range(count)]
    registers = "".join(
        f'  register float {x} __asm__("s{first + n}");\n' for n, x in enumerate(lanes)
    )
    results = ", ".join(f'"=t"({x})' for x in lanes)
    definition = f"""\
static INLINE {vector} {name}(const float_m *from) {{
#ifdef __ARM_FP
{registers}  __asm__ volatile("vldmia %{count}, {{s{first}-s31}}"
      : {results} : "r"(from) : "memory");
  return ({vector}){{{", ".join(lanes)}}};
#else
  return ({vector}){{{", ".join(f"from[{lane}]" for lane in range(count))}}};
#endif
}}"""
    return Intrinsic("", f"{name}({{0}})", "", definition)


class Armv7EM(Dsp):
    """Cortex-M4, with the DSP extension and usually an FPU."""

    def load_floats(self, first: Pointer, count: int) -> list[Value]:
        if count < 3:
            return super().load_floats(first, count)
        vector = F32.of(lanes_for(count))
        loaded = first.base.builder.intrinsic(_load_multiple(count), vector, first.value)
        return [loaded.lane(lane) for lane in range(count)]


def _instruction(name: str, *arguments: Value) -> Value:
    casts = ", ".join(f"(int32x4_t){{{number}}}" for number in range(len(arguments)))
    intrinsic = Intrinsic("", f"{name}({casts})", "arm_mve.h")
    return arguments[0].builder.intrinsic(intrinsic, I32.of(4), *arguments)


def _gather(table: Pointer, indices: Value) -> Value:
    """Loads four integers by their indices, and widens them to int32."""
    size = {8: "bq_gather", 16: "hq_gather_shifted", 32: "wq_gather_shifted"}[table.element.bits]
    name = f"vldr{size}_offset_{'s' if table.element.is_signed else 'u'}32"
    intrinsic = Intrinsic("", f"{name}({{0}}, (uint32x4_t){{1}})", "arm_mve.h")
    return indices.builder.intrinsic(intrinsic, I32.of(4), table.value, indices)


class Helium(Dsp):
    def rounded_high_word(self, x: Value, factor: Value) -> Value:
        if x.lanes != self.lanes:
            return super().rounded_high_word(x, factor)
        return _instruction("vrmulhq_s32", *x.broadcast_with(factor))

    def look_up(self, table: Pointer, indices: Value) -> Value:
        if indices.lanes != self.lanes or table.element != I32:
            return super().look_up(table, indices)
        return _gather(table, indices)

    def translate(self, table: Pointer, codes: Value) -> Value:
        if codes.lanes != self.lanes:
            return super().translate(table, codes)
        return _gather(table, codes & (2**table.element.bits - 1))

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


CORTEX_M0 = register_device(Armv6M("cortex-m0", triple="thumbv6m-none-eabi", registers=6))
CORTEX_M4 = register_device(
    Armv7EM(
        "cortex-m4",
        triple="thumbv7em-none-eabi",
        features=("dsp",),
        registers=10,
        float_registers=30,
    )
)
CORTEX_M55 = register_device(
    Helium(
        "cortex-m55",
        triple="thumbv8.1m.main-none-eabi",
        features=("dsp", "mve"),
        lanes=4,
        registers=8,
        packs_bytes=False,
    )
)
