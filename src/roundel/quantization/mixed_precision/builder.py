"""Builds a model in any mix of integer, dynamic and float layers, from statistics gathered once."""

from dataclasses import dataclass, replace

from roundel.errors import OptionError
from roundel.evaluation.rewrite_record import RewriteRecord
from roundel.ir import DType, Model, Node
from roundel.quantization.dynamic.attention import find_attentions, with_int8_attention
from roundel.quantization.dynamic.quantizer import DynamicQuantizer
from roundel.quantization.editing import rebuilt
from roundel.quantization.floats import floats_in, is_constant
from roundel.quantization.mixed_precision.precisions import DYNAMIC, named_layers, usual_precision
from roundel.quantization.ptq.convert import ConvertedModel, apply
from roundel.quantization.ptq.quantizer import Quantizer
from roundel.quantization.scheme import Scheme


@dataclass(frozen=True)
class MixedBuilder:
    model: Model
    #: The scheme that was asked for. Those that are built may differ in their layers.
    scheme: Scheme
    #: There is none without data.
    static: Quantizer | None
    dynamic: DynamicQuantizer

    def dynamic_nodes(self, scheme: Scheme) -> list[Node]:
        named, usual = named_layers(self.model, scheme), usual_precision(scheme)
        return [node for node in self.dynamic.nodes if named.get(node, usual) == DYNAMIC]

    def build(self, scheme: Scheme) -> ConvertedModel:
        named, nodes = named_layers(self.model, scheme), self.dynamic_nodes(scheme)
        if scheme.to == "dynamic":
            tensors = (t for graph in self.model.graphs for t in floats_in(graph.tensors))
            converted = ConvertedModel(
                self.model, {}, {t: t for t in tensors if not is_constant(t)}, {}
            )
        else:
            converted = self._static(scheme)
        asked = {node for node, precision in named.items() if precision == DYNAMIC}
        softmaxes = (
            {found.softmax for found in find_attentions(self.model.main)} if asked else set()
        )
        if impossible := asked - {*nodes, *softmaxes}:
            raise OptionError(
                f"{min(impossible, key=str)} cannot be dynamic",
                remedy="name a dense layer, a convolution, an embedding or an attention's softmax",
            )
        if nodes:
            converted = self.dynamic.convert(converted, nodes)
        if names := {converted.tensors[node.outputs[0]].name for node in asked & softmaxes}:
            main, *others = converted.model.graphs
            graphs = [with_int8_attention(main, names), *others]
            converted = replace(converted, model=rebuilt(converted.model, graphs, {}))
        return self._with_record(converted) if nodes or names else converted

    def _with_record(self, converted: ConvertedModel) -> ConvertedModel:
        """Records the tensors that were added, so that `diff` seeks no match for them."""
        known = {tensor.name for tensor in converted.tensors.values()}
        nodes = converted.model.main.nodes
        added = {t.name for node in nodes for t in floats_in(node.outputs)} - known
        record = RewriteRecord.of(converted.model)
        record = replace(record, intermediates=record.intermediates | added)
        return replace(converted, model=record.stored_in(converted.model))

    def _static(self, scheme: Scheme) -> ConvertedModel:
        """Quantizes all but the dynamic layers, which stay float for now."""
        layers = tuple(
            replace(layer, weights=None) if layer.dtype is DType.FLOAT32 else layer
            for layer in scheme.layers
        )
        scheme = replace(scheme, layers=layers)
        return self.static.build(scheme) if self.static else apply(self.model, None, scheme)
