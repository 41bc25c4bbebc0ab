"""Adds overlapping blocks into planes, one plane at a time so that it stays in the cache."""

from collections.abc import Iterator
from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View


@dataclass(frozen=True)
class AddBlocks(Kernel):
    """Clears each plane of the output and adds its blocks. Its rows are the planes."""

    x: View
    #: The output in the shape of x, with strides under which elements coincide.
    sums: View
    plane_size: Dim

    @property
    def rows(self) -> Dim:
        return self.x.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        lanes = builder.isa.lanes_of(self.x.element) if self.sums.strides[-1] == 1 else 1
        with builder.loop(builder.start, builder.stop) as plane:
            zero, size = builder.constant(self.x.element, 0), builder.size(self.plane_size)
            copy_run(builder, builder.pointer(self.sums, [plane]), zero, size)
            with builder.nest(self.x.shape[1:-1]) as position:
                for first, count in builder.sweep(0, builder.size(self.x.shape[-1]), lanes):
                    # A masked store would stall the next row's load, which its idle lanes overlap.
                    for offset, size in _powers_of_two_in(count):
                        term, total = (
                            builder.pointer(view, [plane, *position, first + offset])
                            for view in (self.x, self.sums)
                        )
                        total.store(total.load(size) + term.load(size), size)


def _powers_of_two_in(count: int) -> Iterator[tuple[int, int]]:
    """Splits a run into powers of two, largest first, and yields the offset and size of each."""
    offset = 0
    while offset < count:
        size = 1 << ((count - offset).bit_length() - 1)
        yield offset, size
        offset += size
