"""Implements a mixed-radix FFT in int16 and int32 that rounds as the device's KISS FFT does.

Every pass divides by its radix, so a result is the true transform over its length. Complex numbers
are int64 arrays with the real and imaginary part on the first axis.
"""

import numpy as np
import numpy.typing as npt

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType


def radices(length: int) -> list[int]:
    """Returns the factors of a complex transform's length, from its last pass to its first."""
    found, left = [], length
    for radix in (4, 2, 3, 5):
        while left % radix == 0:
            found.append(radix)
            left //= radix
    if left > 1:
        raise UnsupportedError("with a length that has a prime factor above 5")
    return found


def _on_circle(phases: Array, dtype: DType) -> Array:
    points = np.array([np.cos(phases), np.sin(phases)])
    if dtype is DType.FLOAT32:
        return points.astype(np.float32)
    return np.asarray(np.floor(0.5 + dtype.limits[1] * points), dtype.numpy)


def twiddles(length: int, dtype: DType, inverse: bool) -> Array:
    """Returns the twiddle factors: the roots of unity."""
    return _on_circle((2 if inverse else -2) * np.pi * np.arange(length) / length, dtype)


def pairing_twiddles(length: int, dtype: DType, inverse: bool) -> Array:
    """Returns the twiddles that turn a complex FFT of `length` into a real one twice as long."""
    phases = np.arange(1, length // 2 + 1) / length + 0.5
    return _on_circle((np.pi if inverse else -np.pi) * phases, dtype)


def _times_i(z: Array) -> Array:
    return np.array([-z[1], z[0]])


def _conjugate(z: Array) -> Array:
    return np.array([z[0], -z[1]])


class FixedFft:
    """Transforms along the last axis of a matrix."""

    def __init__(self, dtype: DType, *, inverse: bool = False) -> None:
        self.dtype, self.inverse = dtype, inverse

    @property
    def one(self) -> int:
        return self.dtype.limits[1]

    def widened(self, x: Array) -> Array:
        return x.astype(np.int64)

    def stored(self, x: Array) -> Array:
        return x.astype(self.dtype.numpy).astype(np.int64)

    def rounded(self, product: Array) -> Array:
        return self.stored((product + (self.one + 1) // 2) >> self.one.bit_length())

    def scaled(self, z: Array, factor: npt.ArrayLike) -> Array:
        return self.rounded(self.stored(z) * np.asarray(factor, np.int64))

    def divided(self, z: Array, radix: int) -> Array:
        """Divides by the radix, to make room for a sum of that many numbers."""
        return self.scaled(z, self.one // radix)

    def twiddled(self, z: Array, twiddle: Array) -> Array:
        z = self.stored(z)
        return self.rounded(z * twiddle[0] + _times_i(z) * twiddle[1])

    def halved(self, total: Array) -> Array:
        """Halves a sum of two values, which the device takes in 32 bits."""
        return total.astype(np.int32) >> 1

    def real_forward(self, x: Array) -> Array:
        """Transforms 2n real samples into n + 1 bins."""
        length = x.shape[-1] // 2
        z = self.complex(self.widened(np.array([x[:, ::2], x[:, 1::2]])))
        bins = np.zeros((2, len(x), length + 1), z.dtype)
        real, imaginary = self.divided(z[..., 0], 2)
        bins[0, :, 0], bins[0, :, -1] = real + imaginary, real - imaginary
        low = np.arange(1, length // 2 + 1)
        even, odd = self._paired(z[..., low], z[..., length - low], length)
        bins[..., low] = self.halved(even + odd)
        bins[..., length - low] = self.halved(_conjugate(even - odd))
        return self.stored(bins)

    def real_backward(self, bins: Array) -> Array:
        """Transforms n + 1 bins into 2n real samples."""
        length, bins = bins.shape[-1] - 1, self.widened(bins)
        z = np.zeros_like(bins[..., 1:])
        first, last = bins[0, :, 0], bins[0, :, -1]
        z[..., 0] = self.divided(np.array([first + last, first - last]), 2)
        low = np.arange(1, length // 2 + 1)
        even, odd = self._paired(bins[..., low], bins[..., length - low], length)
        z[..., low] = even + odd
        z[..., length - low] = _conjugate(even - odd)
        samples = self.complex(self.normalized(z, length))
        return np.moveaxis(samples, 0, -1).reshape(bins.shape[1], 2 * length)

    def normalized(self, z: Array, length: int) -> Array:
        """Scales the input of an inverse transform. Integers are divided in each pass instead."""
        return z

    def _paired(self, low: Array, high: Array, length: int) -> tuple[Array, Array]:
        a, b = (self.divided(z, 2) for z in (low, _conjugate(high)))
        pairing = pairing_twiddles(length, self.dtype, self.inverse)
        return self.stored(a + b), self.twiddled(a - b, pairing)

    def complex(self, z: Array) -> Array:
        _, rows, length = z.shape
        roots = twiddles(length, self.dtype, self.inverse)
        # [part, row, subsequence, bin]: each pass merges subsequences, and has more bins.
        z = z[..., np.newaxis]
        for radix in reversed(radices(length)):
            left, done = z.shape[2] // radix, z.shape[3]
            parts = [self.divided(part, radix) for part in np.split(z, radix, axis=2)]
            z = np.concatenate(self._merged(parts, roots[:, ::left], done), axis=3)
        return self.stored(z).reshape(2, rows, length)

    def applies_twiddles(self, bins: int) -> bool:
        """Checks whether a pass over so many bins applies twiddles. Even a factor of 1 rounds."""
        return True

    def _merged(self, parts: list[Array], roots: Array, done: int) -> list[Array]:
        radix, bins = len(parts), np.arange(done)
        powers = (roots[:, number * bins] for number in range(1, radix))
        terms = (
            [parts[0], *map(self.twiddled, parts[1:], powers)]
            if self.applies_twiddles(done)
            else parts
        )
        if radix == 2:
            return [terms[0] + terms[1], terms[0] - terms[1]]
        if radix == 4:
            a, b, c, d = terms
            even, odd = a + c, b + d
            rotated = _times_i(b - d if self.inverse else d - b)
            return [even + odd, a - c + rotated, even - odd, a - c - rotated]
        if radix == 3:
            a, b, c = terms
            middle = a - self.halved(self.stored(b + c))
            rotated = _times_i(self.scaled(b - c, roots[1, done]))
            return [a + (b + c), middle + rotated, middle - rotated]
        a, b, c, d, e = terms
        near, far = roots[:, done], roots[:, 2 * done]
        first = a + self.scaled(b + e, near[0]) + self.scaled(c + d, far[0])
        second = a + self.scaled(b + e, far[0]) + self.scaled(c + d, near[0])
        across_first = _times_i(self.scaled(b - e, near[1]) + self.scaled(c - d, far[1]))
        across_second = _times_i(self.scaled(b - e, far[1]) - self.scaled(c - d, near[1]))
        return [
            a + (b + e) + (c + d),
            first + across_first,
            second + across_second,
            second - across_second,
            first - across_first,
        ]
