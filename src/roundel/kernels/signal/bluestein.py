"""Computes a DFT whose length is any number, even a dynamic one, by Bluestein's algorithm.

With the chirp c[k] = exp(-iπk²/n), the transform of x is c times the convolution of x·c with the
conjugate of c. Radix-2 FFTs of a size of at least 2n - 1 compute that in place. The forward one
decimates in frequency and the inverse in time, so the bit-reversed order between them needs no
undoing. Complex arrays are a plane of real parts and a plane of imaginary ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import pi

from roundel.ir import DType
from roundel.kernels.kernel import Kernel, KernelBuilder
from roundel.kernels.view import View
from roundel.lang import F32, I32, I64, Index, Value, select
from roundel.lang.libm.trigonometric import cos, sin

_Complex = tuple[Value, Value]


def _times(a: _Complex, b: _Complex) -> _Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _conjugate(z: _Complex) -> _Complex:
    return z[0], -z[1]


@dataclass(frozen=True)
class _Planes:
    """Complex numbers in a view [2, length]."""

    view: View

    def load(self, builder: KernelBuilder, at: Index, count: int = 1) -> _Complex:
        real, imaginary = (builder.pointer(self.view, [n, at]).load(count) for n in (0, 1))
        return real, imaginary

    def store(self, builder: KernelBuilder, at: Index, z: _Complex, count: int = 1) -> None:
        for n, part in enumerate(z):
            builder.pointer(self.view, [n, at]).store(part, count)


@dataclass(frozen=True)
class Bluestein(Kernel):
    """Transforms x, which is [signal, sample, 1 or 2 parts], to [signal, bin, 2]."""

    x: View
    output: View
    chirp: _Planes
    #: The twiddle factors of the pass whose butterflies span `half` start at index `half`.
    twiddles: _Planes
    filter: _Planes
    work: _Planes

    @classmethod
    def of(cls, x: View, output: View) -> "Bluestein":
        # The FFTs' size is a power of two below four times the length.
        sizes = (factor * x.shape[1] for factor in (1, 4, 4, 4))
        return cls(x, output, *(_Planes(View.scratch(DType.FLOAT32, (2, n))) for n in sizes))

    def emit(self, builder: KernelBuilder) -> None:
        length = builder.index(builder.size(self.x.shape[1]))
        power = builder.variable(builder.index(1))
        with builder.while_(lambda: power.value < 2 * length - 1):
            power.value *= 2
        size, zero = power.value, builder.constant(F32, 0)
        self._prepare(builder, length, size)
        with builder.loop(0, builder.size(self.x.shape[0])) as signal:
            with builder.loop(0, length) as k:
                sample = builder.pointer(self.x, [signal, k])
                z = sample.load(), (sample + 1).load() if self.x.shape[2] == 2 else zero
                self.work.store(builder, k, _times(z, self.chirp.load(builder, k)))
            with builder.loop(length, size) as k:
                self.work.store(builder, k, (zero, zero))
            self._fft(builder, self.work, size, inverse=False)
            for k, count in builder.sweep(0, size, builder.isa.lanes):
                factors = (planes.load(builder, k, count) for planes in (self.work, self.filter))
                self.work.store(builder, k, _times(*factors), count)
            self._fft(builder, self.work, size, inverse=True)
            scale = 1.0 / size.to(F32)
            with builder.loop(0, builder.size(self.output.shape[1])) as k:
                result = _times(self.work.load(builder, k), self.chirp.load(builder, k))
                for n, part in enumerate(result):
                    builder.pointer(self.output, [signal, k, n]).store(part * scale)

    def _prepare(self, builder: KernelBuilder, length: Value, size: Value) -> None:
        """Computes the chirp, the twiddle factors, and the transform of the chirp's conjugate."""

        def root(numerator: Value, denominator: Value) -> _Complex:
            angle = numerator.to(I32).to(F32) / denominator.to(I32).to(F32) * -pi
            return cos(builder.isa, angle), sin(builder.isa, angle)

        zero = builder.constant(F32, 0)
        with builder.loop(0, size) as k:
            self.filter.store(builder, k, (zero, zero))
        with builder.loop(0, length) as k:
            index = builder.index(k)
            chirp = root(index.to(I64) * index.to(I64) % (2 * length).to(I64), length)
            self.chirp.store(builder, k, chirp)
            for place in k, select(index > 0, size - k, index):
                self.filter.store(builder, place, _conjugate(chirp))
        for half in _spans(builder, size, ascending=True):
            with builder.loop(0, half) as k:
                self.twiddles.store(builder, half + k, root(builder.index(k), half))
        self._fft(builder, self.filter, size, inverse=False)

    def _fft(self, builder: KernelBuilder, z: _Planes, size: Value, *, inverse: bool) -> None:
        for half in _spans(builder, size, ascending=inverse):
            with builder.loop(0, size // (2 * half)) as group:
                first = 2 * half * group
                for k, count in builder.sweep(0, half, builder.isa.lanes):
                    a, b = (z.load(builder, at + k, count) for at in (first, first + half))
                    twiddle = self.twiddles.load(builder, half + k, count)
                    if inverse:
                        b = _times(b, _conjugate(twiddle))
                    difference = a[0] - b[0], a[1] - b[1]
                    if not inverse:
                        difference = _times(difference, twiddle)
                    z.store(builder, first + k, (a[0] + b[0], a[1] + b[1]), count)
                    z.store(builder, first + half + k, difference, count)


def _spans(builder: KernelBuilder, size: Value, *, ascending: bool) -> Iterator[Value]:
    """Opens a loop over the powers of two below `size`."""
    half = builder.variable(builder.index(1) if ascending else size >> 1)
    with builder.while_(lambda: half.value < size if ascending else half.value > 0):
        yield half.value
        half.value = half.value << 1 if ascending else half.value >> 1
