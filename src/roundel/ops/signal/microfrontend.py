"""Declares AudioMicrofrontend, TensorFlow's integer audio front end in one operator.

Its tables are computed in float32 and float64 at the same points as TensorFlow's, since an entry
that rounds the other way would change the features.
"""

from functools import cached_property

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ir.dims import ceil_div
from roundel.ops.core.checks import expect, expect_finite, expect_rank, expect_within
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.registry import custom_operator
from roundel.ops.numerics.fixed_point import INT32_MAX, bit_length
from roundel.ops.signal.filter_bank import (
    nearest_root,
    normalized_gain,
    scaled_logarithm,
    without_noise,
)
from roundel.ops.signal.fixed_fft import FixedFft
from roundel.ops.signal.fourier import crop_or_pad
from roundel.ops.signal.spectrogram import (
    MAX_MEL_BINS,
    MAX_MEL_CHANNELS,
    frame_count,
    framed,
    mel,
    triangles,
)

#: The bits of fraction in the window, the filter bank, the noise estimate's factors, and the
#: signal-to-noise ratio.
WINDOW_BITS, _FILTER_BITS, NOISE_BITS, _RATIO_BITS = 12, 12, 14, 12
MAX_FEATURE = 0xFFFF
_MAX_CONTEXT = 1 << 16
_F32 = np.float32


def _fixed(x: Array, bits: int) -> Array:
    return np.asarray(np.floor(x.astype(np.float64) * (1 << bits) + 0.5), np.int16)


