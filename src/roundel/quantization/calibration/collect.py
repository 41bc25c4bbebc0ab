"""Runs a float model on samples, and finds a range for each activation that it computes."""

from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass
from functools import cache
from math import inf, isfinite
from typing import Any, TypeAlias

import numpy as np

from roundel.data import Dataset, Sample
from roundel.errors import OptionError
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.evaluation.subgraphs import activations
from roundel.ir import Array, DType, Graph, Model, Tensor
from roundel.ir.analysis import UseDef
from roundel.ops import declaration_of
from roundel.ops.nn.softmax import Softmax
from roundel.ops.tensor.pad import PadV2
from roundel.options import one_of, real_number, whole_number
from roundel.progress import Progress
from roundel.quantization.calibration import histogram, percentile
from roundel.quantization.calibration.moments import Moments, MomentsJob, PatchSampler
from roundel.quantization.calibration.probe_view import Probe
from roundel.quantization.calibration.ranges import Range, Ranges
from roundel.quantization.calibration.saturation import Saturation
from roundel.quantization.calibration.statistics import (
    Histogram,
    Statistics,
    add_each,
    levels_of,
    not_a_number,
)
from roundel.quantization.floats import floats_in
from roundel.quantization.node_traits import softmax_scores, sums_products
from roundel.quantization.subgraphs.observed import float_activations

ONE_METHODS = ("percentile", "moving_average")
METHODS = ("histogram", "minmax", *ONE_METHODS)
#: Values below this stand for minus infinity, as in an attention mask.
_MASKED = -1e30
#: A row of a softmax whose values all lie below this has been masked whole.
_MASKED_ROW = -1e3
#: Sixteen bits can spare one for values beyond those that were seen.
_WIDE_HEADROOM = 2.0


@dataclass(frozen=True)
class Calibration:
    method: str = "histogram"
    min_percentile: float = 1.0
    max_percentile: float = 99.0
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1

    @classmethod
    def of(cls, method: str, percentiles: object, moving_average: object) -> "Calibration":
        """Checks a user's options. Those of another method must be at their defaults."""
        numbers: list[Any] = []
        for name, pair in (("percentiles", percentiles), ("moving_average", moving_average)):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise OptionError(f"{name} is {pair!r:.60}, but must be two numbers")
            numbers += pair
        calibration = cls(method, *numbers)
        for name, part in zip(ONE_METHODS, (slice(1, 3), slice(3, 5)), strict=True):
            if calibration.method != name and astuple(calibration)[part] != astuple(cls())[part]:
                raise OptionError(
                    f"there are numbers for {name}, but the method is {calibration.method}"
                )
        return calibration

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", one_of("the method", self.method, METHODS))
        real_number("min_percentile", self.min_percentile, 0, 100)
        real_number("max_percentile", self.max_percentile, 0, 100)
        whole_number("moving_avg_batch", self.moving_avg_batch, 1)
        real_number("moving_avg_const", self.moving_avg_const, 0, 1)

    def one_ranges(self, chunks: Iterable[Array]) -> list[Range]:
        if self.method == "percentile":
            return percentile.percentiles(chunks, self.min_percentile, self.max_percentile)
        return percentile.moving_averages(chunks, self.moving_avg_batch, self.moving_avg_const)


