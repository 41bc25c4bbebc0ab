"""Defines `Microcontroller`, the base of the small in-order cores that C is exported for."""

from dataclasses import dataclass

from roundel.lang.pointers import Pointer
from roundel.lang.targets.base import Isa
from roundel.lang.types import I32, I64
from roundel.lang.values import Value


@dataclass(frozen=True)
class Microcontroller(Isa):
    """A core whose time is close to its count of instructions, so loop overhead is never hidden."""

    pointer_bits: int = 32
    unroll_budget: int = 8
    #: The scalar float registers that a kernel may fill, or 0 if the core usually has no FPU.
    float_registers: int = 0

    def fractional_multiply(self, x: Value, mantissa: Value) -> Value:
        """Returns x * mantissa / 2**30, rounded down, for a scalar x of less than 2**28 in size."""
        # This is the high word of a product, which is one instruction.
        return ((x << 2).to(I64) * mantissa.to(I64) >> 32).to(I32)

    def load_floats(self, first: Pointer, count: int) -> list[Value]:
        """Loads consecutive floats, each as a scalar."""
        return [(first + number).load() for number in range(count)]
