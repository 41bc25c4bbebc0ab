"""Adapts Helium's VMLADAV microkernel to the two-pass GEMM.

Inputs are never widened, since a dot product of bytes is twice as fast. So their zero point cannot
be subtracted. Packing sums each filter instead, and folds the zero point into a bias.
"""

from dataclasses import dataclass

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.kernels.cortex_m.helium_microkernel import (
    VECTOR_BYTES,
    DotProducts,
    lane_offsets,
)
from roundel.kernels.cortex_m.tile_gemm.microkernel import Packing, TileMicrokernel
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I32
from roundel.lang.assembly import Address, Assembler, PostIndexed, Q, R, Register, Routine

#: The lanes of a gather, whose offsets must fit 16 bits.
_GATHERED = 8
MAX_GATHER_STRIDE = 2**16 // _GATHERED


@dataclass(frozen=True)
class HeliumMicrokernel(TileMicrokernel):
    """A K step is one vector of each pixel's inputs."""

    @property
    def is_staged(self) -> bool:
        return self.sums_inputs

    @property
    def patch_depth(self) -> int:
        """Staging predicates its loads, so it needs no padding."""
        return self.depth if self.is_staged else super().patch_depth

    @property
    def step(self) -> int:
        return VECTOR_BYTES // self.input_bytes

    @property
    def filters(self) -> int:
        return self._products(self.steps).filters

    @property
    def input_step(self) -> int:
        return VECTOR_BYTES

    @property
    def pixel_step(self) -> int:
        return self.steps * VECTOR_BYTES

    def _products(self, steps: int) -> DotProducts:
        return DotProducts(
            self.pixels, steps, self.steps, self.block, 8 * self.input_bytes, self.is_int4
        )

    def sums_scratch(self) -> View:
        return View.scratch(DType.INT32, (self.pixels, self.block))

    def pack(self, weights: Array) -> Array:
        return self._products(weights.shape[1]).pack(weights)

    def biases_scratch(self) -> View:
        return View.scratch(DType.INT32, (self.channels,))

    def emit_pack(self, builder: KernelBuilder, weights: View, packing: Packing) -> None:
        assert packing.biases is not None
        self.fill_last_steps(builder, packing.packed, builder.constant(I32, 0))
        routine = self._pack_routine(*shape_hint(weights.strides))
        builder.run(
            routine, packing.packed, packing.source, packing.biases, -packing.input_zero_point
        )

    def _pack_routine(self, filter_stride: int, depth_stride: int) -> Routine:
        purpose = "Interleaves the filters of each tile, and sums them."
        a = Assembler("pack", purpose, "packed", "weights", "biases", "offset")
        packed, weights, biases, offset, total, into, source, depth, tiles = R[:9]
        jump, tile_step = R[10], self.filters * VECTOR_BYTES
        a.constant(depth, self.depth)
        if depth_stride != 1:
            lane_offsets(a, Q[1], depth_stride, 16)
        for filters in a.pieces(self.channels, self.filters, tiles):
            for number in range(filters):
                a.offset(into, packed, number * VECTOR_BYTES)
                a.offset(source, weights, number * filter_stride)
                a("mov", total, 0)
                if depth_stride == 1:
                    _copy_and_sum(a, PostIndexed(into, tile_step), source, total, depth)
                else:
                    # Only a gather of halfwords reaches far enough, and it fills half a step.
                    a("mov", jump, _GATHERED)
                    with a.tail_predicated_loop(depth, 16):
                        a("vldrb.s16", Q[0], Address(source, Q[1]))
                        a.offset(source, source, _GATHERED * depth_stride)
                        a("vaddva.s16", total, Q[0])
                        a("vstrb.16", Q[0], Address(into))
                        a("add", into, into, jump)
                        a("rsb", jump, jump, tile_step)
                a("mul", total, total, offset)
                a("str", total, PostIndexed(biases, 4))
            a.offset(packed, packed, self.weight_bytes(filters, self.steps))
            a.offset(weights, weights, filters * filter_stride)
        return a.finish()

    def stage_routine(self, pixels: int) -> Routine:
        purpose = "Pads the patches to whole vectors, and sums each."
        a = Assembler("stage", purpose, "staged", "patches", "input_sums", "offset")
        staged, patches, input_sums, offset, total, depth = R[:6]
        a.constant(depth, self.depth)
        for _ in range(pixels):
            a("mul", total, offset, depth)
            _copy_and_sum(a, PostIndexed(staged, VECTOR_BYTES), patches, total, depth)
            a.offset(patches, patches, self.depth - self.steps * self.step)
            a("str", total, PostIndexed(input_sums, 4))
        return a.finish()

    def multiply_routine(self, steps: int) -> Routine:
        return self._products(steps).routine()


def _copy_and_sum(
    a: Assembler, into: PostIndexed, source: Register, total: Register, length: Register
) -> None:
    with a.tail_predicated_loop(length, 8):
        a("vldrb.8", Q[0], PostIndexed(source, VECTOR_BYTES))
        a("vaddva.s8", total, Q[0])
        a("vstrb.8", Q[0], into)