def calibrate(
    model: Model,
    data: Dataset,
    calibration: Calibration,
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Ranges:
    """Returns the activations' ranges for eight bits."""
    return RangeObserver(model, data, calibration, executor, progress).ranges()


class RangeObserver:
    """Observes the activations in one pass over the samples, and gives ranges for any precision."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        calibration: Calibration,
        executor: Executor | None = None,
        progress: Progress | None = None,
        probe: Probe | None = None,
        moments_job: MomentsJob | None = None,
    ) -> None:
        """A `moments_job` on the same `probe` is done in the same pass, but for ONE's methods."""
        self.moments: dict[Tensor, Moments] = {}
        self._outputs = {tensor for graph in model.graphs for tensor in graph.outputs}
        self._use_def = UseDef(model.all_nodes, self._outputs)
        # ONE calibrates only the main graph.
        is_one = calibration.method in ONE_METHODS
        probed = floats_in(activations(model.main)) if is_one else float_activations(model, data)
        self.probe = probe or ActivationProbe(model, probed)
        self._fixed: dict[Tensor, Range] = {}
        self._observed: dict[Tensor, Statistics] = {}
        self._chosen = cache(self._choose)
        tensors = self.probe.tensors
        if not tensors:
            return
        if is_one:
            chunks = percentile.sample_extremes(self.probe, data, executor, progress)
            self._fixed = dict(zip(tensors, calibration.one_ranges(chunks), strict=True))
            return
        histograms = calibration.method == "histogram"
        job = _StatisticsJob(self.probe, model, moments_job, histograms=histograms)
        found, moments = map_merge(job, _merge, data, executor, progress, self.probe.chunk_size)
        if moments_job:
            self.moments = moments_job.by_output(moments)
        observed = {t: own for t, own in zip(tensors, found, strict=True) if own.samples}
        if calibration.method == "minmax":
            self._fixed = {tensor: (own.low, own.high) for tensor, own in observed.items()}
        else:
            self._observed = observed
            nodes = tuple(model.all_nodes)
            inputs = tuple(tensor for graph in model.graphs for tensor in graph.inputs)
            graph = Graph(inputs=inputs, outputs=tuple(self._outputs), nodes=nodes)
            self._saturation = Saturation(graph, observed)
            self._is_detector = self._saturation.is_detector()

    def ranges(self, wide: Container[Tensor] = ()) -> Ranges:
        """`wide` holds the tensors that are never stored in eight bits."""
        return self._fixed | {t: self._chosen(t, 16 if t in wide else 8) for t in self._observed}

    def _choose(self, tensor: Tensor, bits: int) -> Range:
        observed = self._observed[tensor]
        if bits == 8 and (exact := histogram.lattice_range(observed.levels)):
            return exact
        least, most = self._saturation.responsive_range(tensor, bits)
        floor, ceiling = histogram.output_bounds(self._use_def.producers.get(tensor))
        least, most = max(least, floor), min(most, ceiling)
        low, high = max(observed.low, least), min(observed.high, most)
        if not isfinite(low):
            return low, high
        down, up = (
            (_WIDE_HEADROOM, _WIDE_HEADROOM)
            if bits > 8
            else histogram.extrapolation_factors(observed)
        )
        if bits == 8 and observed.histogram and not self._extremes_matter(tensor):
            if self._is_detector:
                # Its answer lies in rare, strong features, and each sample shows many places.
                return min(low, 0), max(high, 0)
            low, high = histogram.least_error_range(observed.histogram, low, high)
        return max(min(low, 0) * down, min(least, 0)), min(max(high, 0) * up, most)

    def _extremes_matter(self, tensor: Tensor) -> bool:
        """Whether its extremes are the answer, as logits are: no sum of products comes after it."""
        pending, visited = [tensor], set()
        while pending:
            tensor = pending.pop()
            if tensor in self._outputs:
                return True
            for node in self._use_def.consumers(tensor):
                if declaration_of(node).ranks_values:
                    return True
                if not sums_products(node) and node not in visited:
                    visited.add(node)
                    pending += node.outputs
        return False


_Observed: TypeAlias = tuple[list[Statistics], list[Moments]]


def _merge(first: _Observed, second: _Observed) -> _Observed:
    return add_each(first[0], second[0]), add_each(first[1], second[1])


class _StatisticsJob:
    def __init__(
        self, probe: Probe, model: Model, moments_job: MomentsJob | None, *, histograms: bool
    ) -> None:
        self.probe, self.moments_job, self.histograms = probe, moments_job, histograms
        self.inputs = set(model.main.inputs)
        graph = Graph((), (), tuple(model.all_nodes))
        self.logits = {node.inputs[0] for node in graph.nodes if node.op == Softmax.name}
        self.scores = softmax_scores(graph)
        self.padded = {node.outputs[0] for node in graph.nodes if node.op == PadV2.name}
        constants = (t.value for t in graph.tensors if t.dtype is DType.FLOAT32)
        self.has_masks = any(
            value is not None and value.min(initial=0) < _MASKED for value in constants
        )

    def __call__(self, samples: Sequence[Sample]) -> _Observed:
        total: list[Statistics] = []
        sampler = PatchSampler(self.moments_job) if self.moments_job else None
        for sample, probed in zip(samples, self.probe.runs(samples), strict=True):
            pairs = zip(self.probe.tensors, probed, strict=True)
            observed = [self._statistics(sample, tensor, values) for tensor, values in pairs]
            total = add_each(total, observed) if total else observed
            if sampler:
                sampler.add(probed)
        return total, sampler.moments() if sampler else []

    def _statistics(self, sample: Sample, tensor: Tensor, values: Array) -> Statistics:
        if not values.size and tensor in self.probe.inner:
            # Its subgraph did not run.
            return Statistics(0, inf, -inf, 0, 0, Histogram.of(values), None, inf)
        values = np.asarray(values if values.size else [0], np.float32)
        low, high = float(values.min()), float(values.max())
        if np.isnan(low):
            raise not_a_number(sample, tensor, "NaN")
        if high == inf or (low == -inf and not self.has_masks and tensor not in self.scores):
            raise not_a_number(sample, tensor, "infinity")
        unmasked = values
        if low < _MASKED:
            unmasked = np.where(values < _MASKED, np.float32(0), values)
            # Padding only has to lose to every real value. A mask has no range that would do.
            low = float(unmasked.min()) if tensor in self.padded else -inf
        if not self.histograms:
            return Statistics(1, low, high, low, high)
        peaks = values.max(axis=-1) if tensor in self.logits else np.array(-inf)
        return Statistics(
            *(1, low, high, low, high),
            Histogram.of(unmasked),
            levels_of(values) if tensor in self.inputs else None,
            float(peaks.min(initial=high, where=peaks > _MASKED_ROW)),
        )
