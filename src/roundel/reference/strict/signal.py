"""Defines the strict forms of FFTs, spectrograms, and detectors' box decoding and NMS."""

from functools import partial

import numpy as np
import numpy.typing as npt

from roundel.ir import Array, DType
from roundel.lang.interpreter import interpret
from roundel.lang.libm import trigonometric
from roundel.lang.targets.base import PORTABLE
from roundel.ops.nn.detection import DetectionPostProcess
from roundel.ops.nn.nms import NonMaxSuppressionV5
from roundel.ops.signal.dft import Dft
from roundel.ops.signal.fixed_fft import FixedFft
from roundel.ops.signal.fourier import Irfft, Rfft, Rfft2D, crop_or_pad
from roundel.ops.signal.spectrogram import MEL_FLOOR, AudioSpectrogram, Mfcc
from roundel.reference.strict.arithmetic import exp, exp_of_negative, log, ordered_matmul
from roundel.reference.strict.registry import defines

_COS, _SIN = (partial(function, PORTABLE) for function in (trigonometric.cos, trigonometric.sin))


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


def _times(a: Array, b: Array) -> Array:
    return np.array([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])


def _conjugate(z: Array) -> Array:
    return np.array([z[0], -z[1]])


def _roots(numerators: Array, denominator: int) -> Array:
    angles = numerators.astype(np.float32) / np.float32(denominator) * np.float32(-np.pi)
    return np.array([interpret(_COS, angles), interpret(_SIN, angles)])


def _radix_2(z: Array, *, inverse: bool) -> Array:
    """Transforms planes [2, signal, size] to bit-reversed order, or back from it."""
    halves = [1 << n for n in range(z.shape[2].bit_length() - 1)]
    for half in halves if inverse else reversed(halves):
        a, b = np.moveaxis(z.reshape(2, -1, 2, half), 2, 0)
        twiddles = _roots(np.arange(half), half)
        if inverse:
            b = _times(b, _conjugate(twiddles))
        z = np.stack([a + b, a - b if inverse else _times(a - b, twiddles)], 2).reshape(z.shape)
    return z


def _bluestein(z: Array) -> Array:
    """Takes the steps of `kernels.signal.bluestein` on planes [2, signal, length]."""
    k = np.arange(length := z.shape[2])
    size, chirp = 1 << (2 * length - 2).bit_length(), _roots(k * k % (2 * length), length)
    response = np.zeros((2, 1, size), np.float32)
    response[:, 0, k] = response[:, 0, -k] = _conjugate(chirp)
    spectra = (
        _radix_2(x, inverse=False) for x in (crop_or_pad(_times(z, chirp), [size]), response)
    )
    convolved = _radix_2(_times(*spectra), inverse=True)[..., :length]
    return _times(convolved, chirp) * np.float32(1 / size)


@defines(Dft)
def _dft(op: Dft, x: Array) -> Array:
    planes = np.moveaxis(crop_or_pad(x, [2]), -1, 0)
    if not op.has_small_factors:
        spectra = _bluestein(planes)
    else:
        spectra = (
            _FloatFft().real_forward(planes[0]) if op.is_real_fft else _FloatFft().complex(planes)
        )
    return np.moveaxis(spectra[..., : op.output.static_shape[1]], 0, -1)


@defines(AudioSpectrogram)
def _spectrogram(op: AudioSpectrogram, x: Array) -> Array:
    rows = op.windowed(x, op.window.astype(np.float32))
    return op.magnitudes(*_FloatFft().real_forward(rows)) if len(rows) else op.evaluate(x)


@defines(Mfcc)
def _cepstrum(op: Mfcc, x: Array, _: Array) -> Array:
    bands = ordered_matmul(np.sqrt(x[..., op.used_bins]), op.filter_bank.T.astype(np.float32))
    logarithms = log(np.maximum(bands, np.float32(MEL_FLOOR)))
    return ordered_matmul(logarithms, op.dct.T.astype(np.float32))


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
