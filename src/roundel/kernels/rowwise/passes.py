"""Fuses kernels that each make a pass over the same rows, by running them a band at a time.

A band stays in the L1 cache from the first pass to the last. Each pass covers the whole band before
the next starts, so one row's horizontal reduction and division overlap with the next row's work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from roundel.ir import Dim, Tensor
from roundel.ir.dims import size_hint
from roundel.kernels.kernel import Kernel, KernelBuilder, map_views
from roundel.kernels.view import View, require_static
from roundel.lang import minimum
from roundel.lang.targets import Target

MAX_BAND = 8


@dataclass(frozen=True)
class RowPasses(Kernel):
    """A sequence of kernels, in which a row depends only on the same row of earlier ones."""

    passes: tuple[Kernel, ...]
    #: Matrices that are addressed as if whole, though their buffers hold only one band.
    temporaries: tuple[View, ...]
    band: int

    @classmethod
    def of(
        cls, target: Target, passes: Sequence[Kernel], temporaries: Sequence[View], width: Dim
    ) -> "RowPasses":
        """Fuses passes over rows of `width` floats. Nothing else may read the `temporaries`."""
        # A pass reads one band of floats and writes another.
        fitting = target.options.cache_bytes // 2 // max(4 * size_hint(width), 1)
        band = 1 if target.options.minimize_ram else min(max(fitting, 1), MAX_BAND)
        buffers = {
            view.buffer: Tensor("", view.dtype, (band, require_static(view.shape[1])))
            for view in temporaries
        }
        return map_views(
            cls(tuple(passes), tuple(temporaries), band),
            lambda view: replace(view, buffer=buffers.get(view.buffer, view.buffer)),
        )

    @property
    def rows(self) -> Dim:
        return self.passes[0].rows

    @property
    def grain(self) -> int:
        return self.band

    def emit(self, builder: KernelBuilder) -> None:
        with builder.loop(builder.start, builder.stop, self.band) as first:
            start = builder.index(first)
            stop = minimum(start + self.band, builder.stop) if self.band > 1 else start + 1
            shifts = {view: start * builder.size(-view.strides[0]) for view in self.temporaries}
            with builder.part(start, stop, shifts):
                for kernel in self.passes:
                    kernel.emit(builder)
