"""Implements the map-reduce job that runs two models on samples and accumulates their errors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from roundel.compiler.program import Port
from roundel.data import Sample
from roundel.errors import ModelError, located
from roundel.evaluation.accuracy import AccuracyCounts, count_correct
from roundel.evaluation.equalization_record import channel_factors
from roundel.evaluation.input_pairing import match_ports
from roundel.evaluation.metrics import Difference, ErrorSums, measure, to_difference
from roundel.evaluation.probe import ActivationProbe, activations, real_values
from roundel.evaluation.tensor_matching import (
    CONVERSIONS,
    TensorMatch,
    best_match,
    match_tensors,
    permuted,
)
from roundel.ir import Array, DType, Model, Tensor

#: Floats below this pad a MAX_POOL_2D's input, for which a type's least value does as well.
_PADDING = -1e30

_Values = dict[Tensor, Array]


class ProbedModel:
    """One of the two models, with a probe of its tensors and its equalization factors."""

    def __init__(self, model: Model, name: str, layers: bool) -> None:
        self.name, self.graph = name, model.main
        inner = activations(self.graph) if layers else []
        self.probe = ActivationProbe(model, list(dict.fromkeys([*self.graph.outputs, *inner])))
        with located(name):
            named = channel_factors(model)
        self.factors = {
            tensor: named[tensor.name]
            for tensor in inner
            if tensor.name in named and tensor.shape[-1:] == named[tensor.name].shape
        }
        for node in self.graph.nodes:
            if node.op in CONVERSIONS and node.operands[0] in self.factors:
                self.factors.setdefault(node.outputs[0], self.factors[node.operands[0]])

    def runs(self, samples: Iterable[Sample]) -> Iterator[_Values]:
        with located(self.name):
            for values in self.probe.runs(samples):
                yield dict(zip(self.probe.tensors, values, strict=True))

    def original(self, tensor: Tensor, stored: Array) -> Array:
        """Returns the real values, as they were before any equalization."""
        real = real_values(stored, tensor)
        return real / self.factors[tensor] if tensor in self.factors else real


class _Pair(NamedTuple):
    first: TensorMatch
    second: Tensor
    is_output: bool

    def difference(self, tally: ErrorSums, operator: str) -> Difference:
        first, second = self.first.tensor, self.second
        scale = Port.of(second).scale or Port.of(first).scale
        return to_difference(
            tally, (first.name, second.name), operator, scale, is_output=self.is_output
        )


class ComparisonTotals(NamedTuple):
    tallies: list[ErrorSums]
    samples: int
    first_counts: AccuracyCounts = AccuracyCounts()
    second_counts: AccuracyCounts = AccuracyCounts()

    def merged(self, other: "ComparisonTotals") -> "ComparisonTotals":
        return ComparisonTotals(
            list(map(ErrorSums.merged, self.tallies, other.tallies)),
            self.samples + other.samples,
            self.first_counts.merged(other.first_counts),
            self.second_counts.merged(other.second_counts),
        )


class ComparisonJob:
    """Matches the models' tensors on one sample, then sums their errors over any chunk."""

    def __init__(
        self, models: tuple[ProbedModel, ProbedModel], first_sample: Sample, layers: bool
    ) -> None:
        self.first, self.second = models
        first, second = self.first.graph, self.second.graph
        (probed,) = self._runs([first_sample])
        first_values, second_values = (
            {tensor: model.original(tensor, stored) for tensor, stored in values.items()}
            for model, values in zip(models, probed, strict=True)
        )
        outputs = _pair_ports(first.outputs, second.outputs)
        #: The second model's outputs that have no error to measure.
        self.texts = [b for a, b in outputs if DType.STRING in (a.dtype, b.dtype)]
        outputs = [(a, b) for a, b in outputs if b not in self.texts]
        self.pairs = [_output_pair(a, b, first_values[a], second_values[b]) for a, b in outputs]
        if layers:
            ports = [*outputs, *_pair_ports(first.inputs, second.inputs)]
            matches = match_tensors((first, second), (first_values, second_values), ports)
            inner = (t for t in second_values if t in matches and t not in second.outputs)
            self.pairs += [_Pair(matches[tensor], tensor, False) for tensor in inner]

    def _runs(self, samples: list[Sample]) -> Iterator[tuple[_Values, _Values]]:
        count = len(self.first.graph.inputs)
        return zip(
            self.first.runs(sample._replace(arrays=sample.arrays[:count]) for sample in samples),
            self.second.runs(sample._replace(arrays=sample.arrays[count:]) for sample in samples),
            strict=True,
        )

    def __call__(self, samples: list[Sample]) -> ComparisonTotals:
        pairs = zip(samples, self._runs(samples), strict=True)
        return reduce(
            ComparisonTotals.merged, (self._measure_sample(sample, *both) for sample, both in pairs)
        )

    def _measure_sample(
        self, sample: Sample, first_values: _Values, second_values: _Values
    ) -> ComparisonTotals:
        tallies: list[ErrorSums] = []
        counts = AccuracyCounts(), AccuracyCounts()
        for (tensor, order), second, is_output in self.pairs:
            a = permuted(self.first.original(tensor, first_values[tensor]), order)
            b = real_values(second_values[second], second)
            if a.size != b.size:
                tallies.append(ErrorSums.empty())
                continue
            # Errors and ranges include the second model's equalization, as its scales do.
            a = a.reshape(b.shape)
            a = a * self.second.factors[second] if second in self.second.factors else a
            if second.is_quantized and second_values[second].dtype.kind in "iu" and not is_output:
                # Symmetric quantization stops one step above the type's minimum.
                is_least = second_values[second] <= np.iinfo(second_values[second].dtype).min + 1
                a = np.where((a < _PADDING) & is_least, b, a)
            if is_output and not counts[0].labels:
                counts = count_correct(a, sample.labels), count_correct(b, sample.labels)
            tallies.append(measure(a, b, is_output=is_output))
        return ComparisonTotals(tallies, 1, *counts)


def _pair_ports(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(first, match_ports(first, second), strict=True)
    return [(tensor, second[number]) for tensor, number in pairs if number < len(second)]


def _output_pair(first: Tensor, second: Tensor, first_values: Array, second_values: Array) -> _Pair:
    match = best_match(first, first_values, second_values)
    # Otherwise the data decides the size, which may agree on other samples.
    if match is None and first.static_shape != second.static_shape:
        raise ModelError(f"the outputs {first} and {second} cannot be compared")
    return _Pair(match or TensorMatch(first), second, True)
