"""Implements depthwise convolution for Helium (MVE), with four output rows in the four lanes.

Helium's multiply-accumulate takes a scalar weight, so all lanes must be of one channel. The plane
is stored transposed, with each column's rows contiguous, and once for each phase of the stride.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.kernels.copy import copy_run
from roundel.kernels.cortex_m.channel_planes import PlanarDepthwise, RowGroup
from roundel.kernels.cortex_m.helium_microkernel import lane_offsets
from roundel.kernels.cortex_m.im2col import in_steps
from roundel.kernels.cortex_m.int4_channels import WeightWords
from roundel.kernels.cortex_m.requantize import ChannelParams, as_words
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang.assembly import Address, Assembler, Cursor, Q, R, Register, Routine

_LANES = 4
_REACH = range(-127, 128)
_ACCUMULATORS, _SPARE, _ROW_OFFSETS = Q[:6], Q[6], Q[7]
_BIAS, _FACTORS = R[4], R[5:8]
#: The count of rows in r3 is not needed once the loop over them has begun.
_WEIGHTS = R[3], R[8], *R[10:13]
_UNROLLED_COPIES = 12


@dataclass(frozen=True)
class HeliumDepthwise(PlanarDepthwise):
    @property
    def grain(self) -> int:
        return _LANES

    @classmethod
    def packed(cls, window: Window, layer: ChannelParams) -> Array:
        """Packs each channel's bias, requantization factors and weights, in that order."""
        params = np.column_stack([layer.biases, layer.vector_factors])
        parts = zip(params, in_steps(layer.filters, 4), strict=True)
        return np.stack([as_words(*channel) for channel in parts])

    @property
    def _remainders(self) -> list[int]:
        row_axis = self.window.row_axis
        return sorted({tap * row_axis.dilation % row_axis.stride for tap in range(row_axis.taps)})

    @classmethod
    def weight_words(cls, layer: ChannelParams, words: int) -> WeightWords:
        return WeightWords(1 + len(_FACTORS), words, DType.INT8)

    def plane_for(self, rows: int) -> View:
        row_axis = self.window.row_axis
        slots = rows + (row_axis.span - 1) // row_axis.stride
        return View.scratch(
            self.window.image.dtype, (len(self._remainders), self.padded_width, slots)
        )

    def _place(self, row: int, column: int) -> int:
        """Returns the offset in bytes, within the plane, of a pixel of the padded image."""
        slot, remainder = divmod(row, self.window.row_axis.stride)
        offset = self.plane.offset_of([self._remainders.index(remainder), column, slot])
        return require_static(offset) * self.element_bytes

    def row_groups(self) -> Sequence[RowGroup]:
        stride, left = self.window.row_axis.stride, self.window.padding.left
        return [
            RowGroup(row, stride, self._place(row, left) // self.element_bytes, 1)
            for row in self._remainders
        ]

    def clear(self, builder: KernelBuilder) -> None:
        if not self.window.padding.is_empty:
            fill = builder.pointer(self.fill).load()
            copy_run(builder, builder.pointer(self.plane), fill, prod(shape_hint(self.plane.shape)))

    def copy_routine(self) -> Routine:
        a = Assembler("transpose", "Copies one channel to a plane.", "plane", "image", "rows")
        *_, width, depth = shape_hint(self.window.image.shape)
        pixel_bytes, pitch = depth * self.element_bytes, self._place(0, 1)
        step = self.window.row_axis.stride * width * pixel_bytes
        plane = Cursor(a, R[0], _REACH)
        lane_offsets(a, Q[1], step)
        with a.tail_predicated_loop(R[2]):
            for columns in a.pieces(width, _UNROLLED_COPIES, R[3]):
                for column in range(columns):
                    a(f"vldr{self.size_suffix}.s32", Q[0], Address(R[1], Q[1]))
                    a.offset(R[1], R[1], pixel_bytes)
                    a(f"vstr{self.size_suffix}.32", Q[0], plane.at(column * pitch))
                plane.next_origin(columns * pitch)
            plane.next_origin(_LANES * self.element_bytes - width * pitch)
            a.offset(R[1], R[1], _LANES * step - width * pixel_bytes)
        return a.finish()

    def filter_routine(self) -> Routine:
        a = Assembler("filter", "One channel's rows.", "plane", "params", "output", "rows")
        *_, width, channels = shape_hint(self.epilogue.output.shape)
        pixel_bytes = channels * self.element_bytes
        lane_offsets(a, _ROW_OFFSETS, width * pixel_bytes)
        a.load_words([_BIAS, *_FACTORS], R[1])
        saved = frozenset((R[0], R[2], R[3], R[12]))
        for columns in a.pieces(width, len(_ACCUMULATORS), R[12]):
            a("push", saved)
            with a.tail_predicated_loop(R[3]):
                self._tile(a, _ACCUMULATORS[:columns])
            a("pop", saved)
            a.offset(R[0], R[0], self._place(0, columns * self.window.column_axis.stride))
            a.offset(R[2], R[2], columns * pixel_bytes)
        return a.finish()

    def _tile(self, a: Assembler, accumulators: Sequence[Register]) -> None:
        row_axis, column_axis = self.window.row_axis, self.window.column_axis
        plane = Cursor(a, R[0], _REACH)
        for accumulator in accumulators:
            a("vdup.32", accumulator, _BIAS)
        for row in range(row_axis.taps):
            for first in range(0, column_axis.taps, len(_WEIGHTS)):
                # Each input is loaded once, and goes to every sum that needs it.
                uses: dict[int, list[tuple[Register, Register]]] = {}
                for tap, weight in zip(range(first, column_axis.taps), _WEIGHTS, strict=False):
                    a("ldrsb", weight, Address(R[1], row * column_axis.taps + tap))
                    for column, accumulator in enumerate(accumulators):
                        input_column = column * column_axis.stride + tap * column_axis.dilation
                        uses.setdefault(input_column, []).append((accumulator, weight))
                for input_column in sorted(uses):
                    a(
                        f"vldr{self.size_suffix}.s32",
                        _SPARE,
                        plane.at(self._place(row * row_axis.dilation, input_column)),
                    )
                    for accumulator, weight in uses[input_column]:
                        a("vmla.s32", accumulator, _SPARE, weight)
        plane.next_origin(_LANES * self.element_bytes)

        *_, width, channels = shape_hint(self.epilogue.output.shape)
        results, pixel_bytes = Cursor(a, R[2], _REACH), channels * self.element_bytes
        for column, accumulator in enumerate(accumulators):
            self.requant.on_vector(a, accumulator, _FACTORS, _SPARE)
            results.go(column * pixel_bytes)
            a(f"vstr{self.size_suffix}.32", accumulator, Address(R[2], _ROW_OFFSETS))
        results.next_origin(_LANES * width * pixel_bytes)
