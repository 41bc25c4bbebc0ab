"""Decides the type that each node computes in, and says why one must stay float."""

from collections.abc import Iterator, Mapping

import numpy as np

from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import declaration_of
from roundel.ops.math.elementwise import Mul
from roundel.ops.recurrent.lstm import SequenceLstm
from roundel.ops.tensor.creation import ShapeQuery
from roundel.ops.tensor.pad import PadV2
from roundel.ops.tensor.space_to_depth import SpaceToBatch
from roundel.quantization.calibration.ranges import HUGE, Range, Ranges, is_usable
from roundel.quantization.editing import input_named
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.mixed_precision.precisions import FLOAT, Precision, usual_precision
from roundel.quantization.node_traits import (
    carries_masks,
    copies_values,
    is_weighted,
    softmax_scores,
)
from roundel.quantization.ptq import lstm
from roundel.quantization.ptq.conventions import (
    TFLITE,
    convention_for,
)
from roundel.quantization.ptq.float_regions import FloatRegions
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.cells import LITERT_INT16, Cells

_F32 = DType.FLOAT32
BETWEEN_FLOATS = "it only moves values between float layers"
#: On the way to a SOFTMAX, this much is a mask: beside it, the true scores would share a step.
_MASKING = 1000.0
_MASKED = "a mask makes its range too wide for integers"


def pads_with_lowest(node: Node) -> bool:
    """Whether it pads with -inf. That serves a MAX_POOL_2D, so the least stored value will do."""
    value = input_named(node, "value") if node.op == PadV2.name else None
    return bool(value and is_constant(value) and (value_of(value) < -HUGE).all())


def _without_padding(graph: Graph, ranges: Ranges) -> Ranges:
    """Gives a tensor that has been padded with -inf the range that it had before."""
    carried: dict[Tensor, Range] = {}
    for node in graph.nodes:
        source = next(iter(floats_in(node.operands)), None)
        if source and source in ranges and pads_with_lowest(node):
            carried[node.outputs[0]] = carried.get(source, ranges[source])
        elif source and source in carried and copies_values(node):
            carried |= dict.fromkeys(node.outputs, carried[source])
    return {**ranges, **carried} if carried else ranges


def weights_obstacle(node: Node) -> str | None:
    """Returns why the weights of a convolution or FULLY_CONNECTED cannot be quantized, if so."""
    for name in ("weights", "bias"):
        if (tensor := input_named(node, name)) is None:
            continue
        if not is_constant(tensor):
            return f"it is given its {name} at run time"
        if tensor.dtype is not _F32 or not (np.abs(value_of(tensor)) < HUGE).all():
            return _fits_no_scale(tensor)
    return None


def _fits_no_scale(tensor: Tensor) -> str:
    return f"tensor {tensor.name!r} holds NaN, or a value too large for any scale"


