"""Gathers from a blockwise quantized table, and dequantizes only the rows that are picked."""

from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Dim, Tensor
from roundel.ir.blockwise import CODE_BITS
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, INDEX


@dataclass(frozen=True)
class GatherBlockwise(Kernel):
    indices: View
    #: The table's bytes.
    codes: View
    #: [index, row, block]
    scales: View
    zero_points: View | None
    #: [pick, row, column]
    output: View
    bits: int
    block_size: int

    @classmethod
    def of(cls, table: Tensor, indices: View, output: View) -> "GatherBlockwise":
        """Picks along the first axis of a table that has two or more."""
        assert table.blocks and table.data is not None
        count, *middle, columns = table.static_shape
        scales, zero_points = (
            None
            if n is None
            else View.constant(n.astype(np.float32).reshape(count, prod(middle), -1))
            for n in (table.blocks.scales, table.blocks.zero_points)
        )
        assert scales is not None
        rows = output.reshaped([indices.shape[0], prod(middle), columns])
        bits, size = CODE_BITS[table.file_dtype], min(table.blocks.size, columns)
        return cls(indices, View.constant(table.data), scales, zero_points, rows, bits, size)

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        _, rows, columns = self.output.shape
        rows, columns, per_byte = require_static(rows), require_static(columns), 8 // self.bits
        with builder.nest(self.output.shape[:2], ranged=True) as (pick, row):
            index = builder.pointer(self.indices, [pick]).load().to(INDEX)
            for start, length in builder.sweep(0, columns, self.block_size):
                block = [index, row, start // self.block_size]
                scale = builder.pointer(self.scales, block).load()
                zero = builder.pointer(self.zero_points, block).load() if self.zero_points else 0
                first = (index * rows + row) * columns + start
                with builder.loop(0, length) as column:
                    element = first + column
                    byte = builder.pointer(self.codes, [element // per_byte]).load().to(I32)
                    above = 32 - self.bits - (element % per_byte).to(I32) * self.bits
                    code = ((byte << above) >> (32 - self.bits)).to(F32)
                    builder.pointer(self.output, [pick, row, start + column]).store(
                        (code - zero) * scale
                    )