@custom_operator("AudioMicrofrontend")
class Microfrontend(Operator):
    """Mel features of int16 audio, with noise reduction, PCAN and a logarithm: [frame, feature]."""

    x: Tensor
    sample_rate: int = 16000
    #: In milliseconds.
    window_size: int = 25
    window_step: int = 10
    num_channels: int = 32
    upper_band_limit: float = 7500
    lower_band_limit: float = 125
    smoothing_bits: int = 10
    even_smoothing: float = 0.025
    odd_smoothing: float = 0.06
    min_signal_remaining: float = 0.05
    enable_pcan: bool = False
    pcan_strength: float = 0.95
    pcan_offset: float = 80
    gain_bits: int = 21
    enable_log: bool = True
    scale_shift: int = 6
    left_context: int = 0
    right_context: int = 0
    frame_stride: int = 1
    zero_padding: bool = False
    out_scale: int = 1

    # The output's type stands in for the options `out_type` and `out_float`.
    signatures = ((DType.INT16, (DType.FLOAT32, DType.INT32, DType.UINT16)),)
    exact_in_floats = True

    def check(self) -> None:
        expect_rank(self.x, 1)
        expect_within(1, INT32_MAX, sample_rate=self.sample_rate, frame_stride=self.frame_stride)
        expect_within(1, MAX_FEATURE, out_scale=self.out_scale)
        expect_within(1, MAX_MEL_CHANNELS, num_channels=self.num_channels)
        expect_within(0, _MAX_CONTEXT, left_context=self.left_context)
        expect_within(0, _MAX_CONTEXT, right_context=self.right_context)
        expect_within(0, 31, smoothing_bits=self.smoothing_bits, scale_shift=self.scale_shift)
        most = 2 * (MAX_MEL_BINS - 1)
        expect(
            2 < self.size <= most and 1 <= self.step <= self.size,
            f"its frames have {self.size} samples and are {self.step} apart, but must have 3 to "
            f"{most:,} and leave no gap",
        )
        for name in ("even_smoothing", "odd_smoothing", "min_signal_remaining"):
            expect(0 <= getattr(self, name) <= 1, f"option `{name}` must be from 0 to 1")
        lower, upper = self.lower_band_limit, self.upper_band_limit
        expect(
            0 <= lower < upper <= self.sample_rate / 2
            and self.used_bins.stop <= self.fft_length // 2,
            f"its frequencies are from {lower:g} to {upper:g} Hz, but must stay below half the "
            f"sample rate of {self.sample_rate}",
        )
        if self.enable_pcan:
            correction = self.correction_bits
            expect_within(
                max(correction, 0), 31 + min(correction, 0), smoothing_bits=self.smoothing_bits
            )
            expect_within(correction + _RATIO_BITS, 31, gain_bits=self.gain_bits)
            expect_finite(pcan_strength=self.pcan_strength, pcan_offset=self.pcan_offset)
            expect(self.pcan_offset >= 0, f"option `pcan_offset` is {self.pcan_offset:g}")

    @property
    def size(self) -> int:
        return self.window_size * self.sample_rate // 1000

    @property
    def step(self) -> int:
        return self.window_step * self.sample_rate // 1000

    @property
    def fft_length(self) -> int:
        return 1 << (self.size - 1).bit_length()

    @property
    def frames(self) -> Dim:
        return frame_count(self.x.shape[0], self.size, self.step)

    @property
    def context(self) -> int:
        """The frames that are stacked in each row of the output."""
        return self.left_context + 1 + self.right_context

    @property
    def correction_bits(self) -> int:
        """The shift that undoes the scaling of the FFT and of the filter bank's weights."""
        return self.fft_length.bit_length() - 1 - _FILTER_BITS // 2

    @property
    def ratio_shift(self) -> int:
        return self.gain_bits - self.correction_bits - _RATIO_BITS

    def infer(self) -> InferredShape:
        return [ceil_div(self.frames, self.frame_stride), self.context * self.num_channels]

    @property
    def window(self) -> Array:
        angles = float(_F32(2 * np.pi / self.size)) * (np.arange(self.size) + 0.5)
        return _fixed((0.5 - 0.5 * np.cos(angles)).astype(_F32), WINDOW_BITS)

    @cached_property
    def _mel_scale(self) -> tuple[Array, Array, range]:
        """The filters' peaks with both ends, the pitches of the bins in use, and those bins."""
        lower, upper = _F32(self.lower_band_limit), _F32(self.upper_band_limit)
        low, high = (mel(float(limit)).astype(_F32) for limit in (lower, upper))
        steps = np.arange(self.num_channels + 2, dtype=_F32)
        peaks = low + (high - low) / _F32(self.num_channels + 1) * steps
        hertz_per_bin = _F32(self.sample_rate / self.fft_length)
        first = int(1.5 + float(lower / hertz_per_bin))
        pitches = mel(np.arange(first, self.fft_length, dtype=_F32) * hertz_per_bin).astype(_F32)
        pitches = pitches[pitches <= peaks[-1]]
        return peaks, pitches, range(first, first + len(pitches))

    @property
    def used_bins(self) -> range:
        return self._mel_scale[2]

    @property
    def filter_bank(self) -> Array:
        """The triangular weights: [channel, used bin]."""
        peaks, pitches, _ = self._mel_scale
        bands = np.searchsorted(peaks[1:], pitches)
        falling = (peaks[bands + 1] - pitches) / (peaks[bands + 1] - peaks[bands])
        sides = (_fixed(side, _FILTER_BITS) for side in (falling, 1 - falling.astype(np.float64)))
        return triangles(bands, next(sides), next(sides), self.num_channels)

    @property
    def noise_coefficients(self) -> Array:
        """For each channel, the weight of the signal and that of the noise estimate."""
        pair = np.array([self.even_smoothing, self.odd_smoothing], _F32) * (1 << NOISE_BITS)
        smoothing = np.resize(pair.astype(np.uint32), self.num_channels)
        return np.array([smoothing, (1 << NOISE_BITS) - smoothing])

    @property
    def least_remaining(self) -> int:
        return int(_F32(self.min_signal_remaining) * (1 << NOISE_BITS))

    @property
    def gains(self) -> Array:
        """PCAN's table: the gains for 0 and 1, then a parabola through each octave of noise."""

        def gain(noise: Array) -> Array:
            level = noise.astype(_F32) / _F32(1 << (self.smoothing_bits - self.correction_bits))
            base = (level + _F32(self.pcan_offset)).astype(np.float64)
            with np.errstate(all="ignore"):
                power = (base ** -float(_F32(self.pcan_strength))).astype(_F32)
                scaled = power * _F32(1 << self.gain_bits)
            return np.asarray(np.minimum(scaled, 2**15 - 1) + _F32(0.5)).astype(np.int64)

        octaves = 1 << np.arange(1, 32)
        left, middle, right = (gain(octaves * halves // 2) for halves in (2, 3, 4))
        slope = 4 * (middle - left) - (right - left)
        parabolas = np.stack([left, slope, right - left - slope, np.zeros_like(left)], axis=1)
        return np.append(gain(np.arange(2)), parabolas).astype(np.int16)

    def evaluate(self, x: Array) -> Array:
        features = self._without_noise(self._magnitudes(x))
        if self.enable_log:
            bits = self.correction_bits
            corrected = features << bits if bits >= 0 else features >> -bits
            features = scaled_logarithm(corrected, 1 << self.scale_shift)
        features = np.minimum(features, MAX_FEATURE).astype(self.output.dtype.numpy)
        scale = features.dtype.type(self.out_scale)
        return self._stacked(features / scale if self.output.dtype.is_float else features // scale)

    def _magnitudes(self, x: Array) -> Array:
        """Returns each frame's mel bands. A frame is scaled up to fill int16 for its FFT."""
        frames = (framed(x, self.size, self.step).astype(np.int64) * self.window) >> WINDOW_BITS
        # The magnitude of -32768 wraps on the device, and so does not count.
        shifts = 15 - bit_length((np.abs(frames) & 0x7FFF).max(axis=1, keepdims=True))
        scaled = crop_or_pad((frames << shifts).astype(np.int16), [self.fft_length])
        if not len(scaled):
            return np.zeros((0, self.num_channels), np.uint32)
        bins = FixedFft(DType.INT16).real_forward(scaled)[..., self.used_bins]
        sums = (bins * bins).sum(axis=0) @ self.filter_bank.T.astype(np.int64)
        return np.asarray(nearest_root(sums) >> shifts, np.uint32)

    def _without_noise(self, magnitudes: Array) -> Array:
        noise, result = np.zeros(self.num_channels, np.uint32), np.empty_like(magnitudes)
        coefficients, least = self.noise_coefficients, self.least_remaining
        gains = self.gains if self.enable_pcan else None
        for frame, x in enumerate(magnitudes):
            x, noise, _ = without_noise(
                x, noise, coefficients, least, self.smoothing_bits, NOISE_BITS
            )
            result[frame] = (
                x if gains is None else normalized_gain(x, noise, gains, self.ratio_shift)
            )
        return result

    def _stacked(self, features: Array) -> Array:
        if not len(features):
            return features.reshape(self.output.static_shape)
        pads = [(self.left_context, self.right_context), (0, 0)]
        padded = np.pad(features, pads, "constant" if self.zero_padding else "edge")
        rows = framed(padded.T, self.context, self.frame_stride).transpose(1, 2, 0)
        return rows.reshape(self.output.static_shape)
