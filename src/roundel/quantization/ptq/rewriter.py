"""Rewrites one graph in the types of a plan, with QUANTIZE and DEQUANTIZE where they meet."""

from collections.abc import Sequence
from dataclasses import replace

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ops import declaration_of, make_node
from roundel.ops.core.value import int32s
from roundel.ops.nn.matmul import BatchMatMul
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.quantization.calibration.ranges import with_min_max
from roundel.quantization.editing import input_named, with_options
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.mixed_precision.precisions import FLOAT, Precision
from roundel.quantization.node_traits import is_weighted
from roundel.quantization.ptq.constants import QuantizedConstants
from roundel.quantization.ptq.conventions import (
    TFLITE,
    Convention,
    convention_for,
)
from roundel.quantization.ptq.lstm import integer_lstm
from roundel.quantization.ptq.plan import PrecisionPlan
from roundel.quantization.ptq.qparams import QParams, extremes
from roundel.quantization.ptq.scale_limits import scale_problem
from roundel.quantization.ptq.scale_propagation import ScalePropagation, shares_its_scale
from roundel.quantization.ptq.weights import Refine, WeightedLayer
from roundel.quantization.subgraphs.boundaries import Boundaries
from roundel.quantization.subgraphs.junctions import Junction

_F32 = DType.FLOAT32
_COMPACT_FROM_BYTES = 1024


