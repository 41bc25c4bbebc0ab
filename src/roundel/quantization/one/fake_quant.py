"""Fake-quantizes a model: it becomes float, but rounds wherever the quantized one does."""

from dataclasses import replace

import numpy as np

from roundel.errors import UnsupportedError, located
from roundel.ir import Array, DType, Graph, Model, Node, Tensor
from roundel.ops import Operator, declaration_of, make_node
from roundel.ops.core.checks import expect, has_scale
from roundel.ops.core.inference import check_model
from roundel.ops.math.conversion import Cast, Dequantize, Quantize, needs_rescaling
from roundel.ops.nn.weighted import WeightedSum
from roundel.ops.recurrent.sequence import Recurrent
from roundel.ops.recurrent.svdf import Svdf
from roundel.quantization.editing import NameAllocator, rebuilt, with_options
from roundel.quantization.floats import is_constant, value_of, with_float_constants
from roundel.quantization.node_traits import copies_values

_F32 = DType.FLOAT32


def fake_quantize(model: Model) -> Model:
    """Constants are dequantized, and QUANTIZE and DEQUANTIZE follow each quantized activation."""
    plain = with_float_constants(model)
    names = NameAllocator(tensor.name for tensor in plain.all_tensors)
    if plain is model and not any(has_scale(t) for t in model.all_tensors):
        raise UnsupportedError("the model is not quantized", remedy="quantize it first")
    rewriters = [_FakeQuantizer(names) for _ in plain.graphs]
    graphs = [
        rewriter.graph(graph) for rewriter, graph in zip(rewriters, plain.graphs, strict=True)
    ]
    result = rebuilt(plain, graphs, {old: new for f in rewriters for old, new in f.real.items()})
    check_model(result)
    return result


def _as_float(tensor: Tensor, name: str) -> Tensor:
    return replace(tensor, name=name, dtype=_F32, quantization=None)


def _real_values(tensor: Tensor) -> Array:
    stored, given = value_of(replace(tensor, is_variable=False)), tensor.quantization
    assert given is not None
    axis = 0 if tensor.rank == 1 else given.axis
    counts = {1, *stored.shape[axis:][:1]}
    expect(
        counts.issuperset((given.scales.size, given.zero_points.size or 1)),
        f"the scales and zero points of tensor {tensor} do not fit its axis {axis}",
    )
    return given.real(stored)


class _FakeQuantizer:
    def __init__(self, names: NameAllocator) -> None:
        self._names = names
        self._nodes: list[Node] = []
        #: What the readers of each quantized tensor read in its place.
        self.real: dict[Tensor, Tensor] = {}

    def graph(self, graph: Graph) -> Graph:
        inputs = tuple(_as_float(t, t.name) if has_scale(t) else t for t in graph.inputs)
        for stored, given in zip(graph.inputs, inputs, strict=True):
            if given is not stored:
                self._round(given, stored)
        for node in graph.nodes:
            with located(node):
                self._add(node)
        outputs = tuple(map(self._read, graph.outputs))
        return replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(self._nodes))

    def _quantize(self, real: Tensor, like: Tensor) -> Tensor:
        name = self._names.fresh(f"{like.name}_FQ_Quantize")
        stored = replace(like, name=name, is_variable=False, data=None)
        self._nodes.append(make_node("QUANTIZE", [real], stored))
        return stored

    def _dequantize(self, stored: Tensor, original: Tensor) -> None:
        name = self._names.fresh(f"{original.name}_FQ_Dequantize")
        self.real[original] = _as_float(stored, name)
        self._nodes.append(make_node("DEQUANTIZE", [stored], self.real[original]))

    def _round(self, real: Tensor, original: Tensor) -> None:
        self._dequantize(self._quantize(real, original), original)

    def _read(self, tensor: Tensor, *, any_integer: bool = False) -> Tensor:
        is_scaled = has_scale(tensor.decoded) or (any_integer and tensor.is_quantized)
        if tensor not in self.real and is_scaled and tensor.dtype is not _F32:
            self.real[tensor] = _as_float(tensor, tensor.name)
            if tensor.data is not None:
                values = Tensor.constant(tensor.name, _real_values(tensor))
                self.real[tensor] = replace(values, is_variable=tensor.is_variable)
        return self.real.get(tensor, tensor)

    def _add(self, node: Node) -> None:
        declaration = declaration_of(node)
        if node.op == Dequantize.name and has_scale(node.operands[0]):
            self.real[node.outputs[0]] = self._read(node.operands[0])
        elif node.op == Quantize.name and has_scale(node.outputs[0]):
            self._nodes.append(replace(node, inputs=(self._read(node.operands[0]),)))
            self._dequantize(node.outputs[0], node.outputs[0])
        elif node.op == Cast.name or declaration is Operator:
            self._add_on_stored_values(node)
        else:
            self._add_in_float(node, declaration)

    def _add_on_stored_values(self, node: Node) -> None:
        stored = {
            tensor: self._quantize(self._read(tensor), tensor)
            for tensor in dict.fromkeys(node.operands)
            if has_scale(tensor) and not is_constant(tensor)
        }
        floats = {t: self._read(t) for t in node.operands if t.dtype is _F32}
        self._nodes.append(node.rewired(stored | floats))
        for tensor in filter(has_scale, node.outputs):
            self._dequantize(tensor, tensor)

    def _add_in_float(self, node: Node, declaration: type[Operator]) -> None:
        is_integer = any(map(has_scale, node.outputs))
        # These have constants of 32 bits or more, or whose scales may all be zero.
        has_weights = (
            issubclass(declaration, WeightedSum | Recurrent | Svdf)
            or declaration.has_channel_constants
        )
        own = self._layer_constants(node, declaration) if is_integer else {}
        inputs = tuple(
            t and (own.get(t) or self._read(t, any_integer=is_integer and has_weights))
            for t in node.inputs
        )
        outputs = tuple(
            self._read(t) if t.is_variable else _as_float(t, t.name) if has_scale(t) else t
            for t in node.outputs
        )
        changed = replace(node, inputs=inputs, outputs=outputs, intermediates=())
        self._nodes.append(with_options(changed, weights_format=0))
        sources = list(filter(has_scale, node.operands))
        for old, new in zip(node.outputs, outputs, strict=True):
            if old is new or old.is_variable:
                continue
            if copies_values(node) and sources and not needs_rescaling(sources[0], old):
                self.real[old] = new
            else:
                self._round(new, old)

    def _layer_constants(self, node: Node, declaration: type[Operator]) -> dict[Tensor, Tensor]:
        """A layer goes by its own axis of scales, and by the scale of its sums for the bias."""
        if not issubclass(declaration, WeightedSum):
            return {}
        layer = declaration(node.rewired({t: t.decoded for t in node.operands}))
        x, weights, bias = layer.operands
        stored = {tensor.decoded: tensor for tensor in node.operands}
        values = {}
        if is_constant(weights):
            centred = layer.plain_weights(value_of(weights))
            values[stored[weights]] = centred * layer.along_channels(weights.scales)
        if bias is not None and is_constant(bias):
            values[stored[bias]] = value_of(bias) * (x.scale * weights.scales.astype(np.float64))
        return {t: Tensor.constant(t.name, real.astype(np.float32)) for t, real in values.items()}
