"""Declares the mel filter bank and the steps after it: noise reduction, PCAN and logarithm.

Unsigned arithmetic wraps wherever it does on the device.
"""

from math import isqrt

import numpy as np

from roundel.ir import Array, DType, Tensor
from roundel.ir.guards import must_be_at_most, must_equal
from roundel.ops.core.checks import expect, expect_equal, expect_rank, expect_within
from roundel.ops.core.declaration import InferredShape, Operator
from roundel.ops.core.faults import Fault, quoted
from roundel.ops.core.registry import custom_operator
from roundel.ops.core.traits import Support
from roundel.ops.numerics.fixed_point import INT32_MAX, bit_length, wrap32

_LOW_32 = 2**32 - 1


def _after_leading_one(x: Array, bits: int) -> Array:
    """Returns the bits that follow the highest set bit."""
    return np.asarray(((x << bits + 1) >> bit_length(x)) & ((1 << bits) - 1))


@custom_operator("SignalFilterBank")
class FilterBank(Operator):
    """Sums overlapping bands of energies: a band's `unweights`, then the next one's `weights`."""

    x: Tensor
    weights: Tensor
    unweights: Tensor
    frequency_starts: Tensor
    weight_starts: Tensor
    widths: Tensor
    num_channels: int = 0

    signatures = ((DType.UINT32, *[DType.INT16] * 5, DType.UINT64),)
    tflite_micro = Support()

    def check(self) -> None:
        for tensor in self.node.operands:
            expect_rank(tensor, 1)
        weights, unweights = self.weights, self.unweights
        expect_equal("the weight count", weights, weights.size, unweights, unweights.size)
        expect_within(1, INT32_MAX, num_channels=self.num_channels)
        for tensor in (self.frequency_starts, self.weight_starts, self.widths):
            expect(
                must_be_at_most(self.num_channels + 1, tensor.size),
                f"tensor {tensor} is too short for {self.num_channels} channels, "
                f"which take {self.num_channels + 1} bands",
            )

    @property
    def fault(self) -> Fault:
        """The error for a band that is out of range. It takes the band's number."""
        return Fault(
            f"band {{0}} reaches outside tensor {quoted(self.x)} or {quoted(self.weights)}"
        )

    def infer(self) -> InferredShape:
        return [self.num_channels]

    def evaluate(self, x: Array, weights: Array, unweights: Array, *bands: Array) -> Array:
        sums = np.zeros(self.num_channels + 2, np.int64)
        both = np.array([weights, unweights], np.int64)
        for band in range(self.num_channels + 1):
            frequency, first, width = (int(numbers[band]) for numbers in bands)
            if width <= 0:
                continue
            if (
                min(frequency, first) < 0
                or frequency + width > x.size
                or first + width > len(weights)
            ):
                raise self.fault.error(band)
            sums[band : band + 2] += both[:, first : first + width] @ x[frequency:][:width]
        return sums[1:-1].astype(np.uint64)


def nearest_root(x: Array) -> Array:
    def root(number: int) -> int:
        # The root of a number that fits in 32 bits must fit in 16.
        return min((isqrt(4 * number) + 1) // 2, _LOW_32 if number >> 32 else 0xFFFF)

    return np.array([root(int(n)) for n in x.flat], np.int64).reshape(x.shape)


@custom_operator("SignalFilterBankSquareRoot")
class FilterBankSquareRoot(Operator):
    """The nearest whole square root, shifted right by `bits`, which is held to 0 to 32."""

    x: Tensor
    bits: Tensor

    signatures = ((DType.UINT64, DType.INT32, DType.UINT32),)
    tflite_micro = Support()

    def check(self) -> None:
        expect_rank(self.bits, 0, min(self.x.rank, 1))
        expect(must_equal(self.bits.size, 1), f"tensor {self.bits} should have one element")

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array, bits: Array) -> Array:
        return np.asarray(nearest_root(x) >> min(max(bits.item(), 0), 32), np.uint32)


def without_noise(
    x: Array, noise: Array, coefficients: Array, least: int, smoothing_bits: int, bits: int
) -> tuple[Array, Array, Array]:
    """Returns the signal that remains, the new noise estimate, and the part of that taken away.

    The coefficients, and the least share of x to remain, have `bits` of fraction.
    """
    of_signal, of_noise = coefficients.astype(np.uint64)
    signal = x << smoothing_bits
    estimate = ((signal * of_signal + noise * of_noise) >> bits).astype(np.uint32)
    removed = np.minimum(estimate, signal)
    floor = ((x.astype(np.uint64) * least) >> bits).astype(np.uint32)
    return np.maximum((signal - removed) >> smoothing_bits, floor), estimate, removed


