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
from roundel.lang.targets.base import Target


def float_product(target: Target) -> Microkernel:
    """For inputs that are neighbours in memory."""
    return NeonFloatMicrokernel(target) if target.has_lane_multiply else Microkernel(target)


def word_product(target: Target) -> Microkernel:
    """For packed weights and inputs that fit int16."""
    if target.has_lane_multiply:
        return NeonInt16Microkernel(target)
    return Int16DotMicrokernel(target) if target.has_int16_dot else Microkernel(target)


def byte_product(
    target: Target, *, pixels: int = 2, runs: int = 1, length: int = 64
) -> Microkernel:
    """For packed bytes, where each of the pixels sums so many runs of such a length."""
    if not target.has_lane_multiply:
        return Int8DotMicrokernel(target) if target.dot_input else word_product(target)
    if not target.dot_input:
        return NeonInt8MullMicrokernel(target)
    # The matrices' inputs must be interleaved, and their sums parted again.
    by_dots, by_matrices = runs * -(-length // 4), 1.15 * runs * -(-length // 8) + 1
    has_matrices = "i8mm" in target.features and pixels > 1
    return (
        NeonI8mmMicrokernel(target)
        if has_matrices and by_matrices < by_dots
        else NeonInt8DotMicrokernel(target)
    )
