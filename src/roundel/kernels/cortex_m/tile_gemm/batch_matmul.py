"""Multiplies two int8 activations, as attention does, by packing one of them at run time.

Each right-hand matrix is packed into scratch as if it were a layer's weights, from any strides. The
rows of its left-hand matrix are then that layer's pixels.
"""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.copy import copy_run
from roundel.kernels.cortex_m.tile_gemm.convolution import TileConvolution
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I8


@dataclass(frozen=True)
class TileBatchMatMul(Kernel):
    """Its rows are the matrices of the batch."""

    #: The layer's image is [*batch, 1, rows, depth], and its weights are scratch.
    layer: TileConvolution
    #: The right-hand matrices: [*batch, columns, depth].
    matrices: View

    @property
    def rows(self) -> Dim:
        return self.layer.window.rows

    def emit(self, builder: KernelBuilder) -> None:
        layer, microkernel = self.layer, self.layer.microkernel
        packed = builder.pointer(layer.weights).to(I8)
        if microkernel.depth % microkernel.step:
            # The padding must count as zero, since the inputs that it meets may be anything.
            zero = builder.constant(I8, 0)
            if layer.weight_zero_point is not None:
                zero = builder.pointer(layer.weight_zero_point).load().to(I8)
            copy_run(builder, packed, zero, layer.weights.size_in_bytes)
        matrix = self.matrices.restrided(self.matrices.shape[-2:], self.matrices.strides[-2:])
        with builder.loop(builder.start, builder.stop) as number:
            batch = builder.unravel(number, self.matrices.shape[:-2])
            microkernel.emit_pack(builder, packed, builder.pointer(self.matrices, batch), matrix)
            layer.emit_rows(builder, number, number + 1)
