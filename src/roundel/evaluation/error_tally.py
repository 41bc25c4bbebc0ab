"""Implements the map-reduce job that runs two models on samples and accumulates their errors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from roundel.compiler.program import Port
from roundel.data import Sample
from roundel.errors import ModelError, located
from roundel.evaluation.accuracy import AccuracyCounts, count_correct
from roundel.evaluation.input_pairing import match_ports
from roundel.evaluation.metrics import Difference, ErrorSums, measure, to_difference
from roundel.evaluation.part_errors import Part, PartSums
from roundel.evaluation.parts import PartFinder
from roundel.evaluation.probe import ActivationProbe, real_values
from roundel.evaluation.ranked_rows import pair_rows, rankings
from roundel.evaluation.rewrite_record import RewriteRecord
from roundel.evaluation.shared_probe import SharedProbe, result_tensors
from roundel.evaluation.subgraphs import activations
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
    """One of the two models, with a probe of its tensors and the factors that they have gained."""

    def __init__(
        self,
        source: Model | SharedProbe,
        name: str,
        layers: bool,
        *,
        is_first: bool = False,
        brief: bool = False,
    ) -> None:
        self._shared = source if isinstance(source, SharedProbe) and not layers else None
        model = source.model if isinstance(source, SharedProbe) else source
        self.name, self.graph = name, model.main
        inner = activations(self.graph) if layers else []
        #: The tensors that may be compared.
        self.tensors = list(dict.fromkeys([*self.graph.outputs, *inner]))
        # The first model also shows how its outputs are assembled and ranked.
        extra = result_tensors(self.graph) if is_first else []
        self.probe = ActivationProbe(
            model, list(dict.fromkeys([*self.tensors, *extra])), brief=brief
        )
        with located(name):
            record = RewriteRecord.of(model)
        self.intermediates = {tensor for tensor in inner if tensor.name in record.intermediates}
        named = record.factors
        self.factors = {
            tensor: named[tensor.name]
            for tensor in inner
            if tensor.name in named and tensor.shape[-1:] == named[tensor.name].shape
        }
        #: The name that each rescaled tensor had in the original.
        self.sources: dict[Tensor, str] = {}
        for tensor in inner:
            if tensor.name in record.rescaled:
                self.sources[tensor], factor = record.rescaled[tensor.name]
                self.factors[tensor] = self.factors.get(tensor, np.ones(())) * factor
        for node in self.graph.nodes:
            if node.op in CONVERSIONS and node.operands[0] in self.factors:
                self.factors.setdefault(node.outputs[0], self.factors[node.operands[0]])

    def runs(self, samples: Iterable[Sample]) -> Iterator[_Values]:
        with located(self.name):
            runs = self._shared.result_runs if self._shared else self.probe.runs
            for values in runs(samples):
                yield dict(zip(self.probe.tensors, values, strict=True))

    def original(self, tensor: Tensor, stored: Array) -> Array:
        """Returns the real values, as they were before they gained any factor."""
        real = real_values(stored, tensor)
        return real / self.factors[tensor] if tensor in self.factors else real


class _Pair(NamedTuple):
    first: TensorMatch
    second: Tensor
    is_output: bool

    def difference(self, tally: ErrorSums, operator: str, parts: tuple[Part, ...]) -> Difference:
        first, second = self.first.tensor, self.second
        scale = Port.of(second).scale or Port.of(first).scale
        return to_difference(
            tally, (first.name, second.name), operator, scale, is_output=self.is_output, parts=parts
        )


class ComparisonTotals(NamedTuple):
    tallies: list[ErrorSums]
    #: By the outputs' places in `ComparisonJob.pairs`.
    parts: dict[int, PartSums]
    samples: int
    first_counts: AccuracyCounts = AccuracyCounts()
    second_counts: AccuracyCounts = AccuracyCounts()

    def merged(self, other: "ComparisonTotals") -> "ComparisonTotals":
        return ComparisonTotals(
            list(map(ErrorSums.merged, self.tallies, other.tallies)),
            {number: sums.merged(other.parts[number]) for number, sums in self.parts.items()},
            self.samples + other.samples,
            self.first_counts.merged(other.first_counts),
            self.second_counts.merged(other.second_counts),
        )


class ComparisonJob:
    """Matches the models' tensors on one sample, then sums their errors over any chunk."""

    def __init__(
        self, models: tuple[ProbedModel, ProbedModel], samples: Iterable[Sample], layers: bool
    ) -> None:
        self.first, self.second = models
        first, second = self.first.graph, self.second.graph
        samples = iter(samples)
        first_sample = next(samples)
        (probed,) = self._runs([first_sample])
        count = len(first.inputs)
        later = self.first.runs(s._replace(arrays=s.arrays[:count]) for s in samples)
        self._parts = PartFinder(first).parts(chain(probed[:1], later))
        self._rankings = rankings(first)
        first_values, second_values = (
            {tensor: model.original(tensor, values[tensor]) for tensor in model.tensors}
            for model, values in zip(models, probed, strict=True)
        )
        outputs = _pair_ports(first.outputs, second.outputs)
        #: The second model's outputs that have no error to measure.
        self.texts = [b for a, b in outputs if DType.STRING in (a.dtype, b.dtype)]
        outputs = [(a, b) for a, b in outputs if b not in self.texts]
        self.pairs = [_output_pair(a, b, first_values[a], second_values[b]) for a, b in outputs]
        if layers:
            ports = [*outputs, *_pair_ports(first.inputs, second.inputs)]
            intermediates = self.first.intermediates | self.second.intermediates
            values = first_values, second_values
            sources = self.first.sources | self.second.sources
            matches = match_tensors((first, second), values, ports, intermediates, sources)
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
            # Errors and ranges include the second model's factors, as its scales do.
            a = a.reshape(b.shape)
            a = a * self.second.factors[second] if second in self.second.factors else a
            if second.is_quantized and second_values[second].dtype.kind in "iu" and not is_output:
                # Symmetric quantization stops one step above the type's minimum.
                is_least = second_values[second] <= np.iinfo(second_values[second].dtype).min + 1
                a = np.where((a < _PADDING) & is_least, b, a)
            if is_output and not counts[0].labels:
                counts = count_correct(a, sample.labels), count_correct(b, sample.labels)
            tallies.append(measure(a, b, is_output=is_output))
        return ComparisonTotals(tallies, self._part_sums(first_values, second_values), 1, *counts)

    def _part_sums(self, first_values: _Values, second_values: _Values) -> dict[int, PartSums]:
        """Measures the outputs' parts, in the first model's layout and order of rows."""
        divided = {
            number: pair
            for number, pair in enumerate(self.pairs)
            if pair.is_output and pair.first.tensor in self._parts
        }
        values: dict[int, tuple[Array, Array]] = {}
        for number, (match, second, _) in divided.items():
            a = real_values(first_values[match.tensor], match.tensor)
            b = self.second.original(second, second_values[second])
            if a.size == b.size and b.dtype.kind != "c":
                aligned = np.empty(a.shape, b.dtype)
                view = permuted(aligned, match.order)
                view[...] = b.reshape(view.shape)
                values[number] = np.asarray(a), aligned
        parts = {number: self._parts[pair.first.tensor] for number, pair in divided.items()}
        paired: dict[int, tuple[Array, Array]] = {}
        for scores, outputs in self._rankings.items():
            ranked = {n: both for n, both in values.items() if divided[n].first.tensor in outputs}
            paired |= pair_rows(real_values(first_values[scores], scores), ranked, parts)
        sums = {number: PartSums.empty(len(own.kinds)) for number, own in parts.items()}
        for number, (a, b) in values.items():
            sums[number] = PartSums.of(parts[number], a, *paired.get(number, [b]))
        return sums

    def parts(self, number: int, totals: ComparisonTotals) -> tuple[Part, ...]:
        """Returns the parts of one of `pairs`. Only outputs of real numbers have any."""
        if number not in totals.parts:
            return ()
        parts = self._parts[self.pairs[number].first.tensor]
        return totals.parts[number].to_parts(parts, totals.samples)


def _pair_ports(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(first, match_ports(first, second), strict=True)
    return [(tensor, second[number]) for tensor, number in pairs if number < len(second)]


def _output_pair(first: Tensor, second: Tensor, first_values: Array, second_values: Array) -> _Pair:
    match = best_match(first, first_values, second_values)
    # Otherwise the data decides the size, which may agree on other samples.
    if match is None and first.static_shape != second.static_shape:
        raise ModelError(f"the outputs {first} and {second} cannot be compared")
    return _Pair(match or TensorMatch(first), second, True)
