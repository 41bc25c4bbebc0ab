"""Defines the strict forms of FFTs, and of detectors' box decoding and suppression."""

import numpy as np
import numpy.typing as npt

from roundel.ir import Array, DType
from roundel.ops.nn.detection import DetectionPostProcess
from roundel.ops.nn.nms import NonMaxSuppressionV5
from roundel.ops.signal.fixed_fft import FixedFft
from roundel.ops.signal.fourier import Irfft, Rfft, Rfft2D, crop_or_pad
from roundel.reference.strict.arithmetic import exp, exp_of_negative
from roundel.reference.strict.registry import defines


class _FloatFft(FixedFft):
    """The same butterflies in float32, where nothing is scaled down or rounded to an integer."""

    def __init__(self, *, inverse: bool = False) -> None:
        super().__init__(DType.FLOAT32, inverse=inverse)

    def widened(self, x: Array) -> Array:
        return x

    def stored(self, x: Array) -> Array:
        return x

    def rounded(self, product: Array) -> Array:
        return product

    def scaled(self, z: Array, factor: npt.ArrayLike) -> Array:
        return np.asarray(z * np.asarray(factor, np.float32))

    def divided(self, z: Array, radix: int) -> Array:
        return z

    def halved(self, total: Array) -> Array:
        return self.scaled(total, 0.5)

    def normalized(self, z: Array, length: int) -> Array:
        return self.scaled(z, 0.5 / length)

    def applies_twiddles(self, bins: int) -> bool:
        return bins > 1


@defines(Rfft)
def _rfft(op: Rfft, x: Array) -> Array:
    rows = crop_or_pad(x, [op.fft_length]).reshape(-1, op.fft_length)
    return op.shaped(np.moveaxis(_FloatFft().real_forward(rows), 0, -1))


@defines(Irfft)
def _irfft(op: Irfft, x: Array) -> Array:
    bins = np.moveaxis(x.reshape(-1, op.fft_length // 2 + 1, 2), -1, 0)
    return op.shaped(_FloatFft(inverse=True).real_backward(bins))


@defines(Rfft2D)
def _rfft_2d(op: Rfft2D, x: Array, fft_length: Array) -> Array:
    """A real transform of each row, and then a complex one of each column."""
    height, width = fft_length.reshape(-1).tolist()
    rows = crop_or_pad(x, [height, width]).reshape(-1, width)
    planes = _FloatFft().real_forward(rows) if width > 1 else np.array([rows, np.zeros_like(rows)])
    columns = planes.reshape(2, -1, height, width // 2 + 1).mT
    spectrum = _FloatFft().complex(columns.reshape(2, -1, height)).reshape(columns.shape).mT
    pairs = np.ascontiguousarray(np.moveaxis(spectrum, 0, -1))
    return pairs.view(np.complex64).reshape(op.output.static_shape)


@defines(NonMaxSuppressionV5)
def _soft_suppression(op: NonMaxSuppressionV5, *inputs: Array) -> list[Array]:
    return op.evaluate(*inputs, exp=exp_of_negative)


@defines(DetectionPostProcess)
def _post_process(op: DetectionPostProcess, *inputs: Array) -> list[Array]:
    def half_size(encoded: Array, axis: int) -> Array:
        return exp(encoded / np.float32(op.scales[2 + axis])) * np.float32(0.5)

    # Quantized encodings go through a table, which is the same everywhere.
    in_floats = op.encodings.dtype is DType.FLOAT32
    return op.detect(*inputs, half_size=half_size if in_floats else op.half_size)
