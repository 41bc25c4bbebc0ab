"""Declares SVDF, a filter over time that is factored into feature weights and time weights."""

from dataclasses import replace

import numpy as np

from roundel.ir import Array, Dim, DType, Tensor
from roundel.ops.core.checks import (
    expect,
    expect_equal,
    expect_positive,
    expect_quantized,
    expect_rank,
)
from roundel.ops.core.declaration import InferredShape, Operator, require_static
from roundel.ops.core.fused_activation import Activation, requantize, without_zero_point
from roundel.ops.core.registry import operator
from roundel.ops.core.traits import Support
from roundel.ops.numerics.fixed_point import Multiplier
from roundel.ops.recurrent.projection import HYBRID, Projection, real
from roundel.ops.recurrent.sequence import activated, expect_activation, expect_state

_F32, _I8 = DType.FLOAT32, DType.INT8


@operator("SVDF", options="SVDFOptions")
class Svdf(Operator):
    """Filters remember their last features of x and weigh them; a unit sums `rank` filters."""

    x: Tensor
    feature_weights: Tensor
    time_weights: Tensor
    bias: Tensor | None
    #: For each sequence and filter, the features from the oldest to the newest.
    memory: Tensor
    rank: int = 1
    #: As in other engines, integers are only clamped to their type, whatever this says.
    fused_activation_function: Activation = Activation.NONE
    asymmetric_quantize_inputs: bool = False

    signatures = (
        (_F32,),
        (_F32, HYBRID, HYBRID, _F32),
        *((_I8, _I8, kept, DType.INT32, kept, _I8) for kept in (DType.INT16, _I8)),
    )
    state_inputs = ("memory",)
    litert = Support()
    tflite_micro = Support("float32 qint8")

    def check(self) -> None:
        expect_activation(self.fused_activation_function)
        expect_positive(rank=self.rank)
        expect_rank(self.x, 2)
        expect_rank(self.time_weights, 2)
        features, weights = self._unscaled_features, self.time_weights
        features.check()
        features.expect_depth(self.x, self.x.shape[1])
        filters = features.units
        expect_equal("the filter count", self.feature_weights, filters, weights, weights.shape[0])
        expect(require_static(weights.size), f"tensor {weights} is empty")
        expect(filters % self.rank == 0, f"`rank` {self.rank} does not divide {filters} filters")
        expect_state(self.memory, self.x.shape[0], weights.size)
        if self.bias:
            expect_equal("the unit count", weights, self.units, self.bias, self.bias.size)
        if weights.dtype is not _F32:
            expect_quantized(weights)
        if self.x.dtype is not _F32:
            expect_quantized(self.memory, self.output)
            self.features()
            self.multiplier()

    @property
    def _unscaled_features(self) -> Projection:
        return Projection(self.x, (self.feature_weights,), (), self.asymmetric_quantize_inputs)

    @property
    def units(self) -> int:
        return self._unscaled_features.units // self.rank

    def features(self) -> Projection:
        plain, memory = self._unscaled_features, self.memory
        if self.x.dtype is _F32:
            return plain
        factors = self.x.scale * self.feature_weights.scales.astype(np.float64) / memory.scale
        return replace(plain, multiplier=Multiplier.of(factors), bounds=memory.dtype.limits)

    def multiplier(self) -> Multiplier:
        return Multiplier.of(self.memory.scale * self.time_weights.scale / self.output.scale)

    def infer(self) -> InferredShape:
        return [self.x.shape[0], self.units]

    def macs(self) -> Dim:
        return self.x.shape[0] * (self.feature_weights.size + self.time_weights.size)

    def remember(self, memory: Array, features: Array) -> Array:
        """Shifts the newest features into the memory. Returns it as [sequence, filter, step]."""
        kept = memory.reshape(len(features), *self.time_weights.static_shape)
        kept[..., :-1] = kept[..., 1:].copy()
        # tflite-micro clamps before it adds the zero point, so the sum may wrap.
        kept[..., -1] = features + self.memory.zero_point
        return kept

    def evaluate(
        self, x: Array, feature_weights: Array, weights: Array, bias: Array | None, memory: Array
    ) -> Array:
        values = {self.feature_weights: feature_weights, self.time_weights: weights}
        kept = self.remember(memory, self.features().apply(x, values))
        if self.x.dtype is _F32:
            weights = real(self.time_weights, values)
        terms = without_zero_point(kept, self.memory) * weights
        sums = terms.reshape(len(x), self.units, self.rank * weights.shape[1]).sum(axis=2)
        sums = sums if bias is None else sums + bias.reshape(-1)
        if self.x.dtype is _F32:
            return activated(sums, self.fused_activation_function).astype(np.float32)
        return requantize(sums, self.multiplier(), self.output)
