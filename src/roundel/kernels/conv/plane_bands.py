"""Defines the loop over bands for depthwise kernels that copy each channel to a padded plane."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from roundel.ir.dims import ceil_div
from roundel.kernels.images.window import images_in_range
from roundel.kernels.images.windowed import Windowed
from roundel.kernels.kernel import KernelBuilder
from roundel.kernels.view import View, require_static
from roundel.lang import Index, minimum


@dataclass(frozen=True)
class PlaneBands(Windowed):
    """The base of those kernels, for dense images. A plane serves one band of output rows."""

    #: The padding, as the plane stores it.
    fill: View
    plane: View

    #: What a band costs for each channel beyond its outputs, counted in outputs.
    band_cost: ClassVar[float]
    #: The share of a row's time that goes to copying it.
    copy_share: ClassVar[float]

    def plane_for(self, rows: int) -> View:
        raise NotImplementedError

    def emit_band(
        self, builder: KernelBuilder, batch: list[Index], row: Index, rows: Index
    ) -> None:
        raise NotImplementedError

    @property
    def padded_width(self) -> int:
        padding = self.window.padding
        return padding.left + require_static(self.window.image.shape[2]) + padding.right

    def within(self, most_bytes: int) -> Self:
        """Returns the kernel with about the tallest band whose plane fits."""
        rows = require_static(self.window.outputs[0])
        while rows > self.grain and self.plane_for(rows).size_in_bytes > most_bytes:
            rows = max(rows * 7 // 8 // self.grain, 1) * self.grain
        return self.with_max_rows(rows)

    def with_max_rows(self, rows: int) -> Self:
        rows = min(rows, require_static(self.window.band_rows or rows))
        window = replace(self.window, band_rows=rows)
        return replace(self, window=window, plane=self.plane_for(rows))

    def relative_cost(self, rows: int) -> float:
        row_axis, width = self.window.row_axis, require_static(self.window.outputs[1])
        copied_again = max(row_axis.span / row_axis.stride - 1, 0)
        bands = ceil_div(rows, require_static(self.window.band_rows or rows))
        overhead = copied_again * self.copy_share + self.band_cost / width
        return ceil_div(rows, self.grain) * self.grain + bands * overhead

    @property
    def overwritable(self) -> Sequence[View]:
        """A channel's outputs replace only its own inputs, if all of those are in the plane."""
        is_whole = self.window.band_rows == self.window.outputs[0]
        return [*self.epilogue.operands, *([self.window.image] if is_whole else [])]

    def emit(self, builder: KernelBuilder) -> None:
        window = self.window
        assert window.band_rows is not None
        height, band = map(require_static, (window.outputs[0], window.band_rows))
        for batch, first, end in images_in_range(builder, window.image.shape[:1], height):
            with builder.loop(first, end, band) as row:
                self.emit_band(builder, batch, row, minimum(end - row, band))
