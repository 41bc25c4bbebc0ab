"""Copies whose order or extent comes from an input at run time."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import I64, INDEX, minimum, select


@dataclass(frozen=True)
class ReverseAxes(Kernel):
    """Fails with an axis that is out of range."""

    source: View
    axes: View
    destination: View

    @property
    def rows(self) -> Dim:
        return self.source.shape[0]

    def emit(self, builder: KernelBuilder) -> None:
        shape, rank = self.source.shape, self.source.rank
        listed = builder.variable(builder.constant(I64, 0))
        with builder.loop(0, builder.size(self.axes.shape[0])) as entry:
            axis = builder.pointer(self.axes, [entry]).load().to(I64)
            with builder.when((axis < -rank) | (axis >= rank)):
                builder.fail(axis)
            listed.value |= builder.constant(I64, 1) << select(axis < 0, axis + rank, axis)
        turned = [(listed.value & (1 << axis)).not_equal(0) for axis in range(rank)]
        with builder.nest(shape, ranged=True) as position:
            origin = [
                select(turns, builder.size(dim) - 1 - index, builder.index(index))
                for turns, dim, index in zip(turned, shape, position, strict=True)
            ]
            value = builder.pointer(self.source, origin).load()
            builder.pointer(self.destination, position).store(value)


@dataclass(frozen=True)
class ReversePrefixes(Kernel):
    """Fails with a length that is out of range, and that of the sequences."""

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
            given = builder.pointer(self.lengths, [batch]).load().to(I64)
            with builder.when((given < 0) | (given > builder.index(whole).to(I64))):
                builder.fail(given, whole)
            length = given.to(INDEX)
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
        reaches = []
        for bound, most in ((self.lower, height), (self.upper, width)):
            given = builder.pointer(bound).load().to(I64)
            reaches.append(select(given < 0, most, minimum(given, most.to(I64)).to(INDEX)))
        below, above = reaches
        with builder.nest(self.source.shape[:2], ranged=True) as (matrix, row):
            start = minimum(row - minimum(below, row), width)
            stop = minimum(above + row + 1, width)
            source, destination = (
                builder.pointer(view, [matrix, row, start])
                for view in (self.source, self.destination)
            )
            copy_run(builder, destination, source, stop - start)
