"""Multiplies two int8 activations, as attention does, by packing one of them at run time.

Each right-hand matrix is packed into scratch as if it were a layer's weights, from any strides. The
rows of its left-hand matrix are then that layer's pixels.
"""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.cortex_m.tile_gemm.convolution import TileConvolution
from roundel.kernels.cortex_m.tile_gemm.microkernel import Packing
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I8, I32


@dataclass(frozen=True)
class TileBatchMatMul(Kernel):
    """Its rows are the matrices of the batch."""

    #: The layer's image is [*batch, 1, rows, depth], and its weights are scratch.
    layer: TileConvolution
    #: The right-hand matrices: [*batch, columns, depth].
    matrices: View
    #: Scratch that packing fills and the layer's epilogue adds, if the microkernel needs it.
    biases: View | None

    @property
    def rows(self) -> Dim:
        return self.layer.window.rows

    def emit(self, builder: KernelBuilder) -> None:
        layer, matrices = self.layer, self.matrices
        matrix = matrices.restrided(matrices.shape[-2:], matrices.strides[-2:])
        input_zero_point, weight_zero_point = (
            builder.pointer(view).load().to(I32) if view else builder.constant(I32, 0)
            for view in (layer.fill, layer.weight_zero_point)
        )
        with builder.loop(builder.start, builder.stop) as number:
            packing = Packing(
                builder.pointer(matrices, builder.unravel(number, matrices.shape[:-2])),
                builder.pointer(layer.weights).to(I8),
                builder.pointer(self.biases) if self.biases else None,
                input_zero_point,
                weight_zero_point,
            )
            layer.microkernel.emit_pack(builder, matrix, packing)
            layer.emit_rows(builder, number, number + 1)
