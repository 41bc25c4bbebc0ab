"""Chooses the GEMM microkernel for an instruction set and an operand type.

The portable microkernels are registered here. An instruction set that has its own registers them
with a higher priority from a file in this package, as `neon.py` does.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from roundel.kernels.candidates import Candidates
from roundel.kernels.gemm.microkernels.base import (
    Int8DotMicrokernel,
    Int16DotMicrokernel,
    Microkernel,
)
from roundel.lang.targets import Isa


class GemmShape(NamedTuple):
    """Each of `pixels` outputs is a sum over `runs` contiguous stretches of `length` inputs."""

    pixels: int
    runs: int
    length: int


_Microkernels: TypeAlias = Candidates[Callable[..., Microkernel | None]]
#: A candidate takes the `Isa`, and returns a microkernel or None to decline.
FLOAT_MICROKERNELS: _Microkernels = Candidates()
INT16_MICROKERNELS: _Microkernels = Candidates()
#: These candidates take a `GemmShape` too.
INT8_MICROKERNELS: _Microkernels = Candidates()


def float_microkernel(isa: Isa) -> Microkernel:
    """Returns the microkernel for float inputs that are contiguous in memory."""
    return FLOAT_MICROKERNELS.choose(isa)


def int16_microkernel(isa: Isa) -> Microkernel:
    """Returns the microkernel for packed weights and inputs that fit int16."""
    return INT16_MICROKERNELS.choose(isa)


def int8_microkernel(isa: Isa, *, pixels: int = 2, runs: int = 1, length: int = 64) -> Microkernel:
    """Returns the microkernel for packed 8-bit weights and 8-bit inputs."""
    return INT8_MICROKERNELS.choose(isa, GemmShape(pixels, runs, length))


FLOAT_MICROKERNELS.register(priority=0)(Microkernel)
INT16_MICROKERNELS.register(priority=0)(Microkernel)
INT16_MICROKERNELS.register(priority=10, isa=lambda isa: isa.has_int16_dot)(Int16DotMicrokernel)


@INT8_MICROKERNELS.register(priority=0)
def _widened_to_int16(isa: Isa, _: GemmShape) -> Microkernel:
    return int16_microkernel(isa)


@INT8_MICROKERNELS.register(priority=10, isa=lambda isa: isa.dot_input is not None)
def _int8_dot(isa: Isa, _: GemmShape) -> Microkernel:
    return Int8DotMicrokernel(isa)
