"""Finds, for each tensor of one model, the tensor of another that stands for the same thing.

Names come first. Optimizers and converters rename tensors, so the rest go by their place in the
graph, which holds even if their values have gone wrong, or else by their values on one sample.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, permutations
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.ir import Array, Graph, Node, Tensor
from roundel.ir.analysis import UseDef

Order: TypeAlias = tuple[int, ...] | None
Values: TypeAlias = Mapping[Tensor, Array]

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
#: The elements that stand for a large tensor.
_PLACES = np.random.default_rng(0).integers(1 << 40, size=256)
_MOST_AXES_PERMUTED = 5
#: Fewer elements could agree by chance.
_LEAST_ELEMENTS = 8
#: How many nodes may have been folded into one.
_FOLDED = 4
# Errors are squared, and are shares of the variance.
_NEAR, _ROUNDING = 1 / 16, 1e-11
#: How many times smaller an error must be for values to overrule the graph.
_BETTER = 4
#: A guess is taken back if its error is the first of these times that before it, and yet the error
#: after it is less than the second.
_SPIKE, _RECOVERY = 1000, 30


class Match(NamedTuple):
    """A tensor of the first model, and the transpose that gives it the second's layout."""

    tensor: Tensor
    order: Order = None


def arranged(array: Array, order: Order) -> Array:
    return array if order is None else array.transpose(order)


def _orders(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Order]:
    """The ways to read an array of one shape as one of another."""
    if prod(shape) == prod(wanted):
        yield None
        if sorted(shape) == sorted(wanted) and len(shape) <= _MOST_AXES_PERMUTED:
            fitting = (p for p in permutations(range(len(shape))) if _moves(shape, p, wanted))
            yield from fitting


