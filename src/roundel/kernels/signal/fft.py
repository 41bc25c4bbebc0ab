"""Implements the mixed-radix Stockham FFT, with one `JointMap` for each pass.

Complex numbers are kept in planes: views whose first axis is the real and the imaginary part. Each
pass writes a new buffer in the order that the next one reads, so nothing is ever bit-reversed.
"""

from collections.abc import Sequence

import numpy as np

from roundel.ir import Array
from roundel.kernels.arithmetic.formulas import add, subtract
from roundel.kernels.copy import Copy
from roundel.kernels.expression import Expression
from roundel.kernels.joint_map import assign
from roundel.kernels.kernel import Kernel
from roundel.kernels.signal.butterflies import Complex, FftArithmetic
from roundel.kernels.view import View, require_static
from roundel.ops.signal.fixed_fft import pairing_twiddles, radices, twiddles


def _assign_complex(planes: Sequence[View], numbers: Sequence[Complex]) -> list[Kernel]:
    parts: list[tuple[View, Expression]] = []
    for view, number in zip(planes, numbers, strict=True):
        parts += zip((view.at(0), view.at(1)), number, strict=True)
    return assign(*parts)


def _twiddle_planes(points: Array) -> View:
    return View.constant(np.array([points[0], points[1], -points[1]]))


def as_planes(samples: View) -> View:
    """Views interleaved pairs as a real and an imaginary plane."""
    return samples.reshaped([require_static(samples.shape[0]) // 2, 2]).transposed([1, 0])


def _halves(planes: View, length: int) -> tuple[View, View]:
    """Returns the bins from 1 up to the middle, and from `length` - 1 down to it."""
    low = planes.sliced(1, 1, length // 2)
    last = planes.sliced(1, length - 1, length // 2)
    return low, last.restrided(last.shape, (last.strides[0], -last.strides[1]))


def complex_transform(arithmetic: FftArithmetic, z: View) -> tuple[View, list[Kernel]]:
    """Transforms each column of dense planes [2, length, columns], and returns the new planes."""
    length, columns = map(require_static, z.shape[1:])
    roots = twiddles(length, z.dtype, arithmetic.inverse)
    kernels: list[Kernel] = []
    # There are `left` subsequences, each transformed into `done` bins. Vectors run across the
    # subsequences while there are more of those, and then along the bins.
    done, left, along_bins = 1, length, False
    for radix in reversed(radices(length)):
        if columns == 1 and not along_bins and left // radix < done:
            along_bins, before = True, z.reshaped([2, done, left])
            z = View.scratch(z.dtype, (2, left, done))
            kernels.append(Copy.of(before.transposed([0, 2, 1]), z))
        left //= radix
        merged = View.scratch(z.dtype, (2, length, columns))
        if along_bins:
            sources = z.reshaped([2, radix, left, done])
            destinations = merged.reshaped([2, left, radix, done]).transposed([0, 2, 1, 3])
            bins = np.arange(done)[np.newaxis]
        else:
            sources = z.reshaped([2, done, radix, left * columns]).transposed([0, 2, 1, 3])
            destinations = merged.reshaped([2, radix, done, left * columns])
            bins = np.arange(done)[:, np.newaxis]
        parts = [Complex.of(sources.at(number, 1)) for number in range(radix)]
        results = _butterfly_pass(arithmetic, parts, roots[:, ::left], bins)
        kernels += _assign_complex([destinations.at(number, 1) for number in range(radix)], results)
        z, done = merged, done * radix
    return z, kernels


def _butterfly_pass(
    arithmetic: FftArithmetic, parts: Sequence[Complex], roots: Array, bins: Array
) -> list[Complex]:
    """Combines the same bins of several subsequences into as many bins of their union."""
    if arithmetic.is_float and bins.size == 1:
        return arithmetic.butterfly(parts)
    first, *others = (arithmetic.scaled_down(part, len(parts)) for part in parts)
    table = _twiddle_planes(roots[:, np.multiply.outer(np.arange(1, len(parts)), bins)])
    twiddled = (arithmetic.twiddled(z, table.at(number, 1)) for number, z in enumerate(others))
    return arithmetic.butterfly([first, *twiddled])


def real_transform(samples: View, bins: View) -> list[Kernel]:
    """Transforms dense samples [2n] to planes [2, n + 1], by one complex FFT of size n."""
    arithmetic, length = FftArithmetic(samples.dtype), require_static(samples.shape[0]) // 2
    packed = View.scratch(samples.dtype, (2, length))
    z, passes = complex_transform(arithmetic, packed.reshaped([2, length, 1]))
    z = z.reshaped([2, length])
    spectrum = bins if bins.strides[1] == 1 else View.scratch(bins.dtype, bins.shape)
    real, imaginary = arithmetic.scaled_down(Complex.of(z.sliced(1, 0, 1)), 2)
    zero = spectrum.stored_constant(0)
    ends = Complex(add(real, imaginary), zero), Complex(subtract(real, imaginary), zero)
    pairing = _twiddle_planes(pairing_twiddles(length, z.dtype, False))
    low, high = map(Complex.of, _halves(z, length))
    even, odd = arithmetic.paired(low, high, pairing)
    middle = [arithmetic.halved(each) for each in (even.plus(odd), even.minus(odd).conjugate)]
    return [
        Copy.of(as_planes(samples), packed),
        *passes,
        *_assign_complex([spectrum.sliced(1, end, 1) for end in (0, length)], ends),
        *_assign_complex(_halves(spectrum, length), middle),
        *([] if spectrum is bins else [Copy.of(spectrum, bins)]),
    ]


def inverse_real_transform(bins: View, samples: View) -> list[Kernel]:
    """Transforms planes [2, n + 1] to dense samples [2n]."""
    arithmetic, length = FftArithmetic(samples.dtype, True), require_static(samples.shape[0]) // 2
    spectrum, z = (View.scratch(bins.dtype, (2, count)) for count in (length + 1, length))
    first, last = (spectrum.at(0).sliced(0, end, 1) for end in (0, length))
    ends = arithmetic.stored(Complex(add(first, last), subtract(first, last)))
    pairing = _twiddle_planes(pairing_twiddles(length, z.dtype, True))
    low, high = map(Complex.of, _halves(spectrum, length))
    even, odd = arithmetic.paired(low, high, pairing)
    numbers = [arithmetic.scaled_down(ends, 2), even.plus(odd), even.minus(odd).conjugate]
    if arithmetic.is_float:
        numbers = [arithmetic.scaled(number, 0.5 / length) for number in numbers]
    result, passes = complex_transform(arithmetic, z.reshaped([2, length, 1]))
    return [
        Copy.of(bins, spectrum),
        *_assign_complex([z.sliced(1, 0, 1)], numbers[:1]),
        *_assign_complex(_halves(z, length), numbers[1:]),
        *passes,
        Copy.of(result.reshaped([2, length]), as_planes(samples)),
    ]
