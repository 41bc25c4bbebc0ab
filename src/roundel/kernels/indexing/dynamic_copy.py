"""Implements the copies whose order or extent comes from an input at run time."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, minimum, select


@dataclass(frozen=True)
class ReverseAxes(Kernel):
    """Reverses the axes that a tensor lists. Fails with an axis that is out of range."""

    source: View
    axes: View
    destination: View

    @property
    def rows(self) -> Dim:
        return self.source.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        shape, rank = self.source.shape, self.source.rank
        axis_mask = builder.variable(builder.constant(I64, 0))
        with builder.loop(0, builder.size(self.axes.shape[0])) as entry:
            axis = builder.pointer(self.axes, [entry]).load().to(I64)
            with builder.when((axis < -rank) | (axis >= rank)):
                builder.fail(axis)
            axis_mask.value |= builder.constant(I64, 1) << select(axis < 0, axis + rank, axis)
        is_reversed = [(axis_mask.value & (1 << axis)).not_equal(0) for axis in range(rank)]
        with builder.nest(shape, ranged=True) as position:
            origin = [
                select(reverses, builder.size(dim) - 1 - index, builder.index(index))
                for reverses, dim, index in zip(is_reversed, shape, position, strict=True)
            ]
            value = builder.pointer(self.source, origin).load()
            builder.pointer(self.destination, position).store(value)


@dataclass(frozen=True)
class ReversePrefixes(Kernel):
    """Reverses a prefix of each sequence. Fails with a length out of range, and the maximum."""

    #: [batch, *others, sequence, slice]
    source: View
    #: [batch]
    lengths: View
    destination: View

    @property
    def rows(self) -> Dim:
        return self.source.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        *_, whole, width = map(builder.size, self.source.shape)
        with builder.loop(builder.start, builder.stop) as batch:
            requested = builder.pointer(self.lengths, [batch]).load().to(I64)
            with builder.when((requested < 0) | (requested > builder.index(whole).to(I64))):
                builder.fail(requested, whole)
            length = requested.to(INDEX)
            with builder.nest(self.source.shape[1:-1]) as (*others, step):
                origin = select(length > step, length - 1 - step, step)
                source = builder.pointer(self.source, [batch, *others, origin])
                destination = builder.pointer(self.destination, [batch, *others, step])
                copy_run(builder, destination, source, width)


@dataclass(frozen=True)
class CopyBand(Kernel):
    """Copies the diagonals near the main one. A negative bound means all on that side."""

    #: [matrix, row, column]
    source: View
    lower: View
    upper: View
    destination: View

    @property
    def rows(self) -> Dim:
        return self.source.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        height, width = (builder.index(builder.size(dim)) for dim in self.source.shape[1:])
        extents = []
        for bound, most in ((self.lower, height), (self.upper, width)):
            requested = builder.pointer(bound).load().to(I64)
            extents.append(select(requested < 0, most, minimum(requested, most.to(I64)).to(INDEX)))
        below, above = extents
        with builder.nest(self.source.shape[:2], ranged=True) as (matrix, row):
            start = minimum(row - minimum(below, row), width)
            stop = minimum(above + row + 1, width)
            source, destination = (
                builder.pointer(view, [matrix, row, start])
                for view in (self.source, self.destination)
            )
            copy_run(builder, destination, source, stop - start)
