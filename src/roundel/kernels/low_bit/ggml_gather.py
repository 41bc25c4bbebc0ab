"""Gathers rows from the panels of a packed GGML matrix, and dequantizes them.

A language model often ties its embedding to its output layer, and gathering from the packed form
keeps that matrix in memory only once.
"""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.ir.encodings import GGML_BLOCK
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.low_bit.ggml_packing import GgmlPanels
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I8, I32, INDEX, U8, Index, Pointer, Value


@dataclass(frozen=True)
class GatherGgmlRows(Kernel):
    panels: GgmlPanels
    indices: View
    #: [pick, column]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        panels = self.panels
        blocks = require_static(self.output.shape[1]) // panels.block_size
        stream = builder.pointer(panels.stream).to(U8)
        with builder.loop(builder.start, builder.stop) as pick, builder.loop(0, blocks) as block:
            channel = builder.pointer(self.indices, [pick]).load().to(INDEX)
            here = stream + (channel // panels.width * blocks + block) * panels.block_bytes
            lane = channel % panels.width
            factors = panels.factors(here, lane, 1)
            with builder.loop(0, panels.block_size // GGML_BLOCK) as number:
                slab = here + panels.header_bytes + number * panels.slab_bytes
                first = block * panels.block_size + number * GGML_BLOCK
                written = builder.pointer(self.output, [pick, first])
                for part, span in enumerate(panels.spans):
                    scale, offset = panels.sub_block_factors(factors, slab, part, lane)
                    with builder.loop(span.start, span.stop) as weight:
                        codes = slab + panels.slab_header_bytes
                        real = self._value(builder, codes, lane, weight).to(F32) * scale
                        (written + weight).store(real if offset is None else real + offset)

    def _value(self, builder: KernelBuilder, codes: Pointer, lane: Value, weight: Index) -> Value:
        microkernel, width = self.panels.microkernel, self.panels.width

        def load(byte: Index) -> list[Value]:
            run = microkernel.run
            return [(codes + (byte // run * width + lane) * run + byte % run).load().to(I32)]

        (code,) = microkernel.codes(load, weight)
        if microkernel.levels:
            return (builder.table(I8, microkernel.levels) + code.to(INDEX)).load()
        return (code - self.panels.weight_offset).to(I8)
