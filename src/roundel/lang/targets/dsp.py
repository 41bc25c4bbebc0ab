"""Describes the scalar instructions of Arm's DSP extension, which Cortex-M4 and M55 share."""

from roundel.lang.syntax import Intrinsic
from roundel.lang.targets.base import Isa
from roundel.lang.targets.microcontroller import Microcontroller
from roundel.lang.types import I32, I64
from roundel.lang.values import Operand, Value


def _scalar(mnemonic: str, *arguments: Value) -> Value:
    """Records an instruction on core registers, as inline assembly: GCC would not choose it."""
    names, function = "abc"[: len(arguments)], f"arm_{mnemonic}"
    operands = ", ".join(f"%{number}" for number in range(len(names) + 1))
    inputs = ", ".join(f'"r"({name})' for name in names)
    definition = f"""\
static INLINE int32_t {function}({", ".join(f"int32_t {name}" for name in names)}) {{
  int32_t result;
  __asm__("{mnemonic} {operands}" : "=r"(result) : {inputs});
  return result;
}}"""
    call = f"{function}({', '.join(f'{{{number}}}' for number in range(len(names)))})"
    return arguments[0].builder.intrinsic(Intrinsic("", call, "", definition), I32, *arguments)


class Dsp(Microcontroller):
    """A core with multiplications that keep the rounded high word of the product."""

    def rounded_high_word(self, x: Value, factor: Value) -> Value:
        """Returns x * factor / 2**32 with ties rounded up."""
        x, factor = x.broadcast_with(factor)
        if x.lanes == 1:
            return _scalar("smmulr", x, factor)
        return ((x.to(I64) * factor.to(I64) + 2**31) >> 32).to(I32)

    def small_high_multiply(self, x: Value, mantissa: Value, addend: Operand) -> Value:
        """Returns `high_multiply` plus an addend, for an x that can be doubled."""
        x, mantissa = x.broadcast_with(mantissa)
        if x.lanes > 1:
            return self.high_multiply(x, mantissa) + addend
        if isinstance(addend, Value):
            return _scalar("smmlar", x << 1, mantissa, addend)
        return _scalar("smmulr", x << 1, mantissa) + addend

    def clamp(self, x: Value, least: Operand, greatest: Operand) -> Value:
        """Uses SSAT or USAT for a range of whole bits, which GCC often fails to do in a loop."""
        if x.type == I32 and not isinstance(least, Value) and not isinstance(greatest, Value):
            bits = next((n for n in range(1, 31) if greatest == 2**n - 1), None)
            if bits and least in (0, -(2**bits)):
                call = f"ssat({{0}}, {bits + 1})" if least else f"usat({{0}}, {bits})"
                return x.builder.intrinsic(Intrinsic("", f"__builtin_arm_{call}", ""), I32, x)
        return super().clamp(x, least, greatest)

    def high_multiply(self, x: Value, mantissa: Value) -> Value:
        x, mantissa = x.broadcast_with(mantissa)
        if x.lanes > 1:
            return super().high_multiply(x, mantissa)
        # A doubled mantissa that wraps is 2**32 too small, which takes x off the high word.
        x, doubled = x.to(I32), mantissa.to(I32) << 1
        return _scalar("smmlar", x, doubled, x & (doubled >> 31))

    def leading_zeros(self, x: Value) -> Value:
        """Counts the zeros above the highest bit that is set in a scalar."""
        return _scalar("clz", x)


def has_helium(isa: Isa) -> bool:
    return "mve" in isa.features


def has_dsp_without_helium(isa: Isa) -> bool:
    return "dsp" in isa.features and not has_helium(isa)
