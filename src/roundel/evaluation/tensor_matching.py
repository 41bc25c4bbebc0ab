"""Matches each tensor of one model to the corresponding tensor of another.

Names come first. Optimizers and converters rename tensors, so the rest are matched by graph
structure, which holds even if their values have gone wrong, or else by their values on one sample.
No factor is ever estimated: a rewrite records those that it moves.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, permutations
from math import prod
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from roundel.evaluation.probe import real_values
from roundel.ir import Array, Graph, Node, Tensor
from roundel.ir.analysis import UseDef
from roundel.passes.engine.intermediates import only_rearranges

Order: TypeAlias = tuple[int, ...] | None
Values: TypeAlias = Mapping[Tensor, Array]

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_ARITHMETIC = ("MUL", "DIV", "ADD", "SUB")
#: The random positions at which a large tensor is sampled for its sketch.
_SKETCH_INDICES = np.random.default_rng(0).integers(1 << 40, size=256)
_MAX_PERMUTED_RANK = 5
#: Fewer elements could agree by chance.
_MIN_ELEMENTS = 8
#: How many nodes may have been folded into one.
_MAX_FOLDED_NODES = 4
# Errors are mean squared errors, relative to the tensor's variance.
_NEAR, _ROUNDING = 1 / 16, 1e-11
#: How many times smaller an error must be for values to overrule the graph.
_OVERRULE_FACTOR = 4
#: A guessed match is dropped if its error is _SPIKE times the error before it, and yet the error
#: after it is under _RECOVERY times that.
_SPIKE, _RECOVERY = 1000, 30


class TensorMatch(NamedTuple):
    """A tensor of the first model, and the transpose that gives it the second's layout."""

    tensor: Tensor
    order: Order = None


def permuted(array: Array, order: Order) -> Array:
    return array if order is None else array.transpose(order)


def _permutations_to(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Order]:
    """Yields the permutations, with None for a reshape, that turn one shape into the other."""
    if prod(shape) == prod(wanted):
        yield None
        if sorted(shape) == sorted(wanted) and len(shape) <= _MAX_PERMUTED_RANK:
            fitting = (
                p for p in permutations(range(len(shape))) if _is_real_transpose(shape, p, wanted)
            )
            yield from fitting


def _is_real_transpose(
    shape: tuple[int, ...], order: tuple[int, ...], wanted: tuple[int, ...]
) -> bool:
    long = [axis for axis in order if shape[axis] != 1]
    return tuple(shape[axis] for axis in order) == wanted and long != sorted(long)


def _sketch(array: Array) -> Array:
    values = (
        array.reshape(-1)
        if array.size <= _SKETCH_INDICES.size
        else array.flat[_SKETCH_INDICES % array.size]
    )
    return np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0)


def best_match(tensor: Tensor, first: Array, second: Array) -> TensorMatch | None:
    """Finds the permutation that best aligns two corresponding tensors, if there is one."""
    if first.shape == second.shape:
        return TensorMatch(tensor)
    orders = list(_permutations_to(first.shape, second.shape))
    if len(orders) > 1 and first.size:
        wanted = _sketch(second)
        orders.sort(key=lambda order: np.square(_sketch(permuted(first, order)) - wanted).sum())
    return TensorMatch(tensor, orders[0]) if orders else None


def match_tensors(
    graphs: tuple[Graph, Graph],
    values: tuple[Values, Values],
    ports: Iterable[tuple[Tensor, Tensor]],
    intermediates: Collection[Tensor] = (),
    sources: Mapping[Tensor, str] = MappingProxyType({}),
) -> dict[Tensor, TensorMatch]:
    """Returns the matches of the second graph's tensors. `ports` pairs the inputs and outputs.

    `intermediates` are the tensors of either graph that the optimizer is known to have added.
    Those in `sources` go by the name of the tensor that they are a multiple of, and `values` has
    them without that factor.
    """
    matcher = _TensorMatcher(graphs, values)
    first, second = (_by_unique_name(tensors, sources) for tensors in values)
    for pair in (*ports, *((first[name], second[name]) for name in second if name in first)):
        if pair[1] not in matcher.matches and (match := matcher.aligned(*pair)):
            matcher.matches[pair[1]] = match
    matcher.propagate_through_conversions()
    certain = set(matcher.matches)
    interface = {tensor.name for tensor in (*graphs[1].inputs, *graphs[1].outputs)}
    matcher.guess(intermediates, share_names=bool(first.keys() & second.keys() - interface))
    matcher.drop_spikes(certain)
    return matcher.matches


def _by_unique_name(tensors: Iterable[Tensor], sources: Mapping[Tensor, str]) -> dict[str, Tensor]:
    named: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        named[sources.get(tensor, tensor.name)].append(tensor)
    return {name: found[0] for name, found in named.items() if name and len(found) == 1}


def _is_copy(node: Node) -> bool:
    return only_rearranges(node) or node.op in CONVERSIONS


