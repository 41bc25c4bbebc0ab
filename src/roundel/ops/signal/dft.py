"""Declares the discrete Fourier transform of any length, which Circle lacks."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.guards import must_be_at_most
from roundel.ops.core.checks import expect, expect_rank
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.value import Value
from roundel.ops.signal.fixed_fft import radices

DFT_CODE = "RoundelDft"
#: Angles are computed from integers up to eight times this, which must fit in an int32.
MAX_DFT_LENGTH = 1 << 26
#: The matrix of a real, one-sided transform of this length takes 64 MiB.
_LONGEST_DECOMPOSED = 4096


def _bins(length: Dim, onesided: bool) -> Dim:
    return length // 2 + 1 if onesided else length


def by_dft_matrix(x: Value, *, onesided: bool) -> Value:
    """Computes `Dft` as a FULLY_CONNECTED layer."""
    length, parts = map(require_static, x.shape[-2:])
    bins = require_static(_bins(length, onesided))
    roots = np.fft.fft(np.eye(length))[:bins]
    # The rows are each bin's real and imaginary part, and the columns each sample's.
    blocks = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]], np.float32)
    matrix = blocks[:, :parts].transpose(2, 0, 3, 1).reshape(2 * bins, length * parts)
    spectra = x.reshape([-1, length * parts]).apply("FULLY_CONNECTED", matrix, None)
    return spectra.reshape([-1, bins, 2])


@custom_operator(DFT_CODE)
class Dft(Operator):
    """The Fourier transform of any length, from [signal, sample, 1 or 2] to [signal, bin, 2]."""

    x: Tensor
    #: Whether only the bins up to the middle one are wanted.
    onesided: bool = False

    signatures = ((DType.FLOAT32,),)

    def check(self) -> None:
        expect_rank(self.x, 3)
        length, parts = self.x.shape[-2], require_static(self.x.shape[-1])
        expect(parts in (1, 2), f"the last axis of tensor {self.x} must be 1 or 2")
        expect(
            must_be_at_most(1, length) and must_be_at_most(length, MAX_DFT_LENGTH),
            f"tensor {self.x} must have from 1 to {MAX_DFT_LENGTH:,} samples in each signal",
        )

    def infer(self) -> InferredShape:
        return [self.x.shape[0], _bins(self.x.shape[-2], self.onesided), 2]

    @property
    def has_small_factors(self) -> bool:
        """Whether a mixed-radix FFT computes it. Any other length takes Bluestein's algorithm."""
        if isinstance(length := self.x.shape[-2], int):
            with suppress(UnsupportedError):
                return bool(radices(length))
        return False

    @property
    def is_real_fft(self) -> bool:
        """Whether, given small factors, a complex FFT of half the length will do."""
        return self.onesided and self.x.shape[-1] == 1 and self.x.shape[-2] % 2 == 0

    def evaluate(self, x: Array) -> Array:
        signals = x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]
        spectra = np.fft.fft(signals)[..., : self.output.static_shape[-2]]
        return np.stack([spectra.real, spectra.imag], axis=-1).astype(np.float32)

    def decompose(self, x: Value) -> Sequence[Value]:
        if not isinstance(length := x.shape[-2], int) or length > _LONGEST_DECOMPOSED:
            raise UnsupportedError(f"with a dynamic length, or one above {_LONGEST_DECOMPOSED}")
        return [by_dft_matrix(x, onesided=self.onesided)]
