"""Which of the products is fastest on a target, for each kind of operand."""

from roundel.kernels.gemm.microkernels.base import (
    Int8DotMicrokernel,
    Int16DotMicrokernel,
    Microkernel,
)
from roundel.kernels.gemm.microkernels.neon import (
    NeonFloatMicrokernel,
    NeonI8mmMicrokernel,
    NeonInt8DotMicrokernel,
    NeonInt8MullMicrokernel,
    NeonInt16Microkernel,
)
from roundel.lang.targets.base import Isa


def float_product(isa: Isa) -> Microkernel:
    """For inputs that are neighbours in memory."""
    return NeonFloatMicrokernel(isa) if isa.has_lane_multiply else Microkernel(isa)


def word_product(isa: Isa) -> Microkernel:
    """For packed weights and inputs that fit int16."""
    if isa.has_lane_multiply:
        return NeonInt16Microkernel(isa)
    return Int16DotMicrokernel(isa) if isa.has_int16_dot else Microkernel(isa)


def byte_product(isa: Isa, *, pixels: int = 2, runs: int = 1, length: int = 64) -> Microkernel:
    """For packed bytes, where each of the pixels sums so many runs of such a length."""
    if not isa.has_lane_multiply:
        return Int8DotMicrokernel(isa) if isa.dot_input else word_product(isa)
    if not isa.dot_input:
        return NeonInt8MullMicrokernel(isa)
    # The matrices' inputs must be interleaved, and their sums parted again.
    by_dots, by_matrices = runs * -(-length // 4), 1.15 * runs * -(-length // 8) + 1
    has_matrices = "i8mm" in isa.features and pixels > 1
    return (
        NeonI8mmMicrokernel(isa)
        if has_matrices and by_matrices < by_dots
        else NeonInt8DotMicrokernel(isa)
    )
