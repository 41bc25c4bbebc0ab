"""Gathers a float model's statistics once, and then quantizes it to any mix of types.

The statistics are histograms of the activations, and the mean outer product of each layer's input
patches. Both merge and neither grows, so chunks of samples can run on any executor. One compiled
probe serves equalization, the statistics and the float outputs that results are measured against.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import cycle

from roundel.data import Dataset
from roundel.evaluation.shared_probe import SharedProbe
from roundel.evaluation.subgraphs import activations
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.progress import Stages
from roundel.quantization.calibration.collect import RangeObserver
from roundel.quantization.calibration.moments import MAX_MOMENT_SAMPLES, MomentsJob, measure_moments
from roundel.quantization.calibration.probe_view import ProbeView
from roundel.quantization.calibration.ranges import Ranges
from roundel.quantization.editing import input_named
from roundel.quantization.mixed_precision.precisions import named_layers, widened
from roundel.quantization.node_traits import is_weighted
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.ptq.bias_correction import refine_layer, with_clipping
from roundel.quantization.ptq.convert import ConvertedModel, apply
from roundel.quantization.ptq.equalization import equalize
from roundel.quantization.ptq.plan import weights_obstacle
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer, quantize_dequantize_weights
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.boundaries import cell_precisions
from roundel.quantization.subgraphs.cells import Cells
from roundel.quantization.subgraphs.observed import float_activations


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
        self.data, self.scheme, self.executor = data, scheme, executor
        self._stages = stages
        self._uses_gptq = options.wants(options.compensate)
        self._corrects_bias = options.wants(options.correct_bias)
        # ONE rounds the weights first, so its calibration sees them rounded.
        self._rounds_first = options.is_one and not (self._uses_gptq or scheme.weights_only)
        self._adjusted: dict[object, tuple[Array | None, Adjustment]] = {}

        tensors = float_activations(model, data)
        equalizes = options.wants(options.equalize) and scheme.to in ("int8", "uint8", "w4a8")
        # ONE's methods have a probe of their own, which sees the weights rounded.
        if (scheme.weights_only or options.is_one) and not equalizes:
            inputs = {input_named(layer, "x") for layer in self._refined_layers(model)}
            tensors = [tensor for tensor in tensors if tensor in inputs]
        # A search's backward pass needs every activation, the integer ones too.
        is_searched = scheme.is_automatic or options.budget is not None
        probed = dict.fromkeys([*tensors, *(activations(model.main) if is_searched else ())])
        #: The float model to `compare` with, which has been compiled and run already.
        self.reference = SharedProbe(model, list(probed))
        factors: dict[Tensor, Array] = {}
        if equalizes:
            model, factors = equalize(model, data, scheme, self.reference, executor, stages(0, 0.2))
        #: The float model, with its channels equalized.
        self.model = model
        self.probe = ProbeView(self.reference, tensors, factors)
        self._measure(self.probe, options)

    def _refined_layers(self, model: Model) -> list[Node]:
        if not self._uses_gptq and not self._corrects_bias:
            return []
        nodes = model.all_nodes
        return [node for node in nodes if is_weighted(node) and not weights_obstacle(node)]

    def _measure(self, probe: ProbeView, options: QuantizeOptions) -> None:
        """Finds the ranges and the moments, in one pass if they come from the same runs."""
        model, data, executor = self.model, self.data, self.executor
        layers, calibration = self._refined_layers(model), options.calibration
        self._observer: RangeObserver | None = None
        has_int4 = self.scheme.to in ("w4", "w4a8") or any(o.weights for o in self.scheme.layers)
        has_ranges = not self.scheme.weights_only
        if has_ranges and layers and not options.is_one and data.counted() <= MAX_MOMENT_SAMPLES:
            job = MomentsJob(probe, layers, data.counted(), small_blocks=not has_int4)
            self._observer = RangeObserver(
                model, data, calibration, executor, self._stages(0.2, 0.7), probe, job
            )
            #: The moments of each layer's input, by the layer's output.
            self.moments = self._observer.moments
            return
        if has_ranges:
            if self._rounds_first:
                model = quantize_dequantize_weights(model, self.scheme)
            own_probe = None if options.is_one else probe
            self._observer = RangeObserver(
                model, data, calibration, executor, self._stages(0.2, 0.5), own_probe
            )
        self.moments = measure_moments(
            probe, layers, data, executor, self._stages(0.5, 0.7), small_blocks=not has_int4
        )

    def build(self, scheme: Scheme) -> ConvertedModel:
        """Quantizes the model. `scheme` may differ from the quantizer's own in its layers."""
        model, progress = self.model, self._stages(0.7, 0.85)
        if self._rounds_first and not self._corrects_bias:
            model = quantize_dequantize_weights(model, scheme)
        refined: set[Tensor] = set()

        def refine(layer: WeightedLayer) -> tuple[WeightedLayer, Adjustment]:
            if (output := layer.node.outputs[0]) not in self.moments:
                return layer, Adjustment()
            result = self._refined(layer)
            refined.add(output)
            progress(len(refined) / len(self.moments))
            return result

        return apply(model, self._ranges(scheme), scheme, refine)

    def in_one_type(self, dtype: DType) -> tuple[ConvertedModel, Ranges]:
        """Returns the model with every layer in one type and no refinements, and its ranges."""
        nodes = [node for node in self.model.all_nodes if node.outputs]
        scheme = widened(self.model, self.scheme, nodes, dtype)
        if dtype.numpy.itemsize > 1:
            scheme = replace(scheme, input_type=(DType.FLOAT32,), output_type=(DType.FLOAT32,))
        ranges = self._ranges(scheme)
        return apply(self.model, ranges, scheme), ranges

    def _ranges(self, scheme: Scheme) -> Ranges:
        if self._observer is None:
            return {}
        graph, named = self.model.main, named_layers(self.model, scheme)
        narrow = {t for t, dtype in interface_types(graph, scheme) if dtype.numpy.itemsize == 1}
        cells = Cells(self.model, wanted=scheme.follows_tflite)
        named = cell_precisions(cells, scheme) | named
        for node in self.model.all_nodes:
            dtype = named[node].dtype if node in named else scheme.dtype
            narrow.update((*node.operands, *node.outputs) if dtype.numpy.itemsize == 1 else ())
        return self._observer.ranges(set(self._observer.probe.tensors) - narrow | cells.tensors)

    def _refined(self, layer: WeightedLayer) -> tuple[WeightedLayer, Adjustment]:
        """Each layer is refined once for each way of storing its weights and its input.

        Layers that share their weights, and so their moments, are rounded as one. Their biases
        stay, since the mean of all their inputs need not be near that of any.
        """
        moments = self.moments[layer.node.outputs[0]]
        is_shared = moments.is_pooled
        key = id(moments), layer.qparams.key, None if is_shared else _stored_as(layer.x)
        if key not in self._adjusted:
            is_clipped = layer.qparams.dtype is DType.INT4 and self._uses_gptq
            clipped = with_clipping(layer, moments) if is_clipped else layer
            corrects = self._corrects_bias and not is_shared
            adjustment = refine_layer(clipped, moments, rounding=self._uses_gptq, bias=corrects)
            self._adjusted[key] = clipped.threshold, adjustment
        threshold, adjustment = self._adjusted[key]
        return layer if threshold is None else replace(layer, threshold=threshold), adjustment


def _stored_as(tensor: Tensor) -> object:
    return (tensor.dtype, tensor.scale, tensor.zero_point) if tensor.is_quantized else None
