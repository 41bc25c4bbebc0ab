"""Finds the regions of a graph whose values no single 8-bit scale can carry.

They are joins of unlike ranges, whole numbers, pixel coordinates, waveforms, and spectra before a
logarithm. Each is found by a dataflow analysis of the graph and its calibrated ranges.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import log

import numpy as np

from roundel.evaluation.part_tracing import data_dependent, mapped_operand, moved_operands
from roundel.evaluation.parts import UNLIKE
from roundel.ir import DType, Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import declaration_of
from roundel.ops.core.traits import ActivationKind
from roundel.ops.signal.dft import Dft
from roundel.ops.signal.fourier import Rfft, Rfft2D
from roundel.ops.signal.spectrogram import AudioSpectrogram
from roundel.quantization.calibration.ranges import Range, Ranges, constant_range, is_usable
from roundel.quantization.editing import input_named
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.node_traits import is_weighted, output_channels, sums_products
from roundel.quantization.scheme import Scheme

#: A sum of products averages rounding errors, so features may differ by more than results may.
_UNLIKE_FEATURES = 32.0
#: Under a logarithm, the least of values that span this factor would be two steps from zero.
_WIDE_RATIO = 128.0
#: A spectrum comes from at most this many products: pre-emphasis, a transform and a filter bank.
_SPECTRUM_LAYERS = 3
_FEW_FACTORS = 8
_WHOLE = "it holds whole numbers, which must stay whole"
_UNLIKE_COLUMNS = "columns of unlike ranges would share a scale"
_ROUNDING = ("FLOOR", "CEIL", "ROUND", "FLOOR_DIV")
_MAGNITUDES = ("ABS", "COMPLEX_ABS", "POW", "SQUARE")
_FOURIER_TRANSFORMS = AudioSpectrogram, Dft, Rfft, Rfft2D


class FloatRegions:
    """The nodes that must compute in float, and the tensors that must be stored so."""

    def __init__(self, graph: Graph, ranges: Ranges, scheme: Scheme) -> None:
        """With a type named, only what leads to operators or outputs in float is kept."""
        self.reasons: dict[Node, str] = {}
        self.tensors: set[Tensor] = set()
        self._graph, self._ranges, self._use_def = graph, ranges, UseDef.of(graph)
        self._keep_coordinates(from_inputs=scheme.is_automatic)
        self._varying = varying = data_dependent(graph)
        if scheme.dtype.numpy.itemsize == 1:
            self._keep_waveforms()
        has_float_outputs = scheme.to == "int8" and set(scheme.output_type) == {DType.FLOAT32}
        if not (scheme.is_automatic or has_float_outputs):
            return
        self._moved = {node: floats_in(moved_operands(node, varying)) for node in graph.nodes}
        #: The operands whose elements each node passes on, moved or mapped one by one.
        self._carried = {
            node: moved or floats_in(list(filter(None, [mapped_operand(node, varying)])))
            for node, moved in self._moved.items()
        }
        self._results = self._sources_of(floats_in(graph.outputs))
        joined = self._unlike_joins()
        for tensor, reason in joined.items():
            if scheme.is_automatic or tensor in self._results:
                self._keep([tensor], reason)
        self._keep(self._whole_results(), _WHOLE)
        if scheme.is_automatic:
            self._keep_decoding(self._results.intersection(joined))
            self._keep(self._whole_inputs(), _WHOLE)
            self._keep(self._unnormalized_inputs(), _UNLIKE_COLUMNS)
            self._keep_spectra()

    def _sources_of(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """Returns the tensors, with all those whose elements are carried into them."""
        found = set(tensors)
        for node in reversed(self._graph.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(self._carried[node])
        return found

    def _keep(self, tensors: Iterable[Tensor], reason: str) -> None:
        """Keeps tensors in float, and so the nodes that write and read them."""
        for tensor in floats_in(list(tensors)):
            self.tensors.add(tensor)
            nodes = (self._use_def.producers.get(tensor), *self._use_def.consumers(tensor))
            for node in filter(None, nodes):
                self.reasons.setdefault(node, reason)

    def _keep_coordinates(self, *, from_inputs: bool) -> None:
        """Keeps the arithmetic that only works out where a float operator reads an image.

        In int8, a step of such a coordinate would be several pixels.
        """
        readers: dict[Tensor, set[Node]] = defaultdict(set)

        def holds_coordinates(tensor: Tensor) -> bool:
            others = set(self._use_def.consumers(tensor)) - readers[tensor]
            return bool(readers[tensor]) and all(node.op == "SHAPE" for node in others)

        for node in reversed(self._graph.nodes):
            operands = [input_named(node, name) for name in declaration_of(node).coordinate_inputs]
            if node.outputs and all(map(holds_coordinates, node.outputs)):
                if sums_products(node) or node.op == "SHAPE":
                    continue
                operands = list(node.operands)
                self.reasons[node] = "it works out where in an image to read"
            for tensor in filter(None, operands):
                readers[tensor].add(node)
        if from_inputs:
            self.tensors.update(filter(holds_coordinates, floats_in(self._graph.inputs)))

    def _unlike_joins(self) -> dict[Tensor, str]:
        """Returns the tensors that hold values of unlike ranges, each with a description."""
        joined: dict[Tensor, str] = {}
        for node in self._graph.nodes:
            inherited = (joined[tensor] for tensor in self._carried[node] if tensor in joined)
            if reason := self._unlike(node) or next(inherited, None):
                joined |= dict.fromkeys(node.outputs, reason)
        return joined

    def _unlike(self, node: Node) -> str | None:
        """Describes the unlike ranges that the node joins, if it does."""
        # A norm's gains may be as unlike, but a hidden state is one quantity.
        if _scales_unevenly(node) and node.outputs[0] in self._results and _has_few_factors(node):
            return _UNLIKE_COLUMNS
        producers = filter(None, map(self._use_def.producers.get, node.operands))
        adds_scatter = node.op == "ADD" and any(other.op == "SCATTER_ND" for other in producers)
        operands = floats_in(node.operands) if adds_scatter else self._moved[node]
        pieces = {tensor: self._range(tensor) for tensor in operands}
        if len(pieces) < 2 or not all(map(is_usable, pieces.values())):
            return None
        widths = {tensor: high - low for tensor, (low, high) in pieces.items()}
        computed = [t for t, width in widths.items() if width and t in self._varying]
        narrow = min(computed, key=widths.__getitem__, default=None)
        wide = max(widths, key=widths.__getitem__)
        limit = UNLIKE if node.outputs[0] in self._results else _UNLIKE_FEATURES
        if narrow is None or widths[wide] < limit * widths[narrow]:
            return None
        return "values from {:.3g} to {:.3g} would share a scale with {:.3g} to {:.3g}".format(
            *pieces[narrow], *pieces[wide]
        )

    def _unnormalized_inputs(self) -> set[Tensor]:
        """Returns the tensors from an input to where its columns are brought to like ranges."""
        found: set[Tensor] = set()
        for node in filter(_scales_unevenly, self._graph.nodes):
            sources = self._sources_of(self._carried[node]) & self._varying
            if not sources.isdisjoint(self._graph.inputs):
                found.update(sources)
        return found

    def _range(self, tensor: Tensor) -> Range:
        if is_constant(tensor):
            return constant_range(tensor)
        low, high = self._ranges.get(tensor, (0, 0))
        return min(low, 0), max(high, 0)

    def _keep_decoding(self, joined: set[Tensor]) -> None:
        """Keeps the arithmetic between the last layers and a joined output in float as well.

        It costs little. In int8, a box's width would be the difference of two coarse coordinates.
        """
        region = {node for node in self.reasons if not joined.isdisjoint(node.outputs)}
        for node in reversed(self._graph.nodes):
            readers = [reader for t in node.outputs for reader in self._use_def.consumers(t)]
            is_single = is_weighted(node) and output_channels(node) == 1
            if readers and region.issuperset(readers) and (is_single or not sums_products(node)):
                region.add(node)
                self.reasons.setdefault(node, "it decodes an output whose parts have unlike ranges")

    def _whole_results(self) -> set[Tensor]:
        """Returns the tensors that carry whole numbers to an output, such as class numbers."""
        whole: set[Tensor] = set()
        for node in self._graph.nodes:
            operands = self._moved[node] or [t for t in node.operands if t in self._varying]
            is_cast = node.op == "CAST" and _is_integer(node.operands[0])
            is_exact = self._moved[node] or node.op in ("ADD", "SUB", "MUL", "FLOOR_MOD")
            if is_cast or node.op in _ROUNDING or (is_exact and self._all_whole(operands, whole)):
                whole.update(floats_in(node.outputs))
        needed = whole & self._results
        for node in reversed(self._graph.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(whole.intersection(node.operands))
        for node in self._graph.nodes:
            if not needed.isdisjoint(self._moved[node]):
                needed.update(self._results.intersection(node.outputs))
        return needed & self._varying

    def _whole_inputs(self) -> set[Tensor]:
        """Returns the tensors between a float input and its cast to integers, as of token IDs."""
        needed: set[Tensor] = set()
        for node in self._graph.nodes:
            if node.op == "CAST" and _is_integer(node.outputs[0]):
                sources = self._sources_of(node.operands)
                if not sources.isdisjoint(self._graph.inputs):
                    needed.update(sources)
        return needed & self._varying

    def _all_whole(self, operands: Sequence[Tensor], whole: set[Tensor]) -> bool:
        varying = self._varying.intersection(operands)
        return bool(varying) and varying <= whole

    def _keep_waveforms(self) -> None:
        """Keeps a signal in float from the input to its Fourier transform, which is float anyway.

        In eight bits, the rounding noise would bury quiet sounds and the weaker frequencies.
        """
        for node in self._graph.nodes:
            if issubclass(declaration_of(node), _FOURIER_TRANSFORMS):
                path = dict(self._before(node, 0))
                if not path.keys().isdisjoint(self._graph.inputs):
                    self._keep(path, "eight bits cannot carry a signal to its Fourier transform")

    def _keep_spectra(self) -> None:
        for node in self._graph.nodes:
            if node.op != "LOG":
                continue
            high, least_log = self._range(node.operands[0])[1], self._range(node.outputs[0])[0]
            if high > 0 and log(high) - least_log >= log(_WIDE_RATIO):
                path = dict(self._before(node, _SPECTRUM_LAYERS))
                if not any(map(_takes_magnitude, filter(None, path.values()))):
                    path = dict(self._before(node, 0))
                self._keep(path, "its range before a logarithm is too wide for integers")

    def _before(self, last: Node, layers: int) -> Iterator[tuple[Tensor, Node | None]]:
        """Yields the tensors before a node with their producers, through so many layers.

        It stops at an exponential, whose input is on a logarithmic scale again.
        """
        left = dict.fromkeys(last.operands, layers)
        for node in reversed(self._graph.nodes):
            reached = [tensor for tensor in node.outputs if tensor in left]
            remaining = max((left[t] for t in reached), default=-1) - sums_products(node)
            if remaining < 0:
                continue
            yield from ((tensor, node) for tensor in reached)
            kind = declaration_of(node).activation_kind
            if node.op != "EXP" and kind in (None, ActivationKind.RECTIFIER):
                for tensor in self._varying.intersection(node.operands):
                    left[tensor] = max(left.get(tensor, 0), remaining)
        yield from ((tensor, None) for tensor in self._graph.inputs if tensor in left)


def _scales_unevenly(node: Node) -> bool:
    """Whether the node multiplies or divides by a constant whose elements are unlike."""
    constants = filter(is_constant, floats_in(node.operands) if node.op in ("MUL", "DIV") else ())
    factors = (np.abs(value[value != 0]) for value in map(value_of, constants))
    return any(f.size and f.max() >= _UNLIKE_FEATURES * f.min() for f in factors)


def _has_few_factors(node: Node) -> bool:
    constants = filter(is_constant, node.operands)
    return all(np.unique(value_of(tensor)).size <= _FEW_FACTORS for tensor in constants)


def _takes_magnitude(node: Node) -> bool:
    return node.op in _MAGNITUDES or (node.op == "MUL" and len(set(node.operands)) == 1)


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.numpy.kind in "iu"
