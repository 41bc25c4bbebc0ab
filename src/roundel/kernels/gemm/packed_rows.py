"""Gathers rows of a float matrix from the panels that it was packed into for a GEMM."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.gemm.conv_gemm import ConvGemm
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.gemm.panels import PackedWeights
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import INDEX, select


@dataclass(frozen=True)
class GatherFromPanels(Kernel):
    """Each row of the matrix is a channel, and so one lane of each of its panel's K steps."""

    panels: View
    microkernel: Microkernel
    #: The channels in all, and in each panel but the last.
    channels: int
    panel_channels: int
    #: [pick], already checked.
    indices: View
    #: [pick, depth]
    output: View

    @staticmethod
    def can_read(gemm: ConvGemm) -> bool:
        is_packed = isinstance(gemm.weights, PackedWeights)
        return is_packed and gemm.microkernel.depth == 1 and gemm.microkernel.input_type is None

    @classmethod
    def of(cls, gemm: ConvGemm, indices: View, output: View) -> "GatherFromPanels":
        assert isinstance(gemm.weights, PackedWeights)
        channels = require_static(gemm.epilogue.output.shape[-1])
        panels = gemm.weights.view
        return cls(panels, gemm.microkernel, channels, gemm.tile.channels, indices, output)

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        depth, microkernel = require_static(self.output.shape[1]), self.microkernel
        rest = self.channels % self.panel_channels
        last_width = sum(block.lanes for block in microkernel.blocks(rest))
        with builder.loop(builder.start, builder.stop) as pick:
            channel = builder.pointer(self.indices, [pick]).load().to(INDEX)
            lane = channel % self.panel_channels
            is_in_last = channel >= self.channels - rest
            width = select(is_in_last, builder.index(last_width), self.panel_channels)
            source = builder.pointer(self.panels, [0, (channel - lane) * depth + lane])
            with builder.loop(0, depth) as step:
                weight = microkernel.widened((source + step * width).load())
                builder.pointer(self.output, [pick, step]).store(weight)
