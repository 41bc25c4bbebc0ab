"""Finds, for each tensor of one model, the tensor of another that stands for the same thing.

Names come first. Optimizers and converters rename tensors, so values on one sample come next. A
tensor whose values have gone wrong is then found by its place in the graph. Either guess is taken
back if the tensors before and after it agree far better: a product that has yet to get its bias
resembles the sum, but is not an error.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.ir import Array, Graph, Node, Tensor

Order: TypeAlias = tuple[int, ...] | None
Values: TypeAlias = Mapping[Tensor, Array]

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
#: How many elements of each tensor are compared to match by value.
_SKETCH = 256
_PLACES = np.random.default_rng(0).integers(1 << 40, size=_SKETCH)
#: Fewer elements could agree by chance.
_LEAST_ELEMENTS = 8
#: The most squared distance between values that match, as a share of their variance: 12 dB.
_FARTHEST = 1 / 16
_MOST_AXES_PERMUTED = 5
#: How many times its neighbours' squared error a guess may have, and how many later ones count.
_SPIKE, _NEIGHBOURS = 1000, 4
#: The squared relative error that float32 has anyway.
_ROUNDING = 1e-13


class Match(NamedTuple):
    """A tensor of the first model, and the transpose that gives it the second's layout."""

    tensor: Tensor
    order: Order = None


def arranged(array: Array, order: Order) -> Array:
    return array if order is None else array.transpose(order)


def _orders(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Order]:
    """The ways to read an array of one shape as one of another."""
    if np.prod(shape) == np.prod(wanted):
        yield None
        if sorted(shape) == sorted(wanted) and len(shape) <= _MOST_AXES_PERMUTED:
            fitting = (p for p in permutations(range(len(shape))) if _moves(shape, p, wanted))
            yield from fitting


def _moves(shape: tuple[int, ...], order: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    long = [axis for axis in order if shape[axis] != 1]
    return tuple(shape[axis] for axis in order) == wanted and long != sorted(long)


def _sketch(array: Array) -> Array:
    values = array.reshape(-1) if array.size <= _SKETCH else array.flat[_PLACES % array.size]
    return np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0)


def best_match(tensor: Tensor, first: Array, second: Array) -> Match | None:
    """For two tensors that are known to correspond, if their shapes allow that."""
    if first.shape == second.shape:
        return Match(tensor)
    orders = list(_orders(first.shape, second.shape))
    if len(orders) > 1 and first.size:
        wanted = _sketch(second)
        orders.sort(key=lambda order: np.square(_sketch(arranged(first, order)) - wanted).sum())
    return Match(tensor, orders[0]) if orders else None


def match_tensors(
    graphs: tuple[Graph, Graph],
    values: tuple[Values, Values],
    ports: Iterable[tuple[Tensor, Tensor]],
) -> dict[Tensor, Match]:
    """By the second graph's tensors. `ports` pairs the inputs and the outputs."""
    matcher = _Matcher(graphs, values)
    for first, second in ports:
        matcher.pair(first, second)
    matcher.by_name()
    matcher.through_conversions()
    certain = set(matcher.matches)
    matcher.by_value()
    matcher.by_place()
    matcher.drop_spikes(certain)
    return matcher.matches


