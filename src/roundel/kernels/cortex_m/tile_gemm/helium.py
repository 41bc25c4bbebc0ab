"""Adapts Helium's VMLADAV microkernel to the two-pass GEMM."""

from dataclasses import dataclass

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.kernels.cortex_m.helium_microkernel import (
    VECTOR_BYTES,
    DotProducts,
    lane_offsets,
)
from roundel.kernels.cortex_m.tile_gemm.microkernel import TileMicrokernel
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View
from roundel.lang import Pointer
from roundel.lang.assembly import Address, Assembler, PostIndexed, Q, R, Routine

#: The offsets of a gather's eight lanes must fit 16 bits.
MAX_GATHER_STRIDE = 2**16 // 8
_UNROLL = 8


@dataclass(frozen=True)
class HeliumMicrokernel(TileMicrokernel):
    """Takes int8 as they are if no zero point is in the way, and otherwise eight int16 a step."""

    @property
    def widens(self) -> bool:
        return self.has_input_zero_point or self.sums_inputs

    @property
    def _bits(self) -> int:
        return 16 if self.widens else 8 * self.input_bytes

    @property
    def step(self) -> int:
        return 8 * VECTOR_BYTES // self._bits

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
        return DotProducts(self.pixels, steps, self.steps, self.block, self._bits, self.is_int4)

    def sums_scratch(self) -> View:
        return View.scratch(DType.INT32, (self.pixels, self.block))

    def pack(self, weights: Array) -> Array:
        return self._products(weights.shape[1]).pack(weights)

    def emit_pack(
        self, builder: KernelBuilder, packed: Pointer, first: Pointer, weights: View
    ) -> None:
        routine = self._pack_routine(*shape_hint(weights.strides))
        builder.run(routine, packed, first, self.depth)

    def _pack_routine(self, filter_stride: int, depth_stride: int) -> Routine:
        a = Assembler("pack", "Interleaves the filters of each tile.", "packed", "weights", "depth")
        packed, weights, depth, tiles, into, source = R[:6]
        assert self._bits == 16, "a gather of sixteen bytes cannot reach far enough"
        if depth_stride != 1:
            lane_offsets(a, Q[1], depth_stride, 16)
        for filters in a.pieces(self.channels, self.filters, tiles):
            a("mov", into, packed)
            a("mov", source, weights)
            with a.tail_predicated_loop(depth, 16):
                for number in range(filters):
                    a("vldrb.s16", Q[0], Address(source, 0 if depth_stride == 1 else Q[1]))
                    is_last = number == filters - 1
                    skipped = self.filters - number if is_last else 1
                    a("vstrb.16", Q[0], PostIndexed(into, skipped * self.step))
                    onward = self.step * depth_stride - number * filter_stride
                    a.offset(source, source, onward if is_last else filter_stride)
            a.offset(packed, packed, self.weight_bytes(filters, self.steps))
            a.offset(weights, weights, filters * filter_stride)
        return a.finish()

    def widen_routine(self, pixels: int) -> Routine:
        purpose = "Widens the patches to int16."
        a = Assembler("widen", purpose, "halfwords", "patches", "input_sums", "offset")
        halfwords, patches, input_sums, offset, total = R[:5]
        for _ in range(pixels):
            is_unrolled = self.steps < _UNROLL
            if self.sums_inputs and not is_unrolled:
                a("mov", total, 0)
            for steps in a.pieces(self.steps, _UNROLL, R[12]):
                for step in range(steps):
                    a("vldrb.s16", Q[0], PostIndexed(patches, self.step))
                    if self.has_input_zero_point:
                        a("vadd.i16", Q[0], Q[0], offset)
                    if self.sums_inputs:
                        a("vaddv.s16" if is_unrolled and step == 0 else "vaddva.s16", total, Q[0])
                    a("vstrh.16", Q[0], PostIndexed(halfwords, VECTOR_BYTES))
            if self.sums_inputs:
                a("str", total, PostIndexed(input_sums, 4))
        return a.finish()

    def multiply_routine(self, steps: int) -> Routine:
        return self._products(steps).routine()
