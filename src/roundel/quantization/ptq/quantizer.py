"""Gathers a float model's statistics once, and then quantizes it to any mix of types.

The statistics are histograms of the activations, and the mean outer product of each layer's input
patches. Both merge and neither grows, so chunks of samples can run on any executor.
"""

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
from roundel.quantization.calibration.collect import RangeObserver
from roundel.quantization.calibration.moments import Moments, measure_moments
from roundel.quantization.calibration.ranges import Ranges
from roundel.quantization.editing import input_named, with_constants
from roundel.quantization.mixed_precision.precisions import named_layers
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.ptq.bias_correction import clip_weights, refine_layer
from roundel.quantization.ptq.convert import ConvertedModel, apply
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer, quantize_dequantize_weights
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.boundaries import cell_precisions
from roundel.quantization.subgraphs.cells import Cells
from roundel.quantization.subgraphs.observed import float_activations

_MAX_MOMENT_SAMPLES = 1024


def interface_types(graph: Graph, scheme: Scheme) -> Iterator[tuple[Tensor, DType]]:
    for tensors, types in ((graph.inputs, scheme.input_type), (graph.outputs, scheme.output_type)):
        yield from zip(tensors, cycle(types or [scheme.dtype]))


class Quantizer:
    def __init__(
        self,
        model: Model,
        data: Dataset,
        scheme: Scheme,
        options: QuantizeOptions,
        executor: Executor | None,
        stages: Stages,
    ) -> None:
        self.model, self.data, self.scheme, self.executor = model, data, scheme, executor
        self._stages = stages
        self._uses_gptq = options.wants(options.compensate)
        self._corrects_bias = options.wants(options.correct_bias)
        # ONE rounds the weights first, so its calibration sees them rounded.
        self._rounds_first = options.is_one and not (self._uses_gptq or scheme.weights_only)
        self._observer = None
        if not scheme.weights_only:
            observed_model = (
                quantize_dequantize_weights(model, scheme) if self._rounds_first else model
            )
            self._observer = RangeObserver(
                observed_model, data, options.calibration, executor, stages(0.15, 0.45)
            )
        self._adjusted: dict[object, Adjustment] = {}
        #: The inputs as they were stored when the moments were measured.
        self._measured: dict[Tensor, object] = {}

    def build(self, scheme: Scheme) -> ConvertedModel:
        """Quantizes the model. `scheme` may differ from the quantizer's own in its layers."""
        return self.build_adjusted(scheme)[0]

    def build_adjusted(self, scheme: Scheme) -> tuple[ConvertedModel, dict[Tensor, Adjustment]]:
        model, ranges = self.model, self._ranges(scheme)
        if self._rounds_first and not self._corrects_bias:
            model = quantize_dequantize_weights(model, scheme)
        nearest = apply(model, ranges, scheme)
        if not self._moments:
            return nearest, {}
        exact = {
            output: layer for output, layer in nearest.layers.items() if output in self._moments
        }
        if clipped_int4 := {
            layer.node: {"weights": clip_weights(layer, self._moments[output])}
            for output, layer in exact.items()
            if layer.qparams.dtype is DType.INT4 and self._uses_gptq
        }:
            model = with_constants(model, clipped_int4)
            nearest = apply(model, ranges, scheme)
        progress, adjustments = self._stages(0.7, 0.85), {}
        for output, layer in exact.items():
            adjustments[output] = self._adjustment(nearest.layers[output], layer)
            progress(len(adjustments) / len(exact))
        return apply(model, ranges, scheme, adjustments), adjustments

    def _ranges(self, scheme: Scheme) -> Ranges:
        if self._observer is None:
            return {}
        graph, named = self.model.main, named_layers(self.model, scheme)
        narrow = {t for t, dtype in interface_types(graph, scheme) if dtype.numpy.itemsize == 1}
        cells = Cells(self.model, wanted=scheme.dtype is DType.INT8)
        named = cell_precisions(cells, scheme) | named
        for node in (node for graph in self.model.graphs for node in graph.nodes):
            dtype = named[node].dtype if node in named else scheme.dtype
            narrow.update((*node.operands, *node.outputs) if dtype.numpy.itemsize == 1 else ())
        return self._observer.ranges(set(self._observer.probe.tensors) - narrow | cells.tensors)

    @cached_property
    def _moments(self) -> dict[Tensor, Moments]:
        if not self._uses_gptq and not self._corrects_bias:
            return {}
        layers = apply(self.model, self._ranges(self.scheme), self.scheme).layers
        self._measured = {output: _stored_as(layer.x) for output, layer in layers.items()}
        if self._observer and not self._rounds_first:
            # It has been compiled already.
            probe = self._observer.probe
        else:
            inputs = {input_named(layer.node, "x") for layer in layers.values()}
            probe = ActivationProbe(
                self.model, [t for t in float_activations(self.model, self.data) if t in inputs]
            )
        data, progress = self.data.spread(_MAX_MOMENT_SAMPLES), self._stages(0.45, 0.7)
        return measure_moments(probe, list(layers.values()), data, self.executor, progress)

    def _adjustment(self, layer: WeightedLayer, exact: WeightedLayer) -> Adjustment:
        output = layer.node.outputs[0]
        key = output, layer.qparams.key, _stored_as(layer.x)
        if key not in self._adjusted:
            moments = self._moments[output]
            if _stored_as(layer.x) != self._measured[output]:
                moments = replace(moments, drift=np.zeros_like(moments.drift))
            self._adjusted[key] = refine_layer(
                layer, exact.weights, moments, rounding=self._uses_gptq, bias=self._corrects_bias
            )
        return self._adjusted[key]


def _stored_as(tensor: Tensor) -> object:
    return (tensor.dtype, tensor.scale, tensor.zero_point) if tensor.is_quantized else None
