"""Declares instance and batch normalization, which standardize each channel."""

from collections.abc import Sequence

import numpy as np

from roundel.errors import UnsupportedError
from roundel.ir import Array, DType, Tensor
from roundel.ir.dims import product
from roundel.ops.core.batching import Batch, BatchResults
from roundel.ops.core.checks import REAL_TYPES, expect, expect_finite, expect_rank
from roundel.ops.core.declaration import InferredShape, require_static
from roundel.ops.core.fused_activation import Activated, Activation, without_zero_point
from roundel.ops.core.registry import custom_operator, operator
from roundel.ops.core.traits import Forms
from roundel.ops.core.value import Value
from roundel.ops.nn.norm_formulas import apply_gain, inverse_std, standardize
from roundel.ops.nn.normalization import Normalization, real_values
from roundel.ops.numerics.float_fallback import real_mean, round_to_output, rounded_quotient


class Standardization(Normalization):
    """gamma * (x - mean) / sqrt(variance + epsilon) + beta, with a gamma and beta by channel."""

    gamma: Tensor
    beta: Tensor
    epsilon: float = 0.0

    learned_inputs = ("gamma", "beta")

    def check(self) -> None:
        super().check()
        expect_finite(epsilon=self.epsilon)
        self.expect_per_channel(self.channel_axis, self.gamma, self.beta)

    @property
    def channel_axis(self) -> int:
        raise NotImplementedError

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        """The axes over which the mean and the variance are taken."""
        raise NotImplementedError

    def by_channel(self, values: Array) -> Array:
        return values.reshape(values.size, *[1] * (self.x.rank - 1 - self.channel_axis))

    def deviations(self, x: Array) -> tuple[Array, Array]:
        """Returns x minus its mean, and the variance."""
        axes, quantized = self.normalized_axes, without_zero_point(x, self.x)
        if self.x.dtype is DType.FLOAT32:
            quantized -= real_mean(quantized, axes)
            return quantized, real_mean(quantized**2, axes)
        # Whole steps of the mean go first, so that little is left to cancel in float32.
        count = max(require_static(product(x.shape[axis] for axis in axes)), 1)
        offsets = x - rounded_quotient(x.sum(axes, np.int64, keepdims=True), count)
        rest = real_mean(offsets, axes)
        variance = np.maximum(real_mean(offsets**2, axes) - rest * rest, 0)
        return offsets.astype(np.float32) - rest, variance

    def standardized(self, deviations: Array, variance: Array, gamma: Array, beta: Array) -> Array:
        factor = 1 / np.sqrt(variance + self.scaled_epsilon(self.epsilon))
        gamma, beta = real_values(gamma, self.gamma), real_values(beta, self.beta)
        return np.asarray(deviations * factor * self.by_channel(gamma) + self.by_channel(beta))

    def decompose_with(
        self,
        x: Value,
        gamma: Value,
        beta: Value,
        statistics: Sequence[Value] = (),
        activation: Activation = Activation.NONE,
    ) -> Value:
        """Standardizes by `statistics`, a mean and a variance, or else by those of x."""
        trailing = [1] * (x.rank - 1 - self.channel_axis)

        def per_channel(vector: Value) -> Value:
            return vector.reshape([-1, *trailing]) if trailing else vector.ravel()

        if statistics:
            mean, variance = map(per_channel, statistics)
            standardized = (x - mean) * inverse_std(variance, self.epsilon)
        else:
            standardized = standardize(x, self.normalized_axes, self.epsilon)
        scaled = apply_gain(standardized, per_channel(gamma))
        return scaled.apply("ADD", per_channel(beta), fused_activation_function=activation)