def _same_constants(first: Node, second: Node) -> bool:
    """Whether two nodes' constants are equal in some layout, to within a quantization step."""
    for a, b in zip(first.operands, second.operands, strict=False):
        if a.value is None and b.value is None:
            continue
        if a.value is None or b.value is None or a.size != b.size:
            return False
        step = max(t.scales.max() if t.is_quantized else 0 for t in (a, b))
        mine, theirs = (np.sort(real_values(v, t), None) for v, t in ((a.value, a), (b.value, b)))
        if not np.allclose(mine, theirs, atol=step, equal_nan=True):
            return False
    return True


def _is_new_step(node: Node, counterparts: Iterable[Node]) -> bool:
    """Whether a node scales or shifts by a constant that none of its counterparts has."""
    if node.op not in _ARITHMETIC or all(tensor.data is None for tensor in node.operands):
        return False
    return not any(_same_constants(other, node) for other in counterparts)


def _same_function(first: Node, second: Node) -> bool:
    """Whether two nodes of one kind must give the same values from the same inputs."""
    mine, theirs = (dict(node.options.fields) if node.options else {} for node in (first, second))
    has_constants = any(t.data is not None for t in (*first.operands, *second.operands))
    return not has_constants and all(np.array_equal(mine[k], theirs.get(k, ())) for k in mine)


