"""Finds the range of a tensor beyond which its readers saturate, so that it may be clipped.

Readers that only move the values are looked through, as in a detector's head, where the logits are
concatenated and split again before their sigmoid.
"""

from collections.abc import Iterator, Mapping
from math import inf, log

import numpy as np

from roundel.evaluation.part_tracing import data_dependent, move_labels, moved_operands
from roundel.ir import Array, Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import declaration_of
from roundel.ops.nn.softmax import Softmax
from roundel.quantization.calibration.ranges import Range
from roundel.quantization.calibration.statistics import Statistics
from roundel.quantization.editing import option
from roundel.quantization.node_traits import sums_products

_EVERYTHING = -inf, inf
#: Scores beside boxes stay float, and should reach below 0.001, the least usual threshold.
_SCORE_BITS = 10
#: A logarithm this many nodes after a sigmoid or a softmax undoes its saturation.
_NODES_TO_LOGARITHM = 3


class Saturation:
    def __init__(self, graph: Graph, observed: Mapping[Tensor, Statistics]) -> None:
        self._use_def, self._observed = UseDef.of(graph), observed
        varying = data_dependent(graph)
        self._moved = {node: moved_operands(node, varying) for node in graph.nodes}
        self._order = {node: number for number, node in enumerate(graph.nodes)}

    def responsive_range(self, tensor: Tensor, bits: int) -> Range:
        """Returns the range beyond which no reader's result changes by half a quantization step."""
        ranges = {t: self._direct_range(t, bits) for t in self._copies(tensor)}
        limited = {t: found for t, found in ranges.items() if found}
        if len(set(limited.values())) > 1:
            limited = {t: limited[t] for t in self._holders(tensor, ranges) if t in limited}
        lows, highs = zip(*(limited.values() or [_EVERYTHING]), strict=True)
        return min(lows), max(highs)

    def _copies(self, tensor: Tensor) -> set[Tensor]:
        """Returns the tensor, and those that its elements may be moved into."""
        found, pending = {tensor}, [tensor]
        while pending:
            for node in self._use_def.consumers(source := pending.pop()):
                if source in self._moved[node]:
                    pending += set(node.outputs) - found
                    found.update(node.outputs)
        return found

    def _holders(self, tensor: Tensor, copies: Mapping[Tensor, object]) -> list[Tensor]:
        """Returns the copies that really hold some of it, or all if the shapes do not tell."""
        movers = {self._use_def.producers[t] for t in copies if t is not tensor}
        is_static = all(
            t.value is not None or (t in self._moved[node] and all(type(n) is int for n in t.shape))
            for node in movers
            for t in node.operands
        )
        if not is_static or all(len(self._moved[node]) == 1 for node in movers):
            return list(copies)
        marks: dict[Tensor, Array] = {tensor: np.ones(tensor.static_shape, np.float32)}
        for node in sorted(movers, key=self._order.__getitem__):
            others = (t for t in self._moved[node] if t not in marks)
            unmarked = {t: np.zeros(t.static_shape, np.float32) for t in others}
            marks |= move_labels(node, marks | unmarked)
        return [t for t, marked in marks.items() if marked.any()]

    def _direct_range(self, tensor: Tensor, bits: int) -> Range | None:
        """Returns the range that the nodes which compute with the tensor respond to, if any do."""
        if self._use_def.is_output(tensor):
            return _EVERYTHING
        readers = [n for n in self._use_def.consumers(tensor) if tensor not in self._moved[n]]
        if self._is_silu(tensor, readers):
            return -(bits + 1) * log(2), inf
        ranges = [self._reader_range(tensor, node, bits) for node in readers]
        return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None

    def _is_silu(self, tensor: Tensor, readers: list[Node]) -> bool:
        """Whether the readers compute x * sigmoid(x), which vanishes far below zero."""
        by_op = {node.op: node for node in readers}
        if len(readers) != 2 or by_op.keys() != {"LOGISTIC", "MUL"}:
            return False
        return set(by_op["MUL"].operands) == {tensor, *by_op["LOGISTIC"].outputs}

    def _reader_range(self, tensor: Tensor, node: Node, bits: int) -> Range:
        if self._gives_scores(node) and self._is_joined(node.outputs[0]):
            bits = max(bits, _SCORE_BITS)
        decay = (bits + 1) * log(2)
        found = declaration_of(node).sensitive_range(decay)
        beta = option(node, "beta") if node.op == Softmax.name else None
        if beta and beta > 0 and tensor in self._observed:
            # Twice as far, since a whole row of such values may add up.
            found = self._observed[tensor].least_peak - 2 * decay / beta, inf
        if found != _EVERYTHING and node.op in ("LOGISTIC", Softmax.name):
            later = self._after(node, _NODES_TO_LOGARITHM)
            return _EVERYTHING if any(other.op == "LOG" for other in later) else found
        return found

    def _after(self, node: Node, depth: int) -> Iterator[Node]:
        """Yields the node and those after it, as far as the next sums of products."""
        visited, level = {node}, [node]
        while level and depth >= 0:
            yield from level
            readers = (r for n in level for t in n.outputs for r in self._use_def.consumers(t))
            level = [r for r in dict.fromkeys(readers) if r not in visited and not sums_products(r)]
            visited.update(level)
            depth -= 1

    def _gives_scores(self, node: Node) -> bool:
        return node.op == "LOGISTIC" and self._reaches_output(node.outputs[0])

    def _is_joined(self, tensor: Tensor) -> bool:
        """Whether its elements are joined with those of other tensors."""
        movers = (self._use_def.producers[copy] for copy in self._copies(tensor))
        return any(len(self._moved[node]) > 1 for node in movers)

    def _reaches_output(self, tensor: Tensor) -> bool:
        """Whether its elements become those of an output, or are ranked."""
        return any(
            self._use_def.is_output(copy)
            or any(declaration_of(reader).ranks_values for reader in self._use_def.consumers(copy))
            for copy in self._copies(tensor)
        )

    def is_detector(self) -> bool:
        """Whether the graph gives scores for many places, and something else, such as boxes."""
        is_mixed = len(self._use_def.outputs) > 1 or any(
            len(self._moved[node]) > 1 and any(map(self._reaches_output, node.outputs))
            for node in self._order
        )
        return is_mixed and any(
            self._gives_scores(node) and sum(n != 1 for n in node.outputs[0].shape[1:]) > 1
            for node in self._order
        )
