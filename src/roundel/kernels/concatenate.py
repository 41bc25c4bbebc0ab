"""Concatenates in the order of the output, so that the output can overwrite an input in place.

A copy for each input would need all of them and the whole output at once. These kernels have row
footprints, so the RAM scheduler can overlap their buffers, or fuse them with their neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np

from roundel.ir import Dim, DType, Tensor
from roundel.ir.dims import ceil_div, shape_hint, size_hint
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.row_footprint import RowFootprint
from roundel.kernels.view import View
from roundel.lang import maximum, minimum

#: The rows that a concatenation along its outermost axis is divided into.
_CHUNKS = 32
_WORD = 4


@dataclass(frozen=True)
class JoinRuns(Kernel):
    """Takes a run from each source in turn. All views are [row, entry, element]."""

    sources: tuple[View, ...]
    output: View

    @property
    def rows(self) -> Dim:
        return self.output.shape[0]

    def row_footprints(self) -> list[RowFootprint]:
        return [RowFootprint.of(view, 1) for view in (self.output, *self.sources)]

    def emit(self, builder: KernelBuilder) -> None:
        with builder.nest(self.output.shape[:2], ranged=True) as position:
            into = builder.pointer(self.output, position)
            for source in self.sources:
                length = size_hint(source.shape[2])
                copy_run(builder, into, builder.pointer(source, position), length)
                into += length


@dataclass(frozen=True)
class JoinWhole(Kernel):
    """Puts flat sources end to end. Its rows are equal chunks of the output."""

    sources: tuple[View, ...]
    output: View

    @property
    def _chunk(self) -> int:
        return ceil_div(size_hint(self.output.shape[0]), _CHUNKS)

    @property
    def rows(self) -> int:
        return ceil_div(size_hint(self.output.shape[0]), self._chunk)

    def _placed(self) -> list[tuple[View, int, int]]:
        """Returns each source with its start in the output and its length."""
        lengths = [size_hint(source.shape[0]) for source in self.sources]
        return list(zip(self.sources, accumulate(lengths, initial=0), lengths, strict=False))

    def row_footprints(self) -> list[RowFootprint]:
        edges, footprints = np.arange(self.rows + 1) * self._chunk, []
        for view, start, length in [
            (self.output, 0, size_hint(self.output.shape[0])),
            *self._placed(),
        ]:
            assert isinstance(view.buffer, Tensor)
            inside = (edges - start).clip(0, length) * view.element.bytes
            footprints.append(RowFootprint(view.buffer, inside[:-1], inside[1:]))
        return footprints

    def emit(self, builder: KernelBuilder) -> None:
        for source, start, length in self._placed():
            first = maximum(builder.start * self._chunk - start, 0)
            end = minimum(builder.stop * self._chunk - start, length)
            with builder.when(first < end):
                into = builder.pointer(self.output, [first + start])
                copy_run(builder, into, builder.pointer(source, [first]), end - first)


def concatenate_in_order(sources: Sequence[View], output: View, axis: int) -> Kernel:
    """Returns the kernel for dense views of whole buffers, whose shapes are static."""
    shape = shape_hint(output.shape)
    # The rows of an image are those of the kernels around this one.
    rows, entries = prod(shape[: min(axis, 2)]), prod(shape[2:axis])
    runs = [prod(shape_hint(view.shape)[axis:]) for view in (*sources, output)]
    dtype, packed = output.dtype, max(_WORD // output.element.bytes, 1)
    # Only the arena is sure to be aligned.
    if (
        packed > 1
        and not any(run % packed for run in runs)
        and not any(v.is_constant for v in sources)
    ):
        dtype, runs = DType.INT32, [run // packed for run in runs]
    *parts, whole = (
        View(view.buffer, dtype, (rows, entries, run), (entries * run, run, 1))
        for view, run in zip((*sources, output), runs, strict=True)
    )
    if rows * entries == 1:
        return JoinWhole(tuple(part.at(0).at(0) for part in parts), whole.at(0).at(0))
    if rows == 1:
        *parts, whole = (view.transposed([1, 0, 2]) for view in (*parts, whole))
    return JoinRuns(tuple(parts), whole)