class _TensorMatcher:
    def __init__(self, graphs: tuple[Graph, Graph], values: tuple[Values, Values]) -> None:
        first, self.second = graphs
        self.first_values, self.second_values = values
        self.matches: dict[Tensor, TensorMatch] = {}
        #: The tensors of either graph that no guess may involve.
        self._excluded: set[Tensor] = set()
        #: For a tensor of the first graph, the only tensors of the second that may match it.
        self._reserved: dict[Tensor, set[Tensor]] = {}
        self._operators = {t: node.kind for t, node in UseDef.of(first).producers.items()}
        self._sketches: dict[tuple[int, ...], tuple[list[TensorMatch], Array]] = {}
        #: The source of each QUANTIZE or DEQUANTIZE result in the first graph, and the inverse.
        self._origins: dict[Tensor, Tensor] = {}
        self._forms: dict[Tensor, list[Tensor]] = defaultdict(list)
        #: The first graph's nodes, by the computed tensors that they read.
        self._consumers: dict[tuple[Tensor, ...], list[Node]] = defaultdict(list)
        for node in first.nodes:
            read = self._skip_conversions(t for t in node.operands if t in self.first_values)
            if node.op in CONVERSIONS and read:
                self._origins[node.outputs[0]] = read[0]
                self._forms[read[0]].append(node.outputs[0])
            else:
                self._consumers[read].append(node)

    def _skip_conversions(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._origins.get(tensor, tensor) for tensor in tensors)

    def aligned(self, first: Tensor, second: Tensor) -> TensorMatch | None:
        if first in self.first_values and second in self.second_values:
            return best_match(first, self.first_values[first], self.second_values[second])
        return None

    def _error(self, tensor: Tensor, match: TensorMatch) -> float:
        first_sketch = _sketch(permuted(self.first_values[match.tensor], match.order))
        second_sketch = _sketch(self.second_values[tensor])
        return (
            float(np.square(first_sketch - second_sketch).mean() / (second_sketch.var() or 1))
            if first_sketch.size
            else 0
        )

    def propagate_through_conversions(self) -> None:
        conversions = [node for node in self.second.nodes if node.op in CONVERSIONS]
        ends = [(node.operands[0], node.outputs[0]) for node in conversions]
        for known, other in (*ends, *(pair[::-1] for pair in reversed(ends))):
            if known in self.matches and other in self.second_values and other not in self.matches:
                self.matches[other] = self._converted(other, self.matches[known])

    def _converted(self, tensor: Tensor, known: TensorMatch) -> TensorMatch:
        """Matches a converted tensor. The first graph may convert it differently, or not."""
        (origin,) = self._skip_conversions([known.tensor])
        forms = (t for t in (*self._forms[origin], origin) if t in self.first_values)
        matches = [known._replace(tensor=form) for form in forms]
        return min(matches, key=lambda m: (self._error(tensor, m), m.tensor.dtype != tensor.dtype))

    def guess(self, intermediates: Collection[Tensor], *, share_names: bool) -> None:
        """Matches by structure and by value.

        If the graphs share names, one was made from the other. A scale or a shift under a new name
        is then a rewrite's own step, unless the first graph has it too.
        """
        self._excluded.update(intermediates)
        if share_names:
            self._reserve_matched()
        taken = {match.tensor for match in self.matches.values()}
        for node in self.second.nodes:
            inputs = [self.matches.get(t) for t in node.operands if t in self.second_values]
            read = self._skip_conversions(match.tensor for match in inputs if match)
            counterparts = [
                counterpart
                for counterpart in (self._consumers[read] if all(inputs) else ())
                if (counterpart.kind, len(counterpart.outputs)) == (node.kind, len(node.outputs))
            ]
            if self._copies_excluded(node) or (share_names and _is_new_step(node, counterparts)):
                self._excluded.update(node.outputs)
            if not self._excluded.isdisjoint(node.outputs):
                counterparts = [other for other in counterparts if _same_function(other, node)]
            for number, tensor in enumerate(node.outputs):
                if tensor in self.matches or tensor not in self.second_values:
                    continue
                structural = (
                    t.outputs[number] for t in counterparts if t.outputs[number] not in taken
                )
                if node.op in CONVERSIONS and inputs and inputs[0]:
                    self.matches[tensor] = self._converted(tensor, inputs[0])
                elif match := self._guess(tensor, node.kind, structural):
                    self.matches[tensor] = match
                    taken.add(match.tensor)

    def _reserve_matched(self) -> None:
        """Keeps each matched tensor for the copies of its match, however near others come."""
        copies: dict[Tensor, set[Tensor]] = {}
        for node in filter(_is_copy, self.second.nodes):
            source, result = node.operands[0], node.outputs[0]
            copies[result] = copies.setdefault(source, {source})
            copies[result].add(result)
        for tensor, match in self.matches.items():
            self._reserved.setdefault(match.tensor, set()).update(copies.get(tensor, ()))

    def _copies_excluded(self, node: Node) -> bool:
        sources = node.operands[:1] if _is_copy(node) else ()
        return any(t in self._excluded and t not in self.matches for t in sources)

    def _guess(
        self, tensor: Tensor, operator: str, structural: Iterable[Tensor]
    ) -> TensorMatch | None:
        counterpart, error = self._closest(tensor, structural)
        if tensor in self._excluded:
            return counterpart
        # The node may have had later ones folded into it, such as a scale or an activation.
        other, other_error = self._closest(
            tensor, self._downstream(counterpart.tensor) if counterpart else ()
        )
        if min(error, other_error) >= _NEAR:
            other, other_error = self._closest_of_all(tensor, operator)
        if other and tensor not in self._reserved.get(other.tensor, [tensor]):
            return counterpart
        return other if other_error < min(_NEAR, error / _OVERRULE_FACTOR) else counterpart

    def _downstream(self, tensor: Tensor, depth: int = _MAX_FOLDED_NODES) -> Iterator[Tensor]:
        consumers = self._consumers[tensor,] if depth else []
        for output in (
            output for node in consumers[:_MAX_FOLDED_NODES] for output in node.outputs[:1]
        ):
            yield output
            yield from self._downstream(output, depth - 1)

    def _closest(
        self, tensor: Tensor, others: Iterable[Tensor]
    ) -> tuple[TensorMatch | None, float]:
        allowed = (other for other in others if other not in self._excluded)
        matches = filter(None, (self.aligned(other, tensor) for other in allowed))
        scored = ((match, self._error(tensor, match)) for match in matches)
        return min(scored, key=lambda pair: pair[1], default=(None, np.inf))

    def _closest_of_all(self, tensor: Tensor, operator: str) -> tuple[TensorMatch | None, float]:
        array = self.second_values[tensor]
        if array.size < _MIN_ELEMENTS or not (sketch := _sketch(array)).var():
            return None, np.inf
        candidates, sketches = self._candidates(array.shape)
        if not candidates:
            return None, np.inf
        errors = np.square(sketches - sketch).mean(axis=1) / sketch.var()
        # A reshape has its input's values, so several may be as near.
        nearest = [candidates[number] for number in np.flatnonzero(errors == errors.min())]
        alike = (match for match in nearest if self._operators.get(match.tensor) == operator)
        return next(chain(alike, nearest), None), float(errors.min())

    def _candidates(self, shape: tuple[int, ...]) -> tuple[list[TensorMatch], Array]:
        if shape not in self._sketches:
            values = self.first_values
            found = [
                TensorMatch(t, order)
                for t in values
                if t not in self._excluded
                for order in _permutations_to(values[t].shape, shape)
            ]
            sketches = [_sketch(permuted(values[tensor], order)) for tensor, order in found]
            self._sketches[shape] = found, np.array(sketches)
        return self._sketches[shape]

    def drop_spikes(self, certain: set[Tensor]) -> None:
        """Drops guesses whose error vanishes just after them, such as a product before its bias."""
        if certain.issuperset(self.matches):
            return
        errors = {tensor: self._error(tensor, match) for tensor, match in self.matches.items()}
        later: dict[Tensor, list[float]] = defaultdict(list)
        for node in reversed(self.second.nodes):
            for output in node.outputs:
                onward = [errors[output], *later[output]] if output in errors else later[output]
                later.update(dict.fromkeys(node.operands, onward[:_MAX_FOLDED_NODES]))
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
