"""Implements the float and integer GEMM microkernels for WebAssembly's SIMD128.

They compute as the portable ones do, but in smaller tiles. V8's TurboFan may schedule all of a K
step's loads before any of its arithmetic, so every operand of a step needs a register of its own.
"""

from collections.abc import Sequence

from roundel.kernels.gemm.microkernels.base import ChannelBlock, Int16DotMicrokernel, Microkernel
from roundel.kernels.gemm.microkernels.selection import FLOAT_MICROKERNELS, INT16_MICROKERNELS
from roundel.lang.targets.wasm import is_wasm


class Simd128Microkernel(Microkernel):
    """The float32 microkernel, on `v128.load32_splat`, `f32x4.mul` and `f32x4.add`."""

    def fits(self, pixels: int, blocks: int) -> bool:
        # The last register holds a product.
        return pixels * blocks + pixels + blocks + 1 <= self.isa.registers


class Simd128DotMicrokernel(Simd128Microkernel, Int16DotMicrokernel):
    """The integer microkernel, on `i32x4.dot_i16x8_s`."""

    # `v128.load8x8_s` widens weights almost for free, and a package is downloaded.
    prefers_int16 = False

    def cycles(self, pixels: int, blocks: Sequence[ChannelBlock]) -> float:
        # Each block widens its weights, and has constants that crowd the epilogue's registers.
        return super().cycles(pixels, blocks) + len(blocks) / 2


FLOAT_MICROKERNELS.register(priority=20, isa=is_wasm)(Simd128Microkernel)
INT16_MICROKERNELS.register(priority=20, isa=is_wasm)(Simd128DotMicrokernel)
