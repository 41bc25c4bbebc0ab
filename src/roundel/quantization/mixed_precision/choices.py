"""Lists the precisions that each node may take, with the estimated time and error of each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from roundel.analysis.macs import count_macs
from roundel.ir import DType, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ir.dims import size_hint
from roundel.ops import declaration_of
from roundel.ops.nn.convolution import Conv2D, DepthwiseConv2D
from roundel.ops.tensor.creation import ShapeQuery
from roundel.quantization.dynamic.attention import find_attentions
from roundel.quantization.dynamic.quantizer import can_be_dynamic
from roundel.quantization.dynamic.tables import looks_up_embeddings
from roundel.quantization.dynamic.transforms import GPTQ_GAIN
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.mixed_precision import timing
from roundel.quantization.mixed_precision.builder import MixedBuilder
from roundel.quantization.mixed_precision.frontier import Assignment, Edge, Vertex
from roundel.quantization.mixed_precision.precisions import (
    DYNAMIC,
    FLOAT,
    Precision,
    named_layers,
    usual_precision,
)
from roundel.quantization.mixed_precision.sensitivity import Sensitivities
from roundel.quantization.node_traits import copies_values, has_hybrid_form, is_weighted
from roundel.quantization.ptq.convert import ConvertedModel
from roundel.quantization.ptq.plan import BETWEEN_FLOATS
from roundel.quantization.scheme import LayerOverride, Scheme
from roundel.quantization.subgraphs.junctions import nodes_under

_F32 = DType.FLOAT32
#: The squared relative error of a vector in int8, with a scale of its own.
_ROW_NOISE = 7e-5
#: The share of an attention's products that int8 saves.
_ATTENTION_SAVING = 0.6
#: Nothing is known of the roundings inside a loop. They count as this many of its result's.
_ROUNDINGS_IN_A_LOOP = 16
#: A device without floating point needs integer inputs and outputs, so a float one counts as this
#: share of the whole time.
_FLOAT_INTERFACE = 0.2
#: An error under this share of the budget is not why a layer was widened.
_NEGLIGIBLE = 0.05
_COLUMNS_TO_ROUND = 64


class _Port(NamedTuple):
    tensor: Tensor
    is_output: bool
    position: int


class Choices:
    """One vertex for each input, node and output of the main graph that has real values."""

    def __init__(
        self,
        builder: MixedBuilder,
        plain: ConvertedModel,
        costs: Sensitivities,
        precisions: Sequence[Precision],
        left_float: Mapping[DType, Mapping[Node, str]],
        signature_error: float,
    ) -> None:
        """`plain` is the model in the scheme's own type, with that error in other signatures."""
        self._builder, self._plain, self._costs = builder, plain, costs
        self._precisions, self._left_float = precisions, left_float
        self._scheme, self._graph = builder.scheme, builder.model.main
        self._named = named_layers(builder.model, builder.scheme)
        self._use_def = UseDef.of(self._graph)
        self._is_mixed = any(self._storage(precision) is not _F32 for precision in precisions)
        # Strict arithmetic fuses no attention, so int8 would gain it nothing.
        attentions = (
            [] if self._is_mixed or DYNAMIC not in precisions else find_attentions(self._graph)
        )
        self._attentions = {attention.softmax: attention for attention in attentions}
        self._can_be_dynamic = {*builder.dynamic.nodes, *self._attentions}
        shapes = [costs.shapes.get(tensor, tensor.shape) for tensor in self._graph.inputs]
        self._macs = count_macs(builder.model, shapes).by_node
        self._options = dict(self._all_options())
        self._numbers = {
            tensor: number
            for number, item in enumerate(self._options)
            for tensor in (item.outputs if isinstance(item, Node) else [item.tensor])
            if isinstance(item, Node) or not item.is_output
        }
        self._stored = [list(map(self._storage, own)) for own in self._options.values()]
        self.vertices = [self._vertex(item, own) for item, own in self._options.items()]
        if FLOAT not in precisions:
            self._prefer_integer_interface()
        entries = [builder.model.graphs[index] for index in builder.model.entry_points[1:]]
        self._other_signatures = [
            inner
            for node in (node for graph in entries for node in graph.nodes)
            for inner in (node, *nodes_under(builder.model, node))
        ]
        if self._other_signatures:
            self.vertices.append(self._signatures_vertex(signature_error))

    def _signatures_vertex(self, measured: float) -> Vertex:
        """No gradient reaches the other signatures, so they are one region, judged as measured."""
        whole_time = sum(vertex.times.min() for vertex in self.vertices)
        usual, work = usual_precision(self._scheme), timing.Work(whole_time, 0, 0, 0)
        times = [
            timing.estimated_time(work, p, is_hybrid=p != FLOAT and self._storage(p) is _F32)
            for p in self._precisions
        ]
        known = {FLOAT: 0, usual: measured**2}
        errors = [known.get(p, min(_ROW_NOISE, measured**2 / 2)) for p in self._precisions]
        return Vertex(np.array(times), np.array(errors), ())

    def _all_options(self) -> Iterator[tuple[Node | _Port, list[Precision]]]:
        converted, scheme = self._plain.model.main, self._scheme
        computed = {precision.dtype for precision in self._precisions}

        def ports(is_output: bool) -> Iterator[tuple[_Port, list[Precision]]]:
            own = self._graph.outputs if is_output else self._graph.inputs
            stored = converted.outputs if is_output else converted.inputs
            is_free = scheme.is_automatic and not (
                scheme.output_type if is_output else scheme.input_type
            )
            for index, (tensor, usual) in enumerate(zip(own, stored, strict=True)):
                if tensor.dtype is _F32:
                    offered = [t for t in (usual.dtype, _F32) if t is _F32 or t in computed]
                    types = dict.fromkeys(offered if is_free else [usual.dtype])
                    yield _Port(tensor, is_output, index), list(map(Precision, types))

        yield from ports(is_output=False)
        for node in self._graph.nodes:
            is_query = issubclass(declaration_of(node), ShapeQuery)
            if node.outputs and not is_query and floats_in((*node.operands, *node.outputs)):
                allowed = [p for p in self._precisions if self._allows(node, p)]
                yield node, [self._named[node]] if node in self._named else allowed or [FLOAT]
        yield from ports(is_output=True)

    def _allows(self, node: Node, precision: Precision) -> bool:
        if precision == FLOAT:
            return True
        if precision == DYNAMIC:
            inner = nodes_under(self._builder.model, node)
            return not self._can_be_dynamic.isdisjoint([node, *inner])
        if self._scheme.weights_only:
            nodes = [node, *nodes_under(self._builder.model, node)]
            has_weights = any(has_hybrid_form(n) and is_weighted(n) for n in nodes)
            return has_weights and node not in self._plain.left_float
        return self._has_form(node, precision.dtype)

    def _has_form(self, node: Node, dtype: DType) -> bool:
        """A node that is float only for its neighbours' sake may change with them."""
        return self._left_float.get(dtype, {}).get(node, BETWEEN_FLOATS) == BETWEEN_FLOATS

    def _storage(self, precision: Precision) -> DType:
        return _F32 if self._scheme.weights_only else precision.dtype

    def _size(self, tensor: Tensor) -> int:
        shape = self._costs.shapes.get(tensor)
        return size_hint(tensor.size) if shape is None else prod(shape)

    def _rounding(self, tensor: Tensor, dtype: DType) -> float:
        return self._costs.tensors.get((tensor, dtype), 0)

    def _vertex(self, item: Node | _Port, options: list[Precision]) -> Vertex:
        types = list(map(self._storage, options))
        if isinstance(item, Node):
            work, read = self._work(item), floats_in(item.operands)
            times = [self._time(item, work, precision) for precision in options]
            errors = [self._error(item, precision) for precision in options]
        else:
            times, read = [0.0] * len(options), [item.tensor] if item.is_output else []
            errors = [0 if item.is_output else self._rounding(item.tensor, t) for t in types]
        edges = [self._edge(t, types) for t in dict.fromkeys(read) if t in self._numbers]
        return Vertex(np.array(times), np.array(errors), edges)

    def _edge(self, tensor: Tensor, read_as: Sequence[DType]) -> Edge:
        """A tensor's readers share its conversion, and the error of that."""
        source = self._numbers[tensor]
        share = 1 / max(len(self._use_def.consumers(tensor)), 1)
        times, errors = np.zeros((2, len(self._stored[source]), len(read_as)))
        for row, written in enumerate(self._stored[source]):
            for column, read in enumerate(read_as):
                if read is not written:
                    times[row, column] = share * timing.CONVERSION * self._size(tensor)
                if read.numpy.itemsize < written.numpy.itemsize:
                    errors[row, column] = share * self._rounding(tensor, read)
        return Edge(source, times, errors)

    def _work(self, node: Node) -> timing.Work:
        inner = nodes_under(self._builder.model, node)
        constants = (t for n in (node, *inner) for t in floats_in(n.operands) if is_constant(t))
        return timing.Work(
            size_hint(self._macs.get(node.outputs[0]) or 0),
            self._size(node.operands[0]) if node.operands else 0,
            0 if node.op == "RESHAPE" else sum(map(self._size, node.outputs)),
            sum(self._size(tensor) for tensor in constants if tensor.rank > 1),
            node.op == DepthwiseConv2D.name,
            node.op == Conv2D.name and node.operands[1].shape[1:3] != (1, 1),
        )

    def _time(self, node: Node, work: timing.Work, precision: Precision) -> float:
        if precision == DYNAMIC and (attention := self._attentions.get(node)):
            products = self._work(attention.scores).macs + self._work(attention.mix).macs
            return self._time(node, work, FLOAT) - _ATTENTION_SAVING * products
        is_hybrid = precision != FLOAT and self._storage(precision) is _F32
        time = timing.estimated_time(work, precision, is_hybrid=is_hybrid)
        return time * timing.STRICT_SLOWDOWN if self._is_mixed and precision.dtype is _F32 else time

    def _error(self, node: Node, precision: Precision) -> float:
        if precision == FLOAT:
            return 0
        if precision == DYNAMIC and (attention := self._attentions.get(node)):
            operands = (*attention.scores.operands, attention.mix.operands[1])
            return _ROW_NOISE * sum(self._costs.relative[tensor] for tensor in operands)
        if precision == DYNAMIC and looks_up_embeddings(node):
            return _ROW_NOISE * self._costs.relative[node.outputs[0]]
        if declaration_of(node).subgraph_options:
            # The weights and the values inside are rounded too, however the results are stored.
            inside = _ROW_NOISE * sum(self._costs.relative[tensor] for tensor in node.outputs)
            stored = sum(self._rounding(t, self._storage(precision)) for t in node.outputs)
            return _ROUNDINGS_IN_A_LOOP * stored + inside
        rounded = [t for t in node.operands if is_constant(t)]
        if not copies_values(node) or rounded[:1] == [node.operands[0]]:
            rounded += node.outputs
        error = sum(self._rounding(tensor, self._storage(precision)) for tensor in rounded)
        return error + self._layer_error(node, precision)

    def _layer_error(self, node: Node, precision: Precision) -> float:
        """Returns the cost of rounding a layer's weights, and of a hybrid one's input."""
        layer = self._costs.layers.get(node)
        if layer is None or not is_constant(node.operands[1]):
            return 0
        variances = self._builder.dynamic.error_variances(node) if precision == DYNAMIC else None
        if variances is None:
            axis = declaration_of(node).weight_channel_axis or 0
            filters = np.moveaxis(value_of(node.operands[1]), axis, 0)
            filters = filters.reshape(len(filters), -1)
            limit = 7 if DType.INT4 in (precision.dtype, precision.weights) else 127
            peaks = np.abs(filters).max(axis=1 if precision.per_channel else None, keepdims=True)
            steps = np.maximum(peaks / limit, np.finfo(np.float32).tiny)
            few = filters[:, :: filters.shape[1] // _COLUMNS_TO_ROUND | 1]
            squares = np.square(np.rint(few / steps) * steps - few).mean(axis=1, dtype=np.float64)
            variances = GPTQ_GAIN * squares * filters.shape[1] * layer.input_variance
            if self._storage(precision) is _F32:
                variances = variances + layer.input_rounding * np.square(filters).sum(axis=1)
        return float((layer.channel_costs * variances).sum())

    def _prefer_integer_interface(self) -> None:
        whole_time = sum(vertex.times.min() for vertex in self.vertices)
        for item, vertex in zip(self._options, self.vertices, strict=True):
            if isinstance(item, _Port):
                vertex.times[1:] += _FLOAT_INTERFACE * whole_time

    def _chosen(self, assignment: Assignment) -> dict[Node | _Port, Precision]:
        pairs = zip(self._options.items(), assignment.options, strict=False)
        return {item: options[index] for (item, options), index in pairs}

    def _by_node(self, assignment: Assignment) -> dict[Node, Precision]:
        """Returns the precisions of the nodes of all graphs, but for those that the user named."""
        chosen = {n: p for n, p in self._chosen(assignment).items() if isinstance(n, Node)}
        regions = [(nodes_under(self._builder.model, node), p) for node, p in chosen.items()]
        if self._other_signatures:
            regions.append((self._other_signatures, self._precisions[assignment.options[-1]]))
        for nodes, precision in regions:
            for node in nodes:
                if node.outputs and floats_in((*node.operands, *node.outputs)):
                    chosen.setdefault(node, precision)
        return {
            node: FLOAT if precision == DYNAMIC and node not in self._can_be_dynamic else precision
            for node, precision in chosen.items()
            if node not in self._named
        }

    def scheme(self, assignment: Assignment) -> Scheme:
        """Returns the scheme that gives each node its assigned precision."""
        chosen, scheme = self._chosen(assignment), self._scheme
        if scheme.is_automatic and all(p.dtype is _F32 for p in chosen.values()):
            scheme = Scheme("dynamic")
        usual, outputs = usual_precision(scheme), defaultdict[Precision, list[Tensor]](list)
        for node, precision in self._by_node(assignment).items():
            if scheme.to == "dynamic":
                needs_override = precision != (usual if can_be_dynamic(node) else FLOAT)
            elif scheme.weights_only:
                needs_override = precision != usual and self._allows(node, usual)
            else:
                # A node that no integer type suits stays float by itself, and says why.
                is_forced = precision == FLOAT and not self._has_form(node, usual.dtype)
                needs_override = precision != usual and not is_forced
            if needs_override:
                outputs[precision].append(node.outputs[0])
        layers = [
            LayerOverride(tuple(dict.fromkeys(tensors)), p.dtype, weights=p.weights)
            for p, tensors in outputs.items()
        ]
        scheme = replace(scheme, layers=(*scheme.layers, *layers))
        if not scheme.is_automatic:
            return scheme
        inputs, results = (
            [t.dtype for t in side] for side in (self._graph.inputs, self._graph.outputs)
        )
        for port, precision in chosen.items():
            if isinstance(port, _Port):
                (results if port.is_output else inputs)[port.position] = precision.dtype
        return replace(scheme, input_type=tuple(inputs), output_type=tuple(results))

    def reasons(self, assignment: Assignment, budget: float) -> dict[Node, str]:
        """Says why each node has another type than the scheme's own."""
        usual, found = usual_precision(self._scheme), {}
        for node, precision in self._chosen(assignment).items():
            if not isinstance(node, Node) or precision == usual or node in self._named:
                continue
            if node in self._attentions and precision == DYNAMIC:
                found[node] = "attention in int8 fits the budget"
                continue
            inputs = (self._rounding(t, usual.dtype) for t in node.operands if t in self._numbers)
            error = sqrt(self._error(node, usual) + sum(inputs))
            if error < _NEGLIGIBLE * budget:
                found[node] = "conversions around it would gain too little"
            else:
                size = "over 100%" if error > 1 else f"about {100 * error:.2g}%"
                found[node] = f"{self._scheme.to} would add too much error: {size}"
        return found
