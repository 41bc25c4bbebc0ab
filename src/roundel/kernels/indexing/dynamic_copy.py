"""Copies whose order or extent comes from an input at run time."""

from dataclasses import dataclass

from roundel.ir import Dim
from roundel.kernels.copy import copy_run
from roundel.kernels.kernel import Frame, Kernel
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

    def emit(self, frame: Frame) -> None:
        shape, rank = self.source.shape, self.source.rank
        listed = frame.variable(frame.constant(I64, 0))
        with frame.loop(0, frame.size(self.axes.shape[0])) as entry:
            axis = frame.pointer(self.axes, [entry]).load().to(I64)
            with frame.when((axis < -rank) | (axis >= rank)):
                frame.fail(axis)
            listed.value |= frame.constant(I64, 1) << select(axis < 0, axis + rank, axis)
        turned = [(listed.value & (1 << axis)).differs(0) for axis in range(rank)]
        with frame.nest(shape, ranged=True) as position:
            origin = [
                select(turns, frame.size(dim) - 1 - index, frame.index(index))
                for turns, dim, index in zip(turned, shape, position, strict=True)
            ]
            value = frame.pointer(self.source, origin).load()
            frame.pointer(self.destination, position).store(value)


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

    def emit(self, frame: Frame) -> None:
        *_, whole, width = map(frame.size, self.source.shape)
        with frame.loop(frame.start, frame.stop) as batch:
            given = frame.pointer(self.lengths, [batch]).load().to(I64)
            with frame.when((given < 0) | (given > frame.index(whole).to(I64))):
                frame.fail(given, whole)
            length = given.to(INDEX)
            with frame.nest(self.source.shape[1:-1]) as (*others, step):
                origin = select(length > step, length - 1 - step, step)
                source = frame.pointer(self.source, [batch, *others, origin])
                destination = frame.pointer(self.destination, [batch, *others, step])
                copy_run(frame, destination, source, width)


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

    def emit(self, frame: Frame) -> None:
        height, width = (frame.index(frame.size(dim)) for dim in self.source.shape[1:])
        reaches = []
        for bound, most in ((self.lower, height), (self.upper, width)):
            given = frame.pointer(bound).load().to(I64)
            reaches.append(select(given < 0, most, minimum(given, most.to(I64)).to(INDEX)))
        below, above = reaches
        with frame.nest(self.source.shape[:2], ranged=True) as (matrix, row):
            start = minimum(row - minimum(below, row), width)
            stop = minimum(above + row + 1, width)
            source, destination = (
                frame.pointer(view, [matrix, row, start])
                for view in (self.source, self.destination)
            )
            copy_run(frame, destination, source, stop - start)
