"""Declares TensorFlow's float audio front end: the spectrogram, and its cepstral coefficients."""

from functools import cached_property

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import maximum
from roundel.ops.core.checks import (
    expect,
    expect_finite,
    expect_one_element,
    expect_rank,
    expect_within,
    known_list,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.traits import Support
from roundel.ops.numerics.fixed_point import INT32_MAX
from roundel.ops.signal.fourier import MAX_FFT_LENGTH, crop_or_pad

MAX_MEL_CHANNELS = 1024
#: The most bins that a filter bank reads. Its table is built as a dense matrix.
MAX_MEL_BINS = (1 << 14) + 1
#: Keeps the logarithm of a silent band finite.
MEL_FLOOR = 1e-12


def frame_count(samples: Dim, size: int, step: int) -> Dim:
    return maximum((samples - size) // step + 1, 0)


def framed(x: Array, size: int, step: int) -> Array:
    """Replaces the last axis by two: the frames, and the samples of each."""
    starts = np.arange(0, x.shape[-1] - size + 1, step)
    return x[..., starts[:, np.newaxis] + np.arange(size)]


def mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.asarray(hertz, np.float64) / 700))


def triangles(bands: Array, falling: Array, rising: Array, channels: int) -> Array:
    """Returns a filter bank's [channel, bin], given the band between two peaks that has each bin.

    A bin in band n is on the falling side of channel n - 1, and the rising side of channel n.
    """
    matrix = np.zeros((channels + 2, len(bands)), falling.dtype)
    bins = np.arange(len(bands))
    matrix[bands, bins], matrix[bands + 1, bins] = falling, rising
    return matrix[1:-1]


@custom_operator("AudioSpectrogram")
class AudioSpectrogram(Operator):
    """The magnitudes of Hann-windowed frames' FFTs: [sample, channel] to [channel, frame, bin]."""

    x: Tensor
    window_size: int = 0
    stride: int = 0
    magnitude_squared: bool = False

    signatures = ((DType.FLOAT32,),)
    litert = Support()

    def check(self) -> None:
        expect_rank(self.x, 2)
        expect_within(2, MAX_FFT_LENGTH, window_size=self.window_size)
        expect_within(1, INT32_MAX, stride=self.stride)

    @property
    def fft_length(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    @property
    def window(self) -> Array:
        return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(self.window_size) / self.window_size)

    def infer(self) -> InferredShape:
        samples, channels = self.x.shape
        return [
            channels,
            frame_count(samples, self.window_size, self.stride),
            self.fft_length // 2 + 1,
        ]

    def windowed(self, x: Array, window: Array) -> Array:
        """Returns the FFTs' inputs, one to a row."""
        frames = framed(x.T, self.window_size, self.stride) * window
        return crop_or_pad(frames, [self.fft_length]).reshape(-1, self.fft_length)

    def magnitudes(self, real: Array, imaginary: Array) -> Array:
        squares = real * real + imaginary * imaginary
        result = squares if self.magnitude_squared else np.sqrt(squares)
        return np.asarray(result, np.float32).reshape(self.output.static_shape)

    def evaluate(self, x: Array) -> Array:
        bins = np.fft.rfft(self.windowed(x, self.window))
        return self.magnitudes(bins.real, bins.imag)


@custom_operator("Mfcc")
class Mfcc(Operator):
    """The mel-frequency cepstral coefficients of each frame of a squared spectrogram."""

    x: Tensor
    sample_rate: Tensor
    upper_frequency_limit: float = 4000
    lower_frequency_limit: float = 20
    filterbank_channel_count: int = 40
    dct_coefficient_count: int = 13

    signatures = ((DType.FLOAT32, DType.INT32, DType.FLOAT32),)
    # It sets no shape, but the kernels' tables are computed from it.
    shape_inputs = ("sample_rate",)
    litert = Support()

    def check(self) -> None:
        expect_rank(self.x, 3)
        expect_one_element(self.sample_rate)
        channels = self.filterbank_channel_count
        expect_within(1, MAX_MEL_CHANNELS, filterbank_channel_count=channels)
        expect_within(1, channels, dct_coefficient_count=self.dct_coefficient_count)
        lower, upper = self.lower_frequency_limit, self.upper_frequency_limit
        expect_finite(lower_frequency_limit=lower, upper_frequency_limit=upper)
        expect(0 <= int(lower) < int(upper), f"its frequencies are from {lower:g} to {upper:g} Hz")

    def infer(self) -> InferredShape:
        (rate,), bins = known_list(self.sample_rate), require_static(self.x.shape[2])
        expect(2 <= bins <= MAX_MEL_BINS, f"tensor {self.x} must have 2 to {MAX_MEL_BINS} bins")
        expect(
            rate > 0 and self.used_bins.stop <= bins,
            f"a sample rate of {rate} cannot have frequencies of {self.upper_frequency_limit:g} Hz",
        )
        return [*self.x.shape[:2], self.dct_coefficient_count]

    @property
    def _limits(self) -> tuple[int, int]:
        """LiteRT reads the limits as whole hertz."""
        return int(self.lower_frequency_limit), int(self.upper_frequency_limit)

    @property
    def _hertz_per_bin(self) -> float:
        return 0.5 * known_list(self.sample_rate)[0] / (require_static(self.x.shape[2]) - 1)

    @property
    def used_bins(self) -> range:
        lower, upper = (limit / self._hertz_per_bin for limit in self._limits)
        return range(min(int(1.5 + lower), int(upper) + 1), int(upper) + 1)

    @cached_property
    def filter_bank(self) -> Array:
        """The triangular weights: [channel, used bin]."""
        channels = self.filterbank_channel_count
        low, high = map(mel, self._limits)
        peaks = low + (high - low) / (channels + 1) * np.arange(channels + 2)
        pitches = mel(np.array(self.used_bins) * self._hertz_per_bin)
        bands = np.searchsorted(peaks[1:-1], pitches)
        falling = (peaks[bands + 1] - pitches) / (peaks[bands + 1] - peaks[bands])
        return triangles(bands, falling, 1 - falling, channels)

    @property
    def dct(self) -> Array:
        """The DCT-II, scaled by sqrt(2 / n): [coefficient, channel]."""
        channels = self.filterbank_channel_count
        phases = np.outer(np.arange(self.dct_coefficient_count), np.arange(channels) + 0.5)
        return np.asarray(np.sqrt(2 / channels) * np.cos(np.pi / channels * phases))

    def evaluate(self, x: Array, sample_rate: Array) -> Array:
        bands = np.sqrt(x[..., self.used_bins].astype(np.float64)) @ self.filter_bank.T
        return np.asarray(np.log(np.maximum(bands, MEL_FLOOR)) @ self.dct.T, np.float32)
