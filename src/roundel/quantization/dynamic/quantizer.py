"""Turns chosen float layers into hybrid ones, whose inputs are quantized for each token.

It works on a model that is float, or partly integer already. With data, it chooses each input's
transform on a sample of its tokens, and rounds the weights by GPTQ on the transformed inputs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from roundel.data import Sample
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.nn.convolution import Conv2D
from roundel.ops.nn.matmul import FullyConnected
from roundel.quantization.calibration.moments import Moments, measure_moments
from roundel.quantization.calibration.probe_view import ProbeView
from roundel.quantization.dynamic.tables import emit_lookup, looks_up_embeddings, quantized_table
from roundel.quantization.dynamic.transforms import (
    InputTransform,
    choose_transform,
    error_variances,
)
from roundel.quantization.editing import option, rebuilt, with_inputs
from roundel.quantization.floats import value_of
from roundel.quantization.mixed_precision.precisions import Precision
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.ptq.bias_correction import refine_layer
from roundel.quantization.ptq.constants import QuantizedConstants
from roundel.quantization.ptq.convert import ConvertedModel
from roundel.quantization.ptq.plan import weights_obstacle
from roundel.quantization.ptq.quantizer import Quantizer
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer
from roundel.quantization.scheme import Scheme

_HYBRID = Scheme("w8")


def can_be_dynamic(node: Node) -> bool:
    """Depthwise convolutions cannot: they have few weights, and would only get slower."""
    if node.op not in (FullyConnected.name, Conv2D.name):
        return looks_up_embeddings(node)
    x, weights = node.operands[:2]
    is_ungrouped = node.op == FullyConnected.name or x.shape[-1:] == weights.shape[-1:]
    is_float = x.dtype is DType.FLOAT32 and weights.size != 0
    return is_float and is_ungrouped and not weights_obstacle(node)


def _has_tokens(node: Node) -> bool:
    """Whether the layer multiplies each vector along its input's last axis by one matrix."""
    x, weights = node.operands[:2]
    if node.op == FullyConnected.name:
        return x.shape[-1:] == weights.shape[-1:]
    has_unit_strides = option(node, "stride_h") == option(node, "stride_w") == 1
    return node.op == Conv2D.name and weights.shape[1:3] == (1, 1) and has_unit_strides


def _matrix(node: Node) -> Array:
    weights = value_of(node.operands[1])
    return weights.reshape(len(weights), -1)


class _TransformedView(ProbeView):
    """Gives layers' inputs as they are after their transforms."""

    def __init__(self, probe: ProbeView, transforms: Mapping[Tensor, InputTransform]) -> None:
        super().__init__(probe.shared, list(transforms), probe.factors)
        self._transforms = list(transforms.values())

    def runs(self, samples: Iterable[Sample]) -> Iterator[list[Array]]:
        for values in super().runs(samples):
            yield list(map(InputTransform.of_rows, self._transforms, values))