@operator("INSTANCE_NORM", options="InstanceNormOptions")
class InstanceNorm(Standardization, Activated):
    """Standardizes each channel of each NHWC image or NCL sequence, then scales and shifts it."""

    signatures = tuple((dtype, REAL_TYPES, REAL_TYPES, dtype) for dtype in REAL_TYPES)
    quantized_forms = Forms.ONE
    has_channel_constants = True

    def check(self) -> None:
        expect_rank(self.x, 3, 4)
        super().check()

    @property
    def channel_axis(self) -> int:
        return 3 if self.x.rank == 4 else 1

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        return (1, 2) if self.x.rank == 4 else (2,)

    def evaluate(self, x: Array, gamma: Array, beta: Array) -> Array:
        real = self.standardized(*self.deviations(x), gamma, beta)
        return round_to_output(real, self.output, self.fused_activation_function)

    def decompose(self, x: Value, gamma: Value, beta: Value) -> list[Value]:
        return [self.decompose_with(x, gamma, beta, activation=self.fused_activation_function)]

    def vmap(self, batch: Batch) -> BatchResults:
        return batch.per_image(self, self.x)


@custom_operator("FusedBatchNormV3")
class FusedBatchNorm(Standardization):
    """Standardizes each channel by the batch's own statistics if training, else by given ones.

    Any further outputs are TensorFlow's: the mean, the unbiased variance, the mean again, the
    variance that was used, and a scalar zero.
    """

    mean: Tensor | None
    variance: Tensor | None
    epsilon: float = 1e-4
    is_training: bool = True
    data_format: str = "NHWC"
    exponential_avg_factor: float = 1.0

    signatures = ((DType.FLOAT32,),)
    output_count = None

    def check(self) -> None:
        expect_rank(self.x, 4, 5)
        expect(
            self.data_format in ("NHWC", "NCHW", "NDHWC", "NCDHW"),
            f"option `data_format` is {self.data_format!r:.40}, not NHWC, NCHW, NDHWC or NCDHW",
        )
        expect(1 <= len(self.outputs) <= 6, f"has {len(self.outputs)} outputs, but gives 1 to 6")
        super().check()
        if not self.is_training:
            given = [tensor for tensor in (self.mean, self.variance) if tensor]
            expect(len(given) == 2, "lacks the mean and variance that it needs unless training")
            self.expect_per_channel(self.channel_axis, *given)
        elif len(self.outputs) > 1 and self.exponential_avg_factor != 1:
            raise UnsupportedError("with moving averages")

    @property
    def channel_axis(self) -> int:
        return 1 if self.data_format.startswith("NC") else self.x.rank - 1

    @property
    def normalized_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.rank) if axis != self.channel_axis)

    @property
    def correction(self) -> float:
        """Bessel's correction, which makes the variance unbiased."""
        if not self.is_training:
            return 1.0
        count = require_static(product(self.x.shape[axis] for axis in self.normalized_axes))
        return count / max(count - 1, 1)

    def infer_all(self) -> list[InferredShape]:
        shapes: list[InferredShape] = [self.x.shape, *[[self.x.shape[self.channel_axis]]] * 4, []]
        return shapes[: len(self.outputs)]

    def evaluate(
        self, x: Array, gamma: Array, beta: Array, mean: Array, variance: Array
    ) -> list[Array]:
        if self.is_training:
            mean = real_mean(x.astype(np.float64), self.normalized_axes)
            deviations, variance = self.deviations(x)
        else:
            mean, variance = (self.by_channel(v.astype(np.float64)) for v in (mean, variance))
            deviations = x - mean
        normalized = self.standardized(deviations, variance, gamma, beta)
        return self.with_statistics(normalized, mean, variance)

    def with_statistics(self, y: Array, mean: Array, variance: Array) -> list[Array]:
        """Returns y and the statistics, for as many outputs as the node has."""
        statistics = mean, variance * self.correction, mean, variance
        results = [
            y,
            *(np.broadcast_to(s.reshape(-1), y.shape[self.channel_axis]) for s in statistics),
            np.zeros(()),
        ]
        return [result.astype(np.float32) for result in results[: len(self.outputs)]]

    def decompose(self, x: Value, gamma: Value, beta: Value, *statistics: Value) -> list[Value]:
        if len(self.outputs) > 1:
            raise UnsupportedError("that also gives its statistics")
        return [self.decompose_with(x, gamma, beta, () if self.is_training else statistics)]
