"""Gathers from a blockwise quantized table, and dequantizes only the rows that are picked."""

from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Dim, Tensor
from roundel.ir.blockwise import CODE_BITS
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import F32, I32, INDEX, Value
from roundel.lang.types import lanes_for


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
        is_in_whole_bytes = columns % per_byte == self.block_size % per_byte == 0
        lanes = builder.isa.lanes if is_in_whole_bytes and builder.target.has_fast_vectors else 1
        with builder.nest(self.output.shape[:2], ranged=True) as (pick, row):
            index = builder.pointer(self.indices, [pick]).load().to(INDEX)
            for start, length in builder.sweep(0, columns, self.block_size):
                block = [index, row, start // self.block_size]
                scale = builder.pointer(self.scales, block).load()
                zero = builder.pointer(self.zero_points, block).load() if self.zero_points else 0
                first = (index * rows + row) * columns + start
                for column, count in builder.sweep(0, length, lanes):
                    values = (self._codes(builder, first + column, count).to(F32) - zero) * scale
                    builder.pointer(self.output, [pick, row, start + column]).store(values, count)

    def _codes(self, builder: KernelBuilder, element: Value, count: int) -> Value:
        """Unpacks signed codes. If there are several, they start and end on whole bytes."""
        per_byte, lanes = 8 // self.bits, lanes_for(count)
        first = builder.pointer(self.codes, [element // per_byte])
        if count == 1:
            stored, places = first.load().to(I32), (element % per_byte).to(I32)
        else:
            stored = first.load(count // per_byte, lanes).to(I32)
            stored = stored.shuffle([lane // per_byte for lane in range(lanes)])
            places = builder.constant(stored.type, tuple(lane % per_byte for lane in range(lanes)))
        return (stored << (32 - self.bits - places * self.bits)) >> (32 - self.bits)