def _moves(shape: tuple[int, ...], order: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    long = [axis for axis in order if shape[axis] != 1]
    return tuple(shape[axis] for axis in order) == wanted and long != sorted(long)


def _sketch(array: Array) -> Array:
    values = array.reshape(-1) if array.size <= _PLACES.size else array.flat[_PLACES % array.size]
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
    first, second = map(_by_unique_name, values)
    for pair in (*ports, *((first[name], second[name]) for name in second if name in first)):
        if pair[1] not in matcher.matches and (match := matcher.fitted(*pair)):
            matcher.matches[pair[1]] = match
    matcher.pass_conversions()
    certain = set(matcher.matches)
    matcher.guess()
    matcher.drop_spikes(certain)
    return matcher.matches


def _by_unique_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        named[tensor.name].append(tensor)
    return {name: found[0] for name, found in named.items() if name and len(found) == 1}


class _Matcher:
    def __init__(self, graphs: tuple[Graph, Graph], values: tuple[Values, Values]) -> None:
        first, self.second = graphs
        self.first_values, self.second_values = values
        self.matches: dict[Tensor, Match] = {}
        self._operators = {t: node.kind for t, node in UseDef.of(first).producers.items()}
        self._sketches: dict[tuple[int, ...], tuple[list[Match], Array]] = {}
        #: The first graph's conversions, each with what it started as, and the reverse.
        self._origins: dict[Tensor, Tensor] = {}
        self._forms: dict[Tensor, list[Tensor]] = defaultdict(list)
        #: The first graph's nodes, by the computed tensors that they read.
        self._readers: dict[tuple[Tensor, ...], list[Node]] = defaultdict(list)
        for node in first.nodes:
            read = self._unconverted(t for t in node.operands if t in self.first_values)
            if node.op in CONVERSIONS and read:
                self._origins[node.outputs[0]] = read[0]
                self._forms[read[0]].append(node.outputs[0])
            else:
                self._readers[read].append(node)

    def _unconverted(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._origins.get(tensor, tensor) for tensor in tensors)

    def fitted(self, first: Tensor, second: Tensor) -> Match | None:
        if first in self.first_values and second in self.second_values:
            return best_match(first, self.first_values[first], self.second_values[second])
        return None

    def _error(self, tensor: Tensor, match: Match) -> float:
        ours = _sketch(arranged(self.first_values[match.tensor], match.order))
        theirs = _sketch(self.second_values[tensor])
        return float(np.square(ours - theirs).mean() / (theirs.var() or 1)) if ours.size else 0

    def pass_conversions(self) -> None:
        conversions = [node for node in self.second.nodes if node.op in CONVERSIONS]
        ends = [(node.operands[0], node.outputs[0]) for node in conversions]
        for known, other in (*ends, *(pair[::-1] for pair in reversed(ends))):
            if known in self.matches and other in self.second_values and other not in self.matches:
                self.matches[other] = self._converted(other, self.matches[known])

    def _converted(self, tensor: Tensor, known: Match) -> Match:
        """The first graph may make the same conversion, another, or none."""
        (origin,) = self._unconverted([known.tensor])
        forms = (t for t in (*self._forms[origin], origin) if t in self.first_values)
        matches = [known._replace(tensor=form) for form in forms]
        return min(matches, key=lambda m: (self._error(tensor, m), m.tensor.dtype != tensor.dtype))

    def guess(self) -> None:
        taken = {match.tensor for match in self.matches.values()}
        for node in self.second.nodes:
            inputs = [self.matches.get(t) for t in node.operands if t in self.second_values]
            read = self._unconverted(match.tensor for match in inputs if match)
            twins = [
                twin
                for twin in (self._readers[read] if all(inputs) else ())
                if (twin.kind, len(twin.outputs)) == (node.kind, len(node.outputs))
            ]
            for number, tensor in enumerate(node.outputs):
                if tensor in self.matches or tensor not in self.second_values:
                    continue
                placed = (t.outputs[number] for t in twins if t.outputs[number] not in taken)
                if node.op in CONVERSIONS and inputs and inputs[0]:
                    self.matches[tensor] = self._converted(tensor, inputs[0])
                elif match := self._guess(tensor, node.kind, placed):
                    self.matches[tensor] = match
                    taken.add(match.tensor)

    def _guess(self, tensor: Tensor, operator: str, placed: Iterable[Tensor]) -> Match | None:
        twin, error = self._closest(tensor, placed)
        # The node may have had later ones folded into it, such as a scale or an activation.
        other, other_error = self._closest(tensor, self._following(twin.tensor) if twin else ())
        if min(error, other_error) >= _NEAR:
            other, other_error = self._closest_of_all(tensor, operator)
        return other if other_error < min(_NEAR, error / _BETTER) else twin

    def _following(self, tensor: Tensor, depth: int = _FOLDED) -> Iterator[Tensor]:
        readers = self._readers[tensor,] if depth else []
        for output in (output for node in readers[:_FOLDED] for output in node.outputs[:1]):
            yield output
            yield from self._following(output, depth - 1)

    def _closest(self, tensor: Tensor, others: Iterable[Tensor]) -> tuple[Match | None, float]:
        matches = filter(None, (self.fitted(other, tensor) for other in others))
        scored = ((match, self._error(tensor, match)) for match in matches)
        return min(scored, key=lambda pair: pair[1], default=(None, np.inf))

    def _closest_of_all(self, tensor: Tensor, operator: str) -> tuple[Match | None, float]:
        array = self.second_values[tensor]
        if array.size < _LEAST_ELEMENTS or not (sketch := _sketch(array)).var():
            return None, np.inf
        candidates, sketches = self._candidates(array.shape)
        if not candidates:
            return None, np.inf
        errors = np.square(sketches - sketch).mean(axis=1) / sketch.var()
        # A reshape has its input's values, so several may be as near.
        nearest = [candidates[number] for number in np.flatnonzero(errors == errors.min())]
        alike = (match for match in nearest if self._operators.get(match.tensor) == operator)
        return next(chain(alike, nearest), None), float(errors.min())

    def _candidates(self, shape: tuple[int, ...]) -> tuple[list[Match], Array]:
        if shape not in self._sketches:
            values = self.first_values
            found = [Match(t, order) for t in values for order in _orders(values[t].shape, shape)]
            sketches = [_sketch(arranged(values[tensor], order)) for tensor, order in found]
            self._sketches[shape] = found, np.array(sketches)
        return self._sketches[shape]

    def drop_spikes(self, certain: set[Tensor]) -> None:
        """A product that has yet to get its bias resembles the sum, but is not an error."""
        if certain.issuperset(self.matches):
            return
        errors = {tensor: self._error(tensor, match) for tensor, match in self.matches.items()}
        later: dict[Tensor, list[float]] = defaultdict(list)
        for node in reversed(self.second.nodes):
            for output in node.outputs:
                onward = [errors[output], *later[output]] if output in errors else later[output]
                later.update(dict.fromkeys(node.operands, onward[:_FOLDED]))
        reached = {tensor: errors.get(tensor, 0) for tensor in self.second.inputs}
        for node in self.second.nodes:
            before = max([_ROUNDING, *(reached.get(tensor, 0) for tensor in node.operands)])
            for output in node.outputs:
                error, after = errors.get(output, 0), min(later[output], default=np.inf)
                # Beside the noise of eight bits, no error can be a thousand times as large.
                stands_out = error > _SPIKE * before or error > max(_NEAR, _RECOVERY * after)
                if output not in certain and stands_out and after < _RECOVERY * before:
                    del self.matches[output], errors[output]
                reached[output] = errors.get(output, before)
