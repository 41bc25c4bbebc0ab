"""Defines the loop over panels of output channels that the low-bit matmuls share."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.dims import ceil_div
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import ChannelBlock
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import require_static
from roundel.lang import Index, Variable


@dataclass(frozen=True)
class PanelMatmul(Kernel):
    """Its rows are the panels, so each thread reads only its own weights."""

    #: [row, channel]
    epilogue: Epilogue

    @property
    def width(self) -> int:
        """The channels in a panel."""
        raise NotImplementedError

    def emit_panel(
        self, builder: KernelBuilder, panel: Index, blocks: Sequence[ChannelBlock]
    ) -> None:
        """Emits every row's results for one panel, which has a vector for each of `blocks`."""
        raise NotImplementedError

    @property
    def rows(self) -> Dim:
        return ceil_div(require_static(self.epilogue.output.shape[1]), self.width)

    def emit(self, builder: KernelBuilder) -> None:
        def blocks(channels: int) -> list[ChannelBlock]:
            lanes = builder.isa.lanes
            starts = range(0, channels, lanes)
            return [ChannelBlock(n, min(lanes, channels - n), lanes) for n in starts]

        whole, rest = divmod(require_static(self.epilogue.output.shape[1]), self.width)
        with builder.loop(builder.start, builder.stop) as panel:
            if not (whole and rest):
                self.emit_panel(builder, panel, blocks(rest or self.width))
                return
            with builder.when(builder.index(panel) < whole):
                self.emit_panel(builder, panel, blocks(self.width))
            with builder.otherwise():
                self.emit_panel(builder, panel, blocks(rest))

    def write_tile(
        self,
        builder: KernelBuilder,
        first_row: Index,
        panel: Index,
        blocks: Sequence[ChannelBlock],
        accumulators: Sequence[Sequence[Variable]],
    ) -> None:
        EpilogueWriter(builder, self.epilogue, [first_row, panel * self.width]).write(
            [
                OutputVector((row,), block, accumulator.value)
                for row, sums in enumerate(accumulators)
                for block, accumulator in zip(blocks, sums, strict=True)
            ]
        )