@custom_operator("SignalFilterBankSpectralSubtraction")
class SpectralSubtraction(Operator):
    """x less a running estimate of its noise, and that estimate, which lasts between runs."""

    x: Tensor
    noise: Tensor | None
    num_channels: int = 0
    smoothing: int = 0
    one_minus_smoothing: int = 0
    alternate_smoothing: int = 0
    alternate_one_minus_smoothing: int = 0
    smoothing_bits: int = 0
    min_signal_remaining: int = 0
    clamping: bool = False
    spectral_subtraction_bits: int = 14

    signatures = ((DType.UINT32,),)
    output_count = 2
    state_inputs = ("noise",)
    tflite_micro = Support()

    def hidden_state(self) -> Tensor:
        return Tensor("noise estimate", DType.UINT32, (self.num_channels,))

    def check(self) -> None:
        expect_rank(self.x, 1)
        expect(
            must_equal(self.x.size, self.num_channels),
            f"option `num_channels` is {self.num_channels}, but its input is {self.x}",
        )
        expect(self.noise and self.noise.shape == (self.num_channels,), "it should have one input")
        for name in self.declared_options:
            expect_within(
                0, 31 if name.endswith("bits") else INT32_MAX, **{name: getattr(self, name)}
            )

    @property
    def coefficients(self) -> Array:
        """The weights of the signal and of the noise estimate. Odd channels have their own."""
        even = self.smoothing, self.one_minus_smoothing
        odd = self.alternate_smoothing, self.alternate_one_minus_smoothing
        return np.array([even, odd], np.uint32)[np.arange(self.num_channels) % 2].T

    def infer_all(self) -> list[InferredShape]:
        return [self.x.shape, self.x.shape]

    def evaluate(self, x: Array, noise: Array) -> list[Array]:
        bits = self.smoothing_bits, self.spectral_subtraction_bits
        rest, estimate, removed = without_noise(
            x, noise, self.coefficients, self.min_signal_remaining, *bits
        )
        noise[:] = removed if self.clamping else estimate
        return [rest, noise.copy()]


def normalized_gain(x: Array, noise: Array, gains: Array, snr_shift: int) -> Array:
    level, table = noise.reshape(-1).astype(np.int64), gains.astype(np.int64)
    first = np.maximum(4 * bit_length(level) - 6, 0)
    along = _after_leading_one(level, 10)
    slope = ((table[first + 2] * along) >> 5) + (table[first + 1] << 5)
    curve = table[first] + (wrap32(slope * along + 2**14) >> 15)
    gain = np.where(level <= 2, table[np.minimum(level, 2)], curve).astype(np.int16)
    amplified = x.reshape(-1).astype(np.uint64) * gain.astype(np.uint32)
    # With 12 bits of fraction in and 6 out: a quarter of the square below 2, and else one less.
    ratio = (amplified >> snr_shift).astype(np.uint32)
    return np.where(ratio < 2 << 12, (ratio * ratio) >> 20, (ratio >> 6) - 64).reshape(x.shape)


@custom_operator("SignalPCAN")
class Pcan(Operator):
    """Per-channel amplitude normalization: x times a gain that its noise selects, then shrunk."""

    x: Tensor
    noise: Tensor
    #: The gains for 0, 1 and 2, then a parabola for each bit length, four entries apart.
    gains: Tensor
    snr_shift: int = 0

    signatures = ((DType.UINT32, DType.UINT32, DType.INT16, DType.UINT32),)
    tflite_micro = Support()

    def check(self) -> None:
        expect_equal("the channel count", self.x, self.x.size, self.noise, self.noise.size)
        expect_rank(self.gains, 1)
        expect(
            must_be_at_most(125, self.gains.size), f"tensor {self.gains} should have 125 entries"
        )
        expect_within(0, 63, snr_shift=self.snr_shift)

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array, noise: Array, gains: Array) -> Array:
        return normalized_gain(x, noise, gains, self.snr_shift)


def logarithm_corrections() -> Array:
    """Returns log2(1 + x) - x in Q0.16, at 129 points from 0 to 1."""
    points = np.linspace(0, 1, 129)
    return np.asarray(np.rint((np.log2(1 + points) - points) * 2**16), np.int64)


#: In Q0.16.
LN_2 = 45426


def scaled_logarithm(x: Array, scale: int) -> Array:
    """Returns `scale` times the natural logarithm of uint32, in 16 bits."""
    number = np.maximum(x.astype(np.int64), 1)
    fraction = _after_leading_one(number, 16)
    segment, along = np.divmod(fraction, 512)
    left, right = (logarithm_corrections()[segment + side] for side in (0, 1))
    # The device scales the slope by 2**-16, where interpolation would take 2**-9.
    fraction = fraction + left + (((right - left) * along) >> 16)
    natural = (LN_2 * (((bit_length(number) - 1) << 16) + fraction) + 2**15) >> 16
    return np.asarray(((natural * scale + 2**15) & _LOW_32) >> 16)


@custom_operator("SignalFilterBankLog")
class FilterBankLog(Operator):
    """`output_scale` times the natural logarithm of x shifted left, saturated. That of 0 is 0."""

    x: Tensor
    output_scale: int = 1
    input_correction_bits: int = 0

    signatures = ((DType.UINT32, DType.INT16),)
    tflite_micro = Support()

    def check(self) -> None:
        expect_within(0, INT32_MAX, output_scale=self.output_scale)
        expect_within(0, 31, input_correction_bits=self.input_correction_bits)

    def infer(self) -> InferredShape:
        return self.x.shape

    def evaluate(self, x: Array) -> Array:
        scaled = scaled_logarithm(x << self.input_correction_bits, self.output_scale)
        return np.asarray(np.minimum(scaled, 2**15 - 1), np.int16)
