"""Measures what each rounding in a quantized model costs alone.

One float model is compiled in which each rounding has a switch, so a measurement is only a run.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from operator import add

import numpy as np

from roundel.data import Dataset, Sample
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, DType, Model, Node, Tensor
from roundel.ops import make_node
from roundel.ops.nn.pooling import MaxPool2D
from roundel.progress import Progress
from roundel.quantization.editing import input_named, with_inputs
from roundel.quantization.floats import floats_in
from roundel.quantization.node_traits import copies_values
from roundel.quantization.ptq.convert import ConvertedModel
from roundel.quantization.ptq.weights import Adjustment, WeightedLayer

#: These round nothing anew, so their outputs belong with their inputs.


@dataclass(eq=False)
class ErrorSource:
    """A rounding: of a layer's weights, or of an activation and what it is moved into."""

    #: The rounding disappears only if all of these are widened.
    nodes: list[Node]
    #: The activations that are rounded. There are none for weights.
    tensors: list[Tensor] = field(default_factory=list)


def sensitivities(
    model: Model,
    quantized: ConvertedModel,
    adjustments: Mapping[Tensor, Adjustment],
    data: Dataset,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> dict[ErrorSource, float]:
    """Returns the squared relative error of the outputs for each rounding. These roughly add up."""
    switched_graph = _SwitchedGraph(quantized, adjustments)
    graph = model.main
    for tensor in graph.inputs:
        switched_graph.round_activation(tensor, [])
    for node in graph.nodes:
        switched_graph.add(node)
    outputs = tuple(switched_graph.switched.get(tensor, tensor) for tensor in graph.outputs)
    inputs = (*graph.inputs, *switched_graph.switches.values())
    main = replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(switched_graph.nodes))
    job = _SensitivityJob(
        ActivationProbe(Model((main, *model.graphs[1:]))), len(switched_graph.switches)
    )
    energy, *noises = map_merge(job, add, data, executor, progress, chunk_size=2)
    relative_errors = (np.nansum(noise / np.where(energy > 0, energy, 1)) for noise in noises)
    return dict(zip(switched_graph.switches, map(float, relative_errors), strict=True))


class _SwitchedGraph:
    def __init__(self, quantized: ConvertedModel, adjustments: Mapping[Tensor, Adjustment]) -> None:
        self._quantized, self._adjustments = quantized, adjustments
        self._sources: dict[Tensor, ErrorSource] = {}
        self.nodes: list[Node] = []
        self.switches: dict[ErrorSource, Tensor] = {}
        self.switched: dict[Tensor, Tensor] = {}

    def add(self, node: Node) -> None:
        read = [self._sources[t] for t in dict.fromkeys(node.operands) if t in self._sources]
        for source in read:
            source.nodes.append(node)
        copy = node.rewired(self.switched)
        if node.outputs and (layer := self._quantized.layers.get(node.outputs[0])):
            copy = self._round_weights(copy, layer, ErrorSource([node]))
        self.nodes.append(copy)
        for tensor in floats_in(node.outputs):
            if (copies_values(node) or node.op == MaxPool2D.name) and read:
                self._sources[tensor] = read[0]
                read[0].tensors.append(tensor)
            else:
                self.round_activation(tensor, [node])

    def round_activation(self, tensor: Tensor, producers: list[Node]) -> None:
        stored = self._quantized.tensors.get(tensor)
        if stored is None or not stored.is_quantized or stored.is_variable:
            return
        source = self._sources[tensor] = ErrorSource(producers, [tensor])
        stored, restored = replace(stored), replace(tensor)
        self.nodes.append(make_node("QUANTIZE", [tensor], stored))
        self.nodes.append(make_node("DEQUANTIZE", [stored], restored))
        self.switched[tensor] = self._select(source, restored, tensor)

    def _round_weights(self, node: Node, layer: WeightedLayer, source: ErrorSource) -> Node:
        stored, bias = self._adjustments.get(node.outputs[0], Adjustment())
        stored = layer.qparams.round(layer.weights) if stored is None else stored
        for name, value in (("weights", layer.qparams.real(stored)), ("bias", bias)):
            if value is not None and (exact := input_named(node, name)):
                rounded = Tensor.constant(exact.name, value.reshape(exact.static_shape))
                node = with_inputs(node, **{name: self._select(source, rounded, exact)})
        return node

    def _select(self, source: ErrorSource, rounded: Tensor, exact: Tensor) -> Tensor:
        switch = Tensor(f"switch {len(self.switches)}", DType.BOOL, ())
        chosen = Tensor(exact.name, DType.FLOAT32, exact.shape)
        operands = [self.switches.setdefault(source, switch), rounded, exact]
        self.nodes.append(make_node("SELECT_V2", operands, chosen))
        return chosen


@dataclass(frozen=True)
class _SensitivityJob:
    """Gives a column for each output: its energy, then that of its error for each switch."""

    probe: ActivationProbe
    switches: int

    def __call__(self, samples: Sequence[Sample]) -> Array:
        totals = np.zeros((self.switches + 1, len(self.probe.tensors)))
        for sample in samples:
            exact = self._run(sample, None)
            totals[0] += [np.square(output).sum() for output in exact]
            for switch in range(self.switches):
                for index, (a, b) in enumerate(zip(exact, self._run(sample, switch), strict=True)):
                    totals[switch + 1, index] += np.square(a - b if a.shape == b.shape else a).sum()
        return totals

    def _run(self, sample: Sample, on: int | None) -> list[Array]:
        switches = (np.array(number == on) for number in range(self.switches))
        outputs = self.probe.run(sample._replace(arrays=(*sample.arrays, *switches)))
        return [np.asarray(a if a.dtype.kind in "biuf" else 0, np.float64) for a in outputs]
