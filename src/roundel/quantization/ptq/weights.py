"""Quantizes the weights and biases of convolutions and FULLY_CONNECTED."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.errors import OptionError
from roundel.ir import Array, DType, Model, Node, Tensor
from roundel.ops import declaration_of
from roundel.quantization.editing import input_named, with_inputs, with_nodes, with_options
from roundel.quantization.floats import to_float, value_of
from roundel.quantization.mixed_precision.precisions import (
    FLOAT,
    Precision,
    named_layers,
    usual_precision,
)
from roundel.quantization.node_traits import has_hybrid_form, is_weighted
from roundel.quantization.ptq.constants import (
    QuantizedConstants,
    filter_summary,
    overflow_safe_scales,
)
from roundel.quantization.ptq.conventions import TFLITE, convention_for
from roundel.quantization.ptq.plan import weights_obstacle
from roundel.quantization.ptq.qparams import QParams, extremes
from roundel.quantization.scheme import Scheme

#: The layers that get narrow weights if they are asked for. tflite-micro has no 4-bit
#: TRANSPOSE_CONV, and depthwise filters are short.
_NARROWED_LAYERS = ("CONV_2D", "FULLY_CONNECTED")
#: A shorter filter would save less than its bias and scale take, and lose much accuracy.
_MIN_NARROWED_FILTER = 32


class Adjustment(NamedTuple):
    """Replacements for a layer's rounded weights (from GPTQ) and its float bias (corrected)."""

    weights: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    """A float layer, with the quantization parameters that its weights get."""

    node: Node
    #: The input and the output as the quantized layer has them.
    x: Tensor
    output: Tensor
    precision: Precision
    scheme: Scheme
    #: The magnitude at which the weights are clipped, if they are: one for each scale.
    threshold: Array | None = None

    @property
    def source(self) -> Tensor:
        weights = input_named(self.node, "weights")
        assert weights is not None
        return weights

    @property
    def weights(self) -> Array:
        return value_of(self.source)

    @property
    def axis(self) -> int:
        """The weights' axis of output channels."""
        axis = declaration_of(self.node).weight_channel_axis
        assert axis is not None
        return axis

    @property
    def bias(self) -> Array:
        if (bias := input_named(self.node, "bias")) is None:
            return np.zeros(self.weights.shape[self.axis], np.float32)
        return value_of(bias).reshape(-1)

    @cached_property
    def qparams(self) -> QParams:
        filters = filter_summary(self.source, self.axis)
        convention = convention_for(self.precision.dtype, self.scheme)
        dtype = self.precision.dtype
        dtype = dtype if self.scheme.weights_only else convention.weights[dtype]
        is_narrowed = self.node.op in _NARROWED_LAYERS and filters.length >= _MIN_NARROWED_FILTER
        if self.precision.weights and is_narrowed:
            dtype = self.precision.weights
        axis = self.axis if self.precision.per_channel else None
        least = np.array([convention.least_scale[dtype]])
        if self.x.dtype is not DType.FLOAT32:
            safe_scales = overflow_safe_scales(filters, self.bias, self.x, self.output.scale)
            least = np.maximum(least, safe_scales.max(initial=0) if axis is None else safe_scales)
        fit = QParams.asymmetric if dtype is DType.UINT8 else QParams.symmetric
        low, high = filters.low, filters.high
        if axis is None:
            low, high = extremes(np.stack([low, high]))
        if self.threshold is not None:
            return replace(fit(dtype, 0, self.threshold, least), axis=axis or 0)
        qparams = replace(fit(dtype, low, high, least), axis=axis or 0)
        return self._existing_qparams(qparams, least) or qparams

    def _existing_qparams(self, fresh: QParams, least: Array) -> QParams | None:
        """Returns the qparams that already rounded weights carry, widened if the bias needs it."""
        existing = self.source.quantization
        if (
            not existing
            or not existing.scales.shape == existing.zero_points.shape == fresh.scales.shape
        ):
            return None
        if not (
            np.isfinite(existing.scales) & (existing.scales >= np.finfo(np.float32).tiny)
        ).all():
            return None
        is_signed = fresh.dtype is not DType.UINT8
        zero_points = fresh.zero_points if is_signed else existing.zero_points.clip(*fresh.limits)
        qparams = replace(fresh, scales=existing.scales, zero_points=zero_points)
        if not np.allclose(
            qparams.real(qparams.round(self.weights)), self.weights, rtol=1e-5, atol=0
        ):
            return None
        return replace(qparams, scales=np.maximum(existing.scales, least.astype(np.float32)))

    def quantized(self, adjustment: Adjustment, constants: QuantizedConstants) -> Node:
        weights, bias = self.weights, self.bias
        for replacement, own in zip(adjustment, (weights, bias), strict=True):
            if replacement is not None and (
                replacement.shape != own.shape
                or (replacement.dtype.kind == "f" and not np.isfinite(replacement).all())
            ):
                raise OptionError(f"{self.node}: an adjustment is not finite, or of another shape")
        if adjustment.weights is None:
            stored = constants.quantize(self.source, self.qparams)
        else:
            stored = constants.stored(
                self.source, self.qparams, self.qparams.clamped(adjustment.weights)
            )
        node = replace(with_inputs(self.node, x=self.x, weights=stored), outputs=(self.output,))
        own_bias = input_named(node, "bias")
        is_hybrid = self.x.dtype is DType.FLOAT32
        if is_hybrid:
            node = with_options(node, asymmetric_quantize_inputs=True)
        # In TFLite's kernels it is the bias that makes the sums of an int16 layer 64 bits wide.
        needed = not is_hybrid and convention_for(self.precision.dtype, self.scheme) is TFLITE
        if adjustment.bias is None and (is_hybrid or not (own_bias or needed)):
            return node
        bias = bias if adjustment.bias is None else adjustment.bias.astype(np.float32)
        source = own_bias or Tensor.constant(f"{self.output.name}_bias", bias)
        bias = bias.reshape(source.static_shape)
        if is_hybrid:
            return with_inputs(node, bias=Tensor.constant(constants.name_for(source), bias))
        return with_inputs(node, bias=constants.bias(source, bias, self.x, self.qparams))


