"""Which of the products is fastest on a target, for each kind of operand."""

from roundel.kernels.gemm.microkernels.base import DotProduct, Microkernel, WordProduct
from roundel.kernels.gemm.microkernels.neon import (
    ByteMatrices,
    LaneDot,
    LaneProduct,
    PairedBytes,
    WideningProduct,
)
from roundel.lang.targets.base import Target


def float_product(target: Target) -> Microkernel:
    """For inputs that are neighbours in memory."""
    return LaneProduct(target) if target.has_lane_multiply else Microkernel(target)


def word_product(target: Target) -> Microkernel:
    """For packed weights and inputs that fit int16."""
    if target.has_lane_multiply:
        return WideningProduct(target)
    return WordProduct(target) if target.has_int16_dot else Microkernel(target)


def byte_product(
    target: Target, *, pixels: int = 2, runs: int = 1, length: int = 64
) -> Microkernel:
    """For packed bytes, where each of the pixels sums so many runs of such a length."""
    if not target.has_lane_multiply:
        return DotProduct(target) if target.dot_input else word_product(target)
    if not target.dot_input:
        return PairedBytes(target)
    # The matrices' inputs must be interleaved, and their sums parted again.
    by_dots, by_matrices = runs * -(-length // 4), 1.15 * runs * -(-length // 8) + 1
    has_matrices = "i8mm" in target.features and pixels > 1
    return ByteMatrices(target) if has_matrices and by_matrices < by_dots else LaneDot(target)
