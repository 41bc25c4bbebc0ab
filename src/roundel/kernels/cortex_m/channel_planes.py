"""Runs depthwise convolution one channel at a time, from a padded copy of that channel's plane.

Adjacent pixels of a plane use the same few weights, so one instruction can take several.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from roundel.ir import Array, DType
from roundel.ir.dims import shape_hint
from roundel.kernels.conv.plane_bands import PlaneBands
from roundel.kernels.cortex_m.int4_channels import Int4Channels, WeightWords
from roundel.kernels.cortex_m.requantize import AnyRequantEmitter, ChannelParams
from roundel.kernels.epilogue import Epilogue
from roundel.kernels.images.window import Window
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, Pointer, maximum, minimum
from roundel.lang.assembly import Routine

#: The largest filter. A tile's code grows with it, and its weights must be within a load's reach.
MAX_TAPS = 81


class RowGroup(NamedTuple):
    """Evenly spaced rows of the padded image that are copied together."""

    first: int
    stride: int
    #: The first row's offset in the plane, and the distance between rows there, in elements.
    offset: int
    pitch: int


@dataclass(frozen=True)
class PlanarDepthwise(PlaneBands):
    """The loop over a band's channels, which calls a subclass's copy and filter routines."""

    requant: AnyRequantEmitter
    #: Each channel's packed bias, weights and requantization factors: [channel, word].
    params: View
    #: If the weights have four bits, `params` is scratch for one channel, unpacked from this.
    int4: Int4Channels | None = None

    band_cost = 5
    copy_share = 0.15

    @classmethod
    def of(
        cls, window: Window, layer: ChannelParams, output: View, fill: View, most_bytes: int
    ) -> Self:
        words = cls.packed(window, layer)
        params, int4 = View.constant(words), None
        if layer.is_int4:
            params = View.scratch(DType.INT32, (1, words.shape[1]))
            int4 = Int4Channels.of(words, cls.weight_words(layer, words.shape[1]))
        blank = View.scratch(DType.INT8, (0,))
        kernel = cls(window, Epilogue(output), fill, blank, layer.requant, params, int4)
        return kernel.within(most_bytes)

    @classmethod
    def packed(cls, window: Window, layer: ChannelParams) -> Array:
        raise NotImplementedError

    @classmethod
    def weight_words(cls, layer: ChannelParams, words: int) -> WeightWords:
        """Returns where the weights are among the `words` that `packed` gives each channel."""
        raise NotImplementedError

    def row_groups(self) -> Sequence[RowGroup]:
        raise NotImplementedError

    def clear(self, builder: KernelBuilder) -> None:
        raise NotImplementedError

    def copy_routine(self) -> Routine:
        """Returns the routine that takes a plane address, an image address and a row count."""
        raise NotImplementedError

    def filter_routine(self) -> Routine:
        """Returns the routine that takes the plane, `params`, the output and a row count."""
        raise NotImplementedError

    @property
    def element_bytes(self) -> int:
        """The size of an input and of an output, which are both int8 or both int16."""
        return self.window.image.element.bytes

    @property
    def size_suffix(self) -> str:
        """The letter for that size in the mnemonics of loads and stores."""
        return "b" if self.element_bytes == 1 else "h"

    def emit_band(
        self, builder: KernelBuilder, batch: list[Index], row: Index, rows: Index
    ) -> None:
        window, output = self.window, self.epilogue.output
        _, height, _, depth = shape_hint(window.image.shape)
        channels = require_static(output.shape[3])
        top = row * window.row_axis.stride - window.padding.top
        bottom = minimum(top + (rows - 1) * window.row_axis.stride + window.row_axis.span, height)
        copies: list[tuple[Pointer, Index, Index]] = []
        for first, stride, offset, pitch in self.row_groups():
            start, stop = (
                (maximum(edge - top - first, 0) + (stride - 1)) // stride for edge in (0, bottom)
            )
            into = builder.pointer(self.plane) + (start * pitch + offset)
            copies.append((into, top + first + start * stride, stop - start))
        self.clear(builder)
        with builder.loop(0, channels) as channel:
            for into, source_row, count in copies:
                with builder.when(builder.index(count) > 0):
                    position = [*batch, source_row, 0, channel // (channels // depth)]
                    builder.run(
                        self.copy_routine(), into, builder.pointer(window.image, position), count
                    )
            builder.run(
                self.filter_routine(),
                builder.pointer(self.plane),
                self._params_of(builder, channel),
                builder.pointer(output, [*batch, row, 0, channel]),
                rows,
            )

    def _params_of(self, builder: KernelBuilder, channel: Index) -> Pointer:
        if self.int4 is None:
            return builder.pointer(self.params, [channel])
        return self.int4.unpack(builder, channel, self.params)
