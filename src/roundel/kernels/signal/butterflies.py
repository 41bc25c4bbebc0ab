"""Builds the FFT's butterflies of radix 2 to 5 as expressions, in floats or fixed point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from roundel.ir import DType
from roundel.kernels.arithmetic.formulas import add, multiply, subtract
from roundel.kernels.expression import Expression, Formula
from roundel.kernels.view import View
from roundel.lang import I32, I64, Value
from roundel.lang.targets import Isa
from roundel.lang.values import Operand
from roundel.ops.signal.fixed_fft import twiddles


class Complex(NamedTuple):
    real: Expression
    imaginary: Expression

    @classmethod
    def of(cls, planes: View) -> Complex:
        return cls(planes.at(0), planes.at(1))

    def plus(self, other: Complex) -> Complex:
        return Complex(*map(add, self, other))

    def minus(self, other: Complex) -> Complex:
        return Complex(*map(subtract, self, other))

    def plus_i_times(self, other: Complex) -> Complex:
        return Complex(subtract(self.real, other.imaginary), add(self.imaginary, other.real))

    def minus_i_times(self, other: Complex) -> Complex:
        return Complex(add(self.real, other.imaginary), subtract(self.imaginary, other.real))

    @property
    def conjugate(self) -> Complex:
        return Complex(self.real, multiply(self.imaginary, -1))


@Formula
def _wrapped(_: Isa, x: Value, bits: int) -> Value:
    return (x << (32 - bits)) >> (32 - bits)


@Formula
def _halved(_: Isa, x: Value) -> Value:
    return x * 0.5 if x.type.is_float else x >> 1


@Formula
def _products(_: Isa, bits: int, a: Value, b: Operand, *more: Value) -> Value:
    """Returns a * b, plus the product of any two more. A fixed-point result is rounded once."""
    if a.type.is_float:
        return a.muladd(b, more[0] * more[1]) if more else a * b
    wide = I32 if bits == 16 else I64
    total = a.to(wide) * (b.to(wide) if isinstance(b, Value) else b)
    if more:
        total += more[0].to(wide) * more[1].to(wide)
    return ((total + (1 << (bits - 2))) >> (bits - 1)).to(I32)


@dataclass(frozen=True)
class FftArithmetic:
    """Complex arithmetic. Integers are held in int32, and wrap to their type where it matters."""

    dtype: DType
    inverse: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype is DType.FLOAT32

    @property
    def bits(self) -> int:
        return 8 * self.dtype.numpy.itemsize

    def stored(self, z: Complex) -> Complex:
        return z if self.bits == 32 else Complex(*(_wrapped(part, self.bits) for part in z))

    def scaled(self, z: Complex, factor: float) -> Complex:
        return Complex(*(_products(self.bits, part, factor) for part in z))

    def scaled_down(self, z: Complex, radix: int) -> Complex:
        """Divides fixed-point values by the radix, so that a butterfly cannot overflow."""
        return z if self.is_float else self.scaled(z, self.dtype.limits[1] // radix)

    def halved(self, z: Complex) -> Complex:
        return Complex(*map(_halved, z))

    def twiddled(self, z: Complex, twiddle: View) -> Complex:
        """Multiplies by a twiddle factor, whose planes are its cosine, sine and negated sine."""
        cosine, sine, minus_sine = map(twiddle.at, range(3))
        return Complex(
            _products(self.bits, z.real, cosine, z.imaginary, minus_sine),
            _products(self.bits, z.real, sine, z.imaginary, cosine),
        )

    def paired(self, low: Complex, high: Complex, twiddle: View) -> tuple[Complex, Complex]:
        """Returns the even and the odd samples' parts of two mirrored bins of a real FFT."""
        a, b = self.scaled_down(low, 2), self.scaled_down(self.stored(high.conjugate), 2)
        return self.stored(a.plus(b)), self.stored(self.twiddled(self.stored(a.minus(b)), twiddle))

    def butterfly(self, terms: Sequence[Complex]) -> list[Complex]:
        """Returns the DFT of two to five terms."""
        if len(terms) == 2:
            return [terms[0].plus(terms[1]), terms[0].minus(terms[1])]
        return {3: self._radix_3, 4: self._radix_4, 5: self._radix_5}[len(terms)](*terms)

    def _roots(self, radix: int) -> list[list[float]]:
        roots: list[list[float]] = twiddles(radix, self.dtype, self.inverse).T.tolist()
        return roots

    def _radix_3(self, *terms: Complex) -> list[Complex]:
        a, b, c = terms
        middle = a.minus(self.halved(self.stored(b.plus(c))))
        across = self.scaled(self.stored(b.minus(c)), self._roots(3)[1][1])
        return [a.plus(b.plus(c)), middle.plus_i_times(across), middle.minus_i_times(across)]

    def _radix_4(self, *terms: Complex) -> list[Complex]:
        a, b, c, d = terms
        even, odd, middle = a.plus(c), b.plus(d), a.minus(c)
        across = b.minus(d) if self.inverse else d.minus(b)
        twiddled = middle.plus_i_times(across), middle.minus_i_times(across)
        return [even.plus(odd), twiddled[0], even.minus(odd), twiddled[1]]

    def _radix_5(self, *terms: Complex) -> list[Complex]:
        a, b, c, d, e = terms
        sums = self.stored(b.plus(e)), self.stored(c.plus(d))
        outer, inner = self.stored(b.minus(e)), self.stored(c.minus(d))
        _, (near_cosine, near_sine), (far_cosine, far_sine), *_ = self._roots(5)
        first, second = (
            reduce(Complex.plus, map(self.scaled, sums, cosines), a)
            for cosines in ((near_cosine, far_cosine), (far_cosine, near_cosine))
        )
        across_first = self.scaled(outer, near_sine).plus(self.scaled(inner, far_sine))
        across_second = self.scaled(outer, far_sine).minus(self.scaled(inner, near_sine))
        return [
            reduce(Complex.plus, sums, a),
            first.plus_i_times(across_first),
            second.plus_i_times(across_second),
            second.minus_i_times(across_second),
            first.minus_i_times(across_first),
        ]