class PrecisionPlan:
    """The precision of each of a graph's nodes that touches floats."""

    def __init__(
        self,
        graph: Graph,
        ranges: Ranges,
        scheme: Scheme,
        overrides: Mapping[Node, Precision],
        refused: Mapping[Node, str],
        trained_qparams: Mapping[Tensor, QParams],
        cells: Cells,
    ) -> None:
        """`refused` holds the nodes that an earlier plan gave scales that they cannot have."""
        self.use_def = UseDef.of(graph)
        self.graph, self.scheme, self.trained_qparams = graph, scheme, trained_qparams
        self._cells = cells
        self.ranges = _without_padding(graph, ranges)
        self.precisions: dict[Node, Precision] = {}
        #: Why each node is float that was not asked to be.
        self.reasons: dict[Node, str] = {}
        self._masks, self._shape_tensors = self._find_masks(), self._find_shape_tensors()
        regions = FloatRegions(graph, self.ranges, scheme)
        #: The tensors that int8 cannot carry. An input or output among them stays float.
        self.float_tensors = regions.tensors | (self._masks if scheme.is_automatic else set())
        for node in graph.nodes:
            if issubclass(declaration_of(node), ShapeQuery) or not floats_in(
                (*node.operands, *node.outputs)
            ):
                continue
            precision = overrides.get(node, usual_precision(scheme))
            if precision != FLOAT and node in cells.junctions.operands and node not in refused:
                # It only passes values on, in the types that `Boundaries` gives them.
                continue
            if precision != FLOAT:
                reason = refused.get(node) or next(self._obstacles(node, precision.dtype), None)
                if precision.dtype is scheme.dtype and reason != _MASKED:
                    reason = regions.reasons.get(node, reason)
                if reason:
                    precision, self.reasons[node] = FLOAT, reason
            self.precisions[node] = precision
        self._propagate_through_data_movement(overrides)

    def _obstacles(self, node: Node, dtype: DType) -> Iterator[str]:
        convention = convention_for(dtype, self.scheme)
        moves_state = node in self._cells.nodes and node.op in LITERT_INT16 and dtype is DType.INT16
        if not convention.runs(declaration_of(node), dtype) and not moves_state:
            yield f"{convention.name} has no {dtype} form of it"
        if is_weighted(node) and (reason := weights_obstacle(node)):
            yield reason
        if node.op == SpaceToBatch.name and convention is TFLITE:
            pads = node.operands[2].value
            if pads is None or pads.any():
                yield "tflite-micro pads it with stored zeros, whatever the zero point"
        state = [tensor for tensor in (*node.operands, *node.outputs) if tensor.is_variable]
        if node.op == SequenceLstm.name:
            yield from lstm.obstacles(node, self.use_def, self.graph)
        elif state:
            yield f"it touches the variable {state[0].name!r}"
        if not self._shape_tensors.isdisjoint(node.outputs):
            yield "it works out a shape, which must be exact"
        if not self._masks.isdisjoint((*node.operands, *node.outputs)):
            yield _MASKED
        for tensor in floats_in((*node.operands, *node.outputs)):
            if tensor in state:
                continue
            if is_constant(tensor):
                if not (np.abs(value_of(tensor)) < HUGE).all() and not pads_with_lowest(node):
                    yield _fits_no_scale(tensor)
            elif tensor not in self.ranges:
                yield f"calibration gave no range for tensor {tensor.name!r}"
            elif not is_usable(self.ranges[tensor]):
                low, high = self.ranges[tensor]
                yield f"tensor {tensor.name!r} ranges from {low:g} to {high:g}"

    def _find_masks(self) -> set[Tensor]:
        """Finds attention masks, by constants too, since calibration may see no masked value."""
        nodes = [n for n in self.graph.nodes if carries_masks(n) and not pads_with_lowest(n)]
        scores = softmax_scores(self.graph)
        inputs = scores.intersection(self.graph.inputs) if self.scheme.is_automatic else ()
        masks = {t for t in inputs if self.ranges.get(t, (0, 0))[0] <= -_MASKING}
        for node in nodes:
            constants = filter(is_constant, floats_in(node.operands))
            sizes = [np.abs(value_of(tensor)).max(initial=0) for tensor in constants]
            is_score = not scores.isdisjoint(node.outputs)
            if is_score:
                sizes += [-self.ranges.get(tensor, (0, 0))[0] for tensor in node.outputs]
            if max(sizes, default=0) >= (_MASKING if is_score else HUGE):
                # The other factor says where the mask lies, and may have been all zeros so far.
                masks.update(node.outputs, floats_in(node.operands) if node.op == Mul.name else ())
            elif not masks.isdisjoint(node.operands):
                masks.update(node.outputs)
        return masks

    def _find_shape_tensors(self) -> set[Tensor]:
        """Finds the tensors that are computed from shapes alone, and turned back into integers."""
        derived: set[Tensor] = set()
        for node in self.graph.nodes:
            computed = [tensor for tensor in node.operands if not is_constant(tensor)]
            if issubclass(declaration_of(node), ShapeQuery) or (
                computed and derived.issuperset(computed)
            ):
                derived.update(node.outputs)
        shape_tensors: set[Tensor] = set()
        for node in reversed(self.graph.nodes):
            if any(
                t in shape_tensors or (t in derived and t.dtype is not _F32) for t in node.outputs
            ):
                shape_tensors.update(derived.intersection(node.operands))
        return shape_tensors

    def _propagate_through_data_movement(self, overrides: Mapping[Node, Precision]) -> None:
        """Gives a node that only moves values between layers of a wider type that type too."""
        wider = {_F32, DType.INT16} if self.scheme.dtype is DType.INT8 else {_F32}
        inherited: dict[Node, Precision] = {}

        def precision(node: Node | None) -> Precision | None:
            return (inherited.get(node) or self.precisions.get(node)) if node else None

        for node in self.graph.nodes:
            sources = floats_in(node.operands)
            if not copies_values(node) or node in overrides or node in self.reasons or not sources:
                continue
            before = precision(self.use_def.producers.get(sources[0]))
            if before and before.dtype in wider:
                convention = convention_for(before.dtype, self.scheme)
                if before == FLOAT or convention.runs(declaration_of(node), before.dtype):
                    inherited[node] = before
        for node in reversed(list(inherited)):
            after = [
                precision(reader) for t in node.outputs for reader in self.use_def.consumers(t)
            ]
            if {other.dtype for other in after if other} != {inherited[node].dtype}:
                del inherited[node]
        self.precisions.update(inherited)
        floats = (node for node, carried in inherited.items() if carried == FLOAT)
        self.reasons |= dict.fromkeys(floats, BETWEEN_FLOATS)
