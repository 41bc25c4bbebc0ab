"""Gathers what the samples tell about a float model once, then quantizes it to any mix of types."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from itertools import cycle

import numpy as np

from roundel.data import Dataset
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import DType, Graph, Model, Tensor
from roundel.progress import Stages
from roundel.quantization.calibration.collect import Survey, float_activations
from roundel.quantization.calibration.moments import Moments, measure_moments
from roundel.quantization.calibration.ranges import Ranges
from roundel.quantization.editing import input_named, with_constants
from roundel.quantization.mixed_precision.precisions import named_layers
from roundel.quantization.options import Options
from roundel.quantization.ptq.bias_correction import adjusted, clipped
from roundel.quantization.ptq.convert import Quantized, apply
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer, quantize_dequantize_weights
from roundel.quantization.scheme import Scheme

_MOST_MOMENT_SAMPLES = 1024


def interface_types(graph: Graph, scheme: Scheme) -> Iterator[tuple[Tensor, DType]]:
    for tensors, types in ((graph.inputs, scheme.input_type), (graph.outputs, scheme.output_type)):
        yield from zip(tensors, cycle(types or [scheme.dtype]))


class Builder:
    def __init__(
        self,
        model: Model,
        data: Dataset,
        scheme: Scheme,
        options: Options,
        executor: Executor | None,
        stages: Stages,
    ) -> None:
        self.model, self.data, self.scheme, self.executor = model, data, scheme, executor
        self._stages = stages
        self._rounding = options.wants(options.compensate)
        self._bias = options.wants(options.correct_bias)
        # ONE rounds the weights first, so its calibration sees them rounded.
        self._rounds_first = options.is_one and not (self._rounding or scheme.weights_only)
        self._survey = None
        if not scheme.weights_only:
            seen = quantize_dequantize_weights(model, scheme) if self._rounds_first else model
            self._survey = Survey(seen, data, options.calibration, executor, stages(0.15, 0.45))
        self._adjusted: dict[object, Adjustment] = {}
        #: The inputs as they were stored when the moments were measured.
        self._measured: dict[Tensor, object] = {}

    def build(self, scheme: Scheme) -> Quantized:
        """`scheme` may differ from the builder's own in its layers."""
        return self.build_adjusted(scheme)[0]

    def build_adjusted(self, scheme: Scheme) -> tuple[Quantized, dict[Tensor, Adjustment]]:
        model, ranges = self.model, self._ranges(scheme)
        if self._rounds_first and not self._bias:
            model = quantize_dequantize_weights(model, scheme)
        plain = apply(model, ranges, scheme)
        if not self._moments:
            return plain, {}
        exact = {output: layer for output, layer in plain.layers.items() if output in self._moments}
        if coarse := {
            layer.node: {"weights": clipped(layer, self._moments[output])}
            for output, layer in exact.items()
            if layer.qparams.dtype is DType.INT4 and self._rounding
        }:
            model = with_constants(model, coarse)
            plain = apply(model, ranges, scheme)
        progress, adjustments = self._stages(0.7, 0.85), {}
        for output, layer in exact.items():
            adjustments[output] = self._adjustment(plain.layers[output], layer)
            progress(len(adjustments) / len(exact))
        return apply(model, ranges, scheme, adjustments), adjustments

    def _ranges(self, scheme: Scheme) -> Ranges:
        if self._survey is None:
            return {}
        graph, named = self.model.main, named_layers(self.model, scheme)
        narrow = {t for t, dtype in interface_types(graph, scheme) if dtype.numpy.itemsize == 1}
        for node in graph.nodes:
            dtype = named[node].dtype if node in named else scheme.dtype
            narrow.update((*node.operands, *node.outputs) if dtype.numpy.itemsize == 1 else ())
        return self._survey.ranges(set(self._survey.tap.tensors) - narrow)

    @cached_property
    def _moments(self) -> dict[Tensor, Moments]:
        if not self._rounding and not self._bias:
            return {}
        layers = apply(self.model, self._ranges(self.scheme), self.scheme).layers
        self._measured = {output: _stored_as(layer.x) for output, layer in layers.items()}
        if self._survey and not self._rounds_first:
            # It has been compiled already.
            tap = self._survey.tap
        else:
            inputs = {input_named(layer.node, "x") for layer in layers.values()}
            tap = ActivationProbe(
                self.model, [t for t in float_activations(self.model) if t in inputs]
            )
        data, progress = self.data.spread(_MOST_MOMENT_SAMPLES), self._stages(0.45, 0.7)
        return measure_moments(tap, list(layers.values()), data, self.executor, progress)

    def _adjustment(self, layer: WeightedLayer, exact: WeightedLayer) -> Adjustment:
        output = layer.node.outputs[0]
        key = output, layer.qparams.key, _stored_as(layer.x)
        if key not in self._adjusted:
            moments = self._moments[output]
            if _stored_as(layer.x) != self._measured[output]:
                moments = replace(moments, drift=np.zeros_like(moments.drift))
            self._adjusted[key] = adjusted(
                layer, exact.weights, moments, rounding=self._rounding, bias=self._bias
            )
        return self._adjusted[key]


def _stored_as(tensor: Tensor) -> object:
    return (tensor.dtype, tensor.scale, tensor.zero_point) if tensor.is_quantized else None
