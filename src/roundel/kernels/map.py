"""Computes a fused elementwise expression, with broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np

from roundel.ir import Dim
from roundel.ir.dims import product, size_hint
from roundel.kernels.epilogue import Epilogue, EpilogueWriter, OutputVector
from roundel.kernels.gemm.microkernels.base import blocks_of
from roundel.kernels.kernel import Kernel, KernelBuilder, views_in
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View, as_rows, merge_axes

#: The bytes in the widest target's vector, and the channel count that fills vectors well enough.
_FULL_RUN, _MANY_CHANNELS = 64, 32


@dataclass(frozen=True)
class Map(Kernel):
    """A kernel that consists of an epilogue alone."""

    epilogue: Epilogue

    @classmethod
    def of(cls, epilogue: Epilogue) -> "Map":
        return cls(epilogue.rearranged(as_rows))

    @classmethod
    def in_full_vectors(cls, epilogue: Epilogue) -> "Map":
        """Repeats per-channel constants, so that even few channels fill whole vectors."""
        return cls.of(epilogue.rearranged(_tile_channel_constants))

    @classmethod
    def by_image_rows(cls, epilogue: Epilogue) -> "Map":
        """Uses image rows as the kernel's rows, so that it can be interleaved with convolutions."""
        width = size_hint(product(epilogue.output.shape[2:]))
        return cls(epilogue.rearranged(partial(as_rows, widths=[width] if width >= 16 else ())))

    @property
    def rows(self) -> Dim:
        return self.epilogue.output.shape[0]

    @property
    def overwritable(self) -> Sequence[View]:
        return self.epilogue.operands

    def row_footprints(self) -> list[RowFootprint]:
        return [RowFootprint.of(view, 1) for view in views_in(self.epilogue)]

    def emit(self, builder: KernelBuilder) -> None:
        output = self.epilogue.output
        *outer, width = output.shape
        lanes = builder.isa.lanes if output.strides[-1] == 1 else 1
        with builder.nest(outer, ranged=True) as position:
            for column, length in builder.sweep_vectors(width, lanes):
                writer = EpilogueWriter(builder, self.epilogue, [*position, column])
                writer.write([OutputVector((), block) for block in blocks_of(length, lanes)])


def _tile_channel_constants(views: Sequence[View]) -> Sequence[View]:
    """Merges pixels into the channel axis, by tiling constants such as an image's mean."""
    merged = merge_axes(views)
    if merged[0].rank < 2:
        return views
    *outer, pixels, channels = merged[0].shape
    if not (isinstance(pixels, int) and isinstance(channels, int) and channels < _MANY_CHANNELS):
        return views
    count = gcd(pixels, _FULL_RUN // gcd(channels, _FULL_RUN))
    shape, joined = (*outer, pixels // count, count * channels), []
    for view in merged:
        *others, pixel_stride, channel_stride = view.strides
        if pixel_stride == channel_stride * channels:
            joined.append(view.restrided(shape, (*others, pixel_stride * count, channel_stride)))
        elif set(view.strides[:-1]) == {0} and (value := view.value) is not None and value.size:
            joined.append(
                View.constant(np.tile(value[(0,) * (view.rank - 1)], count)).broadcast(shape)
            )
        else:
            return views
    return joined