class QuantizingRewriter:
    def __init__(
        self,
        plan: PrecisionPlan,
        input_types: Sequence[DType],
        output_types: Sequence[DType],
        refine: Refine,
        constants: QuantizedConstants,
        boundaries: Boundaries,
        index: int,
    ) -> None:
        """`index` is the graph's number in the model."""
        self._boundaries, self._index = boundaries, index
        self._plan, self._refine, self._constants = plan, refine, constants
        self._storage_types = dict(zip(plan.graph.inputs, input_types, strict=True))
        for node, precision in plan.precisions.items():
            self._storage_types |= dict.fromkeys(floats_in(node.outputs), precision.dtype)
        for node in filter(boundaries.junctions.results.__contains__, plan.graph.nodes):
            types = boundaries.types(boundaries.junctions.results[node])
            self._storage_types |= zip(node.outputs, types, strict=True)
        self._outputs = list(zip(plan.graph.outputs, output_types, strict=True))
        self._ranges = ScalePropagation(plan, self._storage_types, self._outputs)
        self._nodes: list[Node] = []
        self._converted: dict[tuple[Tensor, object], Tensor] = {}
        #: Each float tensor as its producer now writes it.
        self.tensors: dict[Tensor, Tensor] = {}
        self.layers: dict[Tensor, WeightedLayer] = {}
        #: The nodes that cannot have the scales that they were given, each with the reason.
        self.refused: dict[Node, str] = {}

    def graph(self) -> Graph:
        graph = self._plan.graph
        inputs = tuple(map(self._define, graph.inputs))
        for node in graph.nodes:
            precision = self._plan.precisions.get(node)
            if precision is None and node in self._boundaries.junctions.operands:
                passed = self._passed_on(node.operands, self._boundaries.junctions.operands[node])
                outputs = tuple(map(self._define, node.outputs))
                rewritten = replace(node, inputs=passed, outputs=outputs)
            elif precision is None:
                rewritten = node.rewired(self.tensors)
            elif precision == FLOAT:
                operands = tuple(t and self._use(t, _F32) for t in node.inputs)
                outputs = tuple(map(self._define, node.outputs))
                rewritten = replace(node, inputs=operands, outputs=outputs)
            else:
                rewritten = self._quantized(node, precision)
                convention = convention_for(precision.dtype, self._plan.scheme)
                if problem := scale_problem(rewritten, node, convention):
                    self.refused[node] = f"in {precision.dtype}, {problem}"
            self._nodes.append(rewritten)
        if junctions := self._boundaries.junctions.outputs.get(self._index):
            outputs = self._passed_on(graph.outputs, junctions)
        else:
            outputs = tuple(self._use(*slot) for slot in self._outputs)
        graph = replace(graph, inputs=inputs, outputs=outputs, nodes=tuple(self._nodes))
        scheme = self._plan.scheme
        keeps_names = scheme.follows_tflite or scheme.dtype is DType.INT8
        return self._with_output_names(graph) if keeps_names else graph

    def _passed_on(
        self, tensors: Sequence[Tensor], junctions: Sequence[Junction | None]
    ) -> tuple[Tensor, ...]:
        pairs = zip(tensors, map(self._boundaries.stored_as, junctions), strict=True)
        return tuple(self._compact(self._use(tensor, *stored)) for tensor, stored in pairs)

    def _compact(self, tensor: Tensor) -> Tensor:
        """Broadcasts one element in place of a large uniform constant, such as an empty stack."""
        values = tensor.value if is_constant(tensor) and tensor.is_quantized else None
        if values is None or values.nbytes < _COMPACT_FROM_BYTES or values.min() != values.max():
            return tensor
        fresh, result = self._constants.names.fresh, replace(tensor, data=None)
        element = Tensor.constant(fresh("element"), values.flat[:1], tensor.quantization)
        shape = Tensor.constant(fresh("shape"), int32s(values.shape))
        self._nodes.append(make_node("BROADCAST_TO", [element, shape], result))
        return result

    def _with_output_names(self, graph: Graph) -> Graph:
        """ONE names an output after its conversion. In int8 the interface keeps its names."""
        renamed: dict[Tensor, Tensor] = {}
        for old, new in dict(zip(self._plan.graph.outputs, graph.outputs, strict=True)).items():
            inner = self.tensors.get(old, new)
            if inner is not new and inner not in (*graph.inputs, *graph.outputs):
                name = self._constants.names.fresh(f"{old.name}_{inner.dtype}")
                renamed |= {inner: replace(inner, name=name), new: replace(new, name=old.name)}
                self.tensors[old] = renamed[inner]
        return graph.rewired(renamed) if renamed else graph

    def _with_qparams(self, tensor: Tensor, name: str, qparams: QParams | None) -> Tensor:
        keeps_range = self._plan.scheme.save_min_max and tensor in self._plan.ranges
        if qparams is None:
            is_plain = tensor.quantization is None or keeps_range
            if is_plain and name == tensor.name:
                return tensor
            return replace(tensor, name=name, quantization=None)
        quantization = qparams.quantization()
        if keeps_range:
            quantization = with_min_max(quantization, self._ranges[tensor, qparams.dtype][:2])
        return replace(tensor, name=name, dtype=qparams.dtype, quantization=quantization)

    def _define(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is not _F32 or tensor.is_variable:
            return tensor
        dtype = self._storage_types[tensor]
        qparams = None if dtype is _F32 else self._ranges.qparams(tensor, dtype)
        self.tensors[tensor] = stored = self._with_qparams(tensor, tensor.name, qparams)
        self._converted[tensor, qparams and qparams.key] = stored
        return stored

    def _use(self, tensor: Tensor, dtype: DType, qparams: QParams | None = None) -> Tensor:
        """Returns the tensor in a type, converted if need be, by default with its usual qparams."""
        if tensor.dtype is not _F32 or (dtype is _F32 and tensor not in self.tensors):
            return tensor
        qparams = None if dtype is _F32 else qparams or self._ranges.qparams(tensor, dtype)
        if qparams and is_constant(tensor):
            return self._constants.quantize(tensor, qparams)
        if (key := (tensor, qparams and qparams.key)) not in self._converted:
            op = "QUANTIZE" if qparams else "DEQUANTIZE"
            name = self._constants.names.fresh(f"{tensor.name}_{op.title()}")
            self._converted[key] = self._with_qparams(tensor, name, qparams)
            self._nodes.append(make_node(op, [self.tensors[tensor]], self._converted[key]))
        return self._converted[key]

    def _quantized(self, node: Node, precision: Precision) -> Node:
        dtype, scheme = precision.dtype, self._plan.scheme
        outputs = tuple(map(self._define, node.outputs))
        if (node.op == SequenceLstm.name or is_weighted(node)) and (
            source := input_named(node, "x")
        ):
            x = self._use(source, dtype)
            if node.op == SequenceLstm.name:
                return integer_lstm(node, x, outputs[0], self._constants)
            layer, adjustment = self._refine(WeightedLayer(node, x, outputs[0], precision, scheme))
            self.layers[node.outputs[0]] = layer
            return layer.quantized(adjustment, self._constants)
        convention = convention_for(dtype, scheme)
        inputs = tuple(
            tensor and self._operand(node, number, tensor, precision, convention)
            for number, tensor in enumerate(node.inputs)
        )
        node = replace(node, inputs=inputs, outputs=outputs)
        # With this option LiteRT has other arithmetic for scales that are all powers of two.
        return with_options(node, pot_scale_int16=False) if dtype is DType.INT16 else node

    def _operand(
        self, node: Node, number: int, tensor: Tensor, precision: Precision, convention: Convention
    ) -> Tensor:
        dtype = precision.dtype
        if tensor.dtype is not _F32:
            return tensor
        if shares_its_scale(node, convention) and (
            is_constant(tensor) or convention.joins_share_scale
        ):
            return self._use(tensor, dtype, self._ranges.qparams(node.outputs[0], dtype))
        if not is_constant(tensor) or not number:
            return self._use(tensor, dtype)
        is_a_vector = tensor.rank and tensor.size == tensor.shape[-1]
        as_scales = convention is not TFLITE and declaration_of(node).has_channel_constants
        if as_scales and precision.per_channel and is_a_vector:
            return self._constants.as_scales(tensor, dtype)
        if node.op == BatchMatMul.name and convention is TFLITE:
            least = convention.least_scale[dtype]
            qparams = QParams.symmetric(dtype, *extremes(value_of(tensor)), least)
            return self._use(tensor, dtype, qparams)
        return self._use(tensor, dtype)