class _Matcher:
    def __init__(self, graphs: tuple[Graph, Graph], values: tuple[Values, Values]) -> None:
        self.first, self.second = graphs
        self.first_values, self.second_values = values
        self.matches: dict[Tensor, Match] = {}
        self.operators = {t: node.kind for g in graphs for node in g.nodes for t in node.outputs}

    def pair(self, first: Tensor, second: Tensor) -> None:
        if second in self.matches or first not in self.first_values:
            return
        if second in self.second_values and (
            match := best_match(first, self.first_values[first], self.second_values[second])
        ):
            self.matches[second] = match

    def by_name(self) -> None:
        first, second = map(_by_unique_name, (self.first_values, self.second_values))
        for name in first.keys() & second.keys():
            self.pair(first[name], second[name])

    def through_conversions(self) -> None:
        conversions = [node for node in self.second.nodes if node.op in CONVERSIONS]
        ends = [(node.operands[0], node.outputs[0]) for node in conversions]
        for known, other in (*ends, *(pair[::-1] for pair in reversed(ends))):
            if known in self.matches and other in self.second_values:
                self.matches.setdefault(other, self.matches[known])

    def by_value(self) -> None:
        waiting: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for tensor, array in self.second_values.items():
            if tensor not in self.matches and array.size >= _LEAST_ELEMENTS:
                waiting[array.shape].append(tensor)
        by_size: dict[int, list[Tensor]] = defaultdict(list)
        for tensor, array in self.first_values.items():
            by_size[array.size].append(tensor)
        for shape, tensors in waiting.items():
            candidates = [
                Match(tensor, order)
                for tensor in by_size[int(np.prod(shape))]
                for order in _orders(self.first_values[tensor].shape, shape)
            ]
            if candidates:
                self._match_nearest(tensors, candidates)

    def _match_nearest(self, tensors: list[Tensor], candidates: list[Match]) -> None:
        sketches = np.stack([_sketch(arranged(self.first_values[t], o)) for t, o in candidates])
        for tensor in tensors:
            sketch = _sketch(self.second_values[tensor])
            distances = np.square(sketches - sketch).mean(axis=1)
            if distances.min() < _FARTHEST * sketch.var():
                # A reshape has its input's values, so several may be as near.
                nearest = [candidates[n] for n in np.flatnonzero(distances == distances.min())]
                operator = self.operators.get(tensor)
                alike = (m for m in nearest if self.operators.get(m.tensor) == operator)
                self.matches[tensor] = next(alike, nearest[0])

    def by_place(self) -> None:
        """A node matches the only one left that applies the same operator to the same things."""
        sources = {n.outputs[0]: n.operands[0] for n in self.first.nodes if n.op in CONVERSIONS}

        def unconverted(tensor: Tensor) -> Tensor:
            while tensor in sources:
                tensor = sources[tensor]
            return tensor

        readers: dict[tuple[object, ...], list[Node]] = defaultdict(list)
        for node in self.first.nodes:
            read = (unconverted(t) for t in node.operands if t in self.first_values)
            readers[node.kind, _activation(node), *read].append(node)
        taken = {match.tensor for match in self.matches.values()}
        for node in self.second.nodes:
            inputs = [self.matches.get(t) for t in node.operands if t in self.second_values]
            if None in inputs or self.matches.keys() >= set(node.outputs):
                continue
            read = (unconverted(match.tensor) for match in inputs if match)
            twins = [
                twin
                for twin in readers[node.kind, _activation(node), *read]
                if taken.isdisjoint(twin.outputs) and self._sizes_agree(twin, node)
            ]
            if node.op in CONVERSIONS and inputs and inputs[0]:
                self.matches[node.outputs[0]] = inputs[0]
            elif len(twins) == 1:
                for first, second in zip(twins[0].outputs, node.outputs, strict=True):
                    self.pair(first, second)
                taken.update(twins[0].outputs)

    def drop_spikes(self, certain: set[Tensor]) -> None:
        errors = {tensor: self._error(tensor, match) for tensor, match in self.matches.items()}
        later: dict[Tensor, list[float]] = defaultdict(list)
        for node in reversed(self.second.nodes):
            for output in node.outputs:
                onward = [errors[output], *later[output]] if output in errors else later[output]
                later.update(dict.fromkeys(node.operands, onward[:_NEIGHBOURS]))
        reached = {tensor: errors.get(tensor, 0) for tensor in self.second.inputs}
        for node in self.second.nodes:
            before = max((reached.get(tensor, 0) for tensor in node.operands), default=0)
            for output in node.outputs:
                usual = max(before, min(later[output], default=np.inf), _ROUNDING)
                if output not in certain and errors.get(output, 0) > _SPIKE * usual:
                    del self.matches[output], errors[output]
                reached[output] = errors.get(output, before)

    def _error(self, tensor: Tensor, match: Match) -> float:
        ours = _sketch(arranged(self.first_values[match.tensor], match.order))
        theirs = _sketch(self.second_values[tensor])
        return float(np.square(ours - theirs).sum() / (np.square(ours).sum() or 1))

    def _sizes_agree(self, first: Node, second: Node) -> bool:
        def sizes(node: Node, values: Values) -> list[int | None]:
            return [values[t].size if t in values else None for t in node.outputs]

        return sizes(first, self.first_values) == sizes(second, self.second_values)


def _activation(node: Node) -> object:
    return node.options.fields.get("fused_activation_function", 0) if node.options else 0


def _by_unique_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        named[tensor.name].append(tensor)
    return {name: found[0] for name, found in named.items() if name and len(found) == 1}
