"""Declares the FFTs of real signals, and their inverse."""

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import format_shape
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ir.tensor import MAX_RANK
from roundel.ops.core.checks import expect, expect_rank, expect_within, known_list
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Support
from roundel.ops.signal.fixed_fft import FixedFft, radices

MAX_FFT_LENGTH = 1 << 20


def crop_or_pad(x: Array, lengths: list[int]) -> Array:
    """Crops the last axes of x, or pads them with zeros, to the given sizes."""
    fitted = np.zeros((*x.shape[: -len(lengths)], *lengths), x.dtype)
    shared = tuple(map(slice, np.minimum(x.shape, fitted.shape)))
    fitted[shared] = x[shared]
    return fitted


@operator("RFFT2D", options="Rfft2dOptions")
class Rfft2D(Operator):
    """The Fourier transform of the last two axes, cut or padded to `fft_length`: powers of two."""

    x: Tensor
    fft_length: Tensor

    signatures = ((DType.FLOAT32, DType.INT32, DType.COMPLEX64),)
    shape_inputs = ("fft_length",)
    litert = Support()

    def check(self) -> None:
        expect_rank(self.x, 2, MAX_RANK)
        expect(
            must_equal(self.fft_length.size, 2),
            f"tensor {self.fft_length} should hold 2 lengths",
        )

    def infer(self) -> InferredShape:
        height, width = lengths = known_list(self.fft_length)
        expect(
            all(0 < length <= MAX_FFT_LENGTH and length.bit_count() == 1 for length in lengths),
            f"`fft_length` is {format_shape(lengths)}, "
            f"but each must be a power of two up to {MAX_FFT_LENGTH}",
        )
        return [*self.x.shape[:-2], height, width // 2 + 1]

    def evaluate(self, x: Array, fft_length: Array) -> Array:
        signal = crop_or_pad(x, fft_length.reshape(-1).tolist()).astype(np.float64)
        return np.fft.rfft2(signal).astype(np.complex64)


class SignalTransform(Operator):
    """A transform of the last axis, in which a bin is a real part and then an imaginary one."""

    x: Tensor
    fft_length: int = 0

    signatures = ((DType.FLOAT32,), (DType.INT16,), (DType.INT32,))

    def check(self) -> None:
        expect_rank(self.x, 1, MAX_RANK)
        expect_within(2, MAX_FFT_LENGTH, fft_length=self.fft_length)
        expect(self.fft_length % 2 == 0, f"option `fft_length` is {self.fft_length}, which is odd")
        radices(self.fft_length // 2)

    def shaped(self, result: Array) -> Array:
        return result.astype(self.x.dtype.numpy).reshape(self.output.static_shape)


@custom_operator("SignalRfft")
class Rfft(SignalTransform):
    """The Fourier transform of x, padded to `fft_length`. In integers it is divided by that."""

    tflite_micro = Support()

    def check(self) -> None:
        super().check()
        expect(
            must_be_at_most(self.x.shape[-1], self.fft_length),
            f"the rows of tensor {self.x} are longer than `fft_length`, which is {self.fft_length}",
        )

    def infer(self) -> InferredShape:
        return [*self.x.shape[:-1], self.fft_length + 2]

    def evaluate(self, x: Array) -> Array:
        rows = crop_or_pad(x, [self.fft_length]).reshape(-1, self.fft_length)
        if self.x.dtype is DType.FLOAT32:
            return self.shaped(np.fft.rfft(rows.astype(np.float64)).view(np.float64))
        return self.shaped(np.moveaxis(FixedFft(self.x.dtype).real_forward(rows), 0, -1))


@custom_operator("SignalIrfft")
class Irfft(SignalTransform):
    """The real signal of `fft_length` samples that has the spectrum x."""

    tflite_micro = Support()

    def check(self) -> None:
        super().check()
        expect(
            must_equal(self.x.shape[-1], self.fft_length + 2),
            f"the rows of tensor {self.x} should be `fft_length` + 2 = {self.fft_length + 2} long",
        )

    def infer(self) -> InferredShape:
        return [*self.x.shape[:-1], self.fft_length]

    def evaluate(self, x: Array) -> Array:
        bins = np.moveaxis(x.reshape(-1, self.fft_length // 2 + 1, 2), -1, 0)
        if self.x.dtype is DType.FLOAT32:
            return self.shaped(np.fft.irfft(bins[0] + 1j * bins[1].astype(np.float64)))
        backward = FixedFft(self.x.dtype, inverse=True).real_backward
        return self.shaped(backward(bins))