#: Takes a layer as it is planned, and returns it with any clipping, and its adjustment.
Refine: TypeAlias = Callable[[WeightedLayer], tuple[WeightedLayer, Adjustment]]


def unrefined(layer: WeightedLayer) -> tuple[WeightedLayer, Adjustment]:
    return layer, Adjustment()


def hybrid_layers(model: Model, scheme: Scheme) -> Iterator[tuple[Node, WeightedLayer | str]]:
    """Yields each layer whose weights alone are to be quantized, or why they cannot be."""
    named = named_layers(model, scheme)
    for node in model.all_nodes:
        precision = named.get(node, usual_precision(scheme))
        x = input_named(node, "x") if is_weighted(node) else None
        if x is None or x.dtype is not DType.FLOAT32 or precision == FLOAT:
            continue
        if scheme.weights_only and not has_hybrid_form(node):
            yield node, "it has no form with only its weights quantized"
        else:
            layer = WeightedLayer(node, x, node.outputs[0], precision, scheme)
            yield node, weights_obstacle(node) or layer


def quantize_dequantize_weights(model: Model, scheme: Scheme) -> Model:
    """Returns the float model with fake-quantized weights, which carry their qparams."""
    model = to_float(model)
    constants, changed = QuantizedConstants(model, save_min_max=True), {}
    for node, layer in hybrid_layers(model, scheme):
        if isinstance(layer, WeightedLayer):
            rounded = constants.quantize(layer.source, layer.qparams, as_float=True)
            changed[node] = with_inputs(node, weights=rounded)
    return with_nodes(model, changed)
