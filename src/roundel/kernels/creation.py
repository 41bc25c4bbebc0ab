"""Generates tensors from scratch: shapes and ranges."""

from dataclasses import dataclass

from roundel.ir import Shape
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import select


@dataclass(frozen=True)
class WriteShape(Kernel):
    """Stores dimensions, which may be symbolic, in a tensor."""

    dims: Shape
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        for place, dim in enumerate(self.dims):
            size = builder.index(builder.size(dim)).to(self.output.element)
            (builder.pointer(self.output) + place).store(size)


@dataclass(frozen=True)
class BroadcastShapes(Kernel):
    """Broadcasts two shape tensors. Fails with the first two dimensions that conflict."""

    a: View
    b: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        rank = builder.size(self.output.shape[0])
        with builder.loop(0, rank) as axis:
            dims = []
            for shape in (self.a, self.b):
                size = builder.variable(builder.constant(shape.element, 1))
                place = builder.index(axis) - builder.size(self.output.shape[0] - shape.shape[0])
                with builder.when(place >= 0):
                    size.value = builder.pointer(shape, [place]).load()
                dims.append(size.value)
            a, b = dims
            with builder.when(a.not_equal(b) & a.not_equal(1) & b.not_equal(1)):
                builder.fail(a, b)
            builder.pointer(self.output, [axis]).store(select(a.equals(1), b, a))


@dataclass(frozen=True)
class FillRange(Kernel):
    """Fills a range by repeated addition, so that floats round as TFLite's do."""

    start: View
    step: View
    output: View

    def emit(self, builder: KernelBuilder) -> None:
        first, step = (builder.pointer(view).load() for view in (self.start, self.step))
        is_vectorized = builder.target.has_fast_vectors and not first.type.is_float
        lanes = builder.isa.lanes if is_vectorized else 1
        if is_vectorized:
            first = builder.constant(first.type.of(lanes), tuple(range(lanes))) * step + first
        numbers = builder.variable(first)
        for place, count in builder.sweep(0, builder.size(self.output.shape[0]), lanes):
            builder.pointer(self.output, [place]).store(numbers.value, count)
            numbers.value += step * count