class DynamicQuantizer:
    def __init__(self, model: Model, options: QuantizeOptions, static: Quantizer | None) -> None:
        """`static` has the model's statistics, if there is any data."""
        self._options, self._static = options, static
        #: The nodes that it can convert.
        self.nodes = [node for node in model.all_nodes if can_be_dynamic(node)]
        #: Layers that read the same tokens share their transform.
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in filter(_has_tokens, self.nodes):
            self._readers[node.operands[0]].append(node)
        self._transform, self._refined = cache(self._choose), cache(self._refine)
        self._table = cache(quantized_table)

    def _tokens(self, x: Tensor) -> Array | None:
        moments = self._static and self._static.moments.get(self._readers[x][0].outputs[0])
        return np.concatenate(moments.pixels) if moments else None

    def _choose(self, x: Tensor) -> InputTransform:
        if self._options.equalize is False:
            return InputTransform()
        weights = np.concatenate(list(map(_matrix, self._readers[x])))
        return choose_transform(self._tokens(x), weights)

    def transform_of(self, node: Node) -> InputTransform:
        return self._transform(node.operands[0]) if _has_tokens(node) else InputTransform()

    def error_variances(self, node: Node) -> Array | None:
        """Estimates each output channel's squared error, for a layer whose tokens were sampled."""
        if not _has_tokens(node) or (tokens := self._tokens(node.operands[0])) is None:
            return None
        transform = self.transform_of(node)
        return error_variances(transform.of_rows(tokens), transform.of_weights(_matrix(node)))

    @cached_property
    def _moments(self) -> dict[Tensor, Moments]:
        """The moments of the transformed inputs, by their layers' outputs."""
        if (static := self._static) is None:
            return {}
        sampled = [x for x, nodes in self._readers.items() if nodes[0].outputs[0] in static.moments]
        view = _TransformedView(static.probe, {x: self._transform(x) for x in sampled})
        layers = [_as_fully_connected(node) for x in sampled for node in self._readers[x]]
        return static.moments | measure_moments(view, layers, static.data, static.executor)

    def _refine(self, node: Node) -> tuple[WeightedLayer, Adjustment]:
        """Returns the layer on its transformed input, with its rounded weights and its bias."""
        if _has_tokens(node):
            weights = self.transform_of(node).of_weights(_matrix(node))
            constant = Tensor.constant(node.operands[1].name, weights)
            node = with_inputs(_as_fully_connected(node), weights=constant)
        x, output, options = node.operands[0], node.outputs[0], self._options
        layer = WeightedLayer(node, x, output, Precision(DType.INT8), _HYBRID)
        if (moments := self._moments.get(output)) is None:
            return layer, Adjustment()
        rounding, bias = options.wants(options.compensate), options.wants(options.correct_bias)
        return layer, refine_layer(layer, moments, rounding=rounding, bias=bias)

    def convert(self, converted: ConvertedModel, nodes: Collection[Node]) -> ConvertedModel:
        """Returns the model with those nodes of the float model dynamic. They are float in it."""
        originals = {converted.tensors[node.outputs[0]]: node for node in nodes}
        constants = QuantizedConstants(converted.model, save_min_max=False)
        graphs = [self._graph(graph, originals, constants) for graph in converted.model.graphs]
        return replace(converted, model=rebuilt(converted.model, graphs, {}))

    def _graph(
        self, graph: Graph, originals: Mapping[Tensor, Node], constants: QuantizedConstants
    ) -> Graph:
        builder, transformed = GraphBuilder(graph.name), dict[Tensor, Tensor]()
        for node in graph.nodes:
            original = originals.get(node.outputs[0]) if node.outputs else None
            if original is None:
                builder.add_unchecked(node)
                continue
            builder.derive_from(node, "/dynamic")
            if looks_up_embeddings(original):
                emit_lookup(builder, node.operands[1], *self._table(original.operands[0]))
                builder.nodes[-1] = replace(builder.nodes[-1], outputs=node.outputs)
                continue
            x = node.operands[0]
            if _has_tokens(original):
                if x not in transformed:
                    transformed[x] = self.transform_of(original).emit(builder.value(x)).tensor
                x = transformed[x]
            layer, adjustment = self._refined(original)
            hybrid = with_inputs(layer.quantized(adjustment, constants), x=x)
            builder.add_unchecked(replace(hybrid, outputs=node.outputs))
        return replace(graph, nodes=tuple(builder.nodes))


def _as_fully_connected(node: Node) -> Node:
    """A pointwise convolution would have one scale for a whole image, and not for each pixel."""
    if node.op == FullyConnected.name:
        return node
    weights = Tensor.constant(node.operands[1].name, _matrix(node))
    product = make_node(
        FullyConnected.name,
        [node.inputs[0], weights, *node.inputs[2:]],
        *node.outputs,
        keep_num_dims=True,
        fused_activation_function=option(node, "fused_activation_function"),
    )
    return replace(product, origin=node.origin)
