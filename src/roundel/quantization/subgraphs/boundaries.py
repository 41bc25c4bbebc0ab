"""Chooses the type and scale of each junction, and the scales within recurrent cells.

A junction takes the widest type that the nodes around it compute in. A cell's scales are powers of
two, with which its sums and products reduce to additions and shifts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import ceil, log2

from roundel.ir import DType, Node, Tensor
from roundel.quantization.calibration.ranges import Range, Ranges, constant_range, is_usable
from roundel.quantization.floats import is_constant
from roundel.quantization.mixed_precision.precisions import Precision, usual_precision
from roundel.quantization.node_traits import is_weighted
from roundel.quantization.ptq.conventions import convention_for
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import Scheme
from roundel.quantization.subgraphs.cells import Cells
from roundel.quantization.subgraphs.junctions import DisjointSets, Junction

_F32, _I16 = DType.FLOAT32, DType.INT16
#: Whatever calibration saw, a cell state or a gate's sum can hold this much, and any other value in
#: a cell can hold 1. Real sequences may be far longer than the samples.
_SIGMOID_INPUT_RANGE = 15.0


def cell_precisions(cells: Cells, scheme: Scheme) -> dict[Node, Precision]:
    """Returns the precision of each node in a cell. Its weights are int8."""
    wide = usual_precision(scheme)._replace(dtype=_I16, weights=None)
    return {node: wide if is_weighted(node) else Precision(_I16) for node in cells.nodes}


class Boundaries:
    def __init__(
        self, cells: Cells, precisions: Mapping[Node, Precision], ranges: Ranges, scheme: Scheme
    ) -> None:
        """`precisions` holds those of every graph, and lacks the nodes that are only junctions."""
        self._cells, self._precisions = cells, precisions
        self._ranges, self._scheme = ranges, scheme
        self.junctions = cells.junctions
        #: The qparams of each tensor that shares them with a junction, or is in a cell.
        self.pinned: dict[Tensor, QParams] = {}
        self._qparams: dict[Junction | None, QParams] = {}
        in_groups: dict[Tensor, dict[Junction, DType]] = defaultdict(dict)
        for junction, dtype in self._integer_types().items():
            in_groups[cells.groups.leader(junction.sinks[0])][junction] = dtype
        for leader in {*in_groups, *map(cells.groups.leader, cells.tensors)}:
            group, types = cells.groups.members(leader), in_groups[leader]
            qparams = self._group_qparams(group, types, _widest(types.values()) if types else _I16)
            if qparams:
                self.pinned |= dict.fromkeys(group, qparams)
                self._qparams |= dict.fromkeys(types, qparams)

    def stored_as(self, junction: Junction | None) -> tuple[DType, QParams | None]:
        qparams = self._qparams.get(junction)
        return qparams.dtype if qparams else _F32, qparams

    def types(self, junctions: Sequence[Junction | None]) -> list[DType]:
        return [self.stored_as(junction)[0] for junction in junctions]

    def port_type(self, tensor: Tensor) -> DType | None:
        """Returns int16 for an input or output that carries a cell's state, and otherwise None."""
        is_state = tensor in self._cells.tensors and tensor in self.pinned
        return _I16 if is_state and self.pinned[tensor].dtype is _I16 else None

    def float_nodes(self) -> dict[Node, str]:
        """Returns the control-flow and variable nodes that pass on floats only, with the reason."""
        return {
            node: "float layers share its variable"
            if junctions[0].is_variable
            else "its subgraphs take and give floats"
            for node in self.junctions.operands
            if (junctions := self.junctions.of(node)) and self._qparams.keys().isdisjoint(junctions)
        }

    def _integer_types(self) -> dict[Junction, DType]:
        """Junctions that hand a tensor straight on, as in nested loops, are decided together."""
        linked = DisjointSets[Junction | Tensor]()
        for junction in self.junctions:
            computed = (tensor for tensor in junction.sources if not is_constant(tensor))
            linked.join([junction, *junction.sinks, *computed])
        inner: dict[object, set[DType]] = defaultdict(set)
        outer: dict[object, set[DType]] = defaultdict(set)
        for index, graph in enumerate(self._cells.model.graphs if self.junctions.operands else ()):
            around = inner if index in self.junctions.inputs else outer
            for node in filter(self._precisions.__contains__, graph.nodes):
                is_junction = node in self.junctions.operands
                for tensor in (*node.operands, *node.outputs):
                    own = inner if is_junction else around
                    own[linked.leader(tensor)].add(self._precisions[node].dtype)
        types = {}
        for junction in self.junctions:
            leader = linked.leader(junction)
            around_it = inner[leader] | outer[leader] if junction.is_variable else inner[leader]
            dtype = _widest(around_it or outer[leader] or [self._scheme.dtype])
            is_known = all(map(self._range, (*junction.sinks, *junction.sources)))
            if dtype is not _F32 and junction.sinks and is_known and not junction.is_public:
                types[junction] = dtype
        return types

    def _range(self, tensor: Tensor) -> Range | None:
        if tensor.is_variable:
            return None
        found = constant_range(tensor) if is_constant(tensor) else self._ranges.get(tensor)
        return found if found and is_usable(found) else None

    def _group_qparams(
        self, group: Sequence[Tensor], junctions: Iterable[Junction], dtype: DType
    ) -> QParams | None:
        sources = [tensor for junction in junctions for tensor in junction.sources]
        ranges = list(filter(None, map(self._range, (*group, *sources))))
        if not ranges:
            return None
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        if dtype is _I16 and group[0] in self._cells.tensors:
            least = _SIGMOID_INPUT_RANGE if any(map(self._cells.feeds_sigmoid, group)) else 1
            return QParams.of(_I16, 2.0 ** ceil(log2(max(-low, high, least) / _I16.limits[1])))
        convention = convention_for(dtype, self._scheme)
        high = 1.0 if low == high == 0 else high
        variables = [junction for junction in junctions if junction.is_variable]
        if not all(any(map(is_constant, variable.sources)) for variable in variables):
            # A variable with no initial value starts as bytes of zero, which must stand for 0.
            least = convention.least_scale[dtype]
            return None if dtype is DType.UINT8 else QParams.symmetric(dtype, low, high, least)
        return convention.qparams(dtype, low, high)


def _widest(types: Iterable[DType]) -> DType:
    return max(types, key=lambda dtype: (dtype.numpy.itemsize, dtype.value))
