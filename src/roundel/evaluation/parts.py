"""Divides each output into the parts that have a range of their own, such as boxes and scores.

The graph's structure proposes the divisions or, where it has none, runs of indices along an axis
do. Pieces of one kind and of like ranges are then joined again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from roundel.data import Sample
from roundel.evaluation.part_tracing import PartTracer
from roundel.evaluation.probe import ActivationProbe, real_values
from roundel.ir import Array, Graph, Model, Tensor

#: Ranges are unlike if one is this many times the other.
UNLIKE = 8.0
#: A score counts if it is at least this share of the top score.
TOP_SHARE = 0.1
#: Scores are sparse if their median is under this share of the top score.
_SPARSE = 0.02
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 16
_MOST_ELEMENTS = 1 << 22
#: An index needs this many values to have a range.
_FEWEST_VALUES = 12
#: An axis this short may hold unrelated quantities. On a longer one, a wide index is an outlier.
_SHORT_AXIS = 8
_MOST_RUNS = 4


class Kind(StrEnum):
    VALUES = "values"
    #: From 0 to 1 and mostly near 0, so that only the top ones count.
    SCORES = "scores"
    WHOLE = "whole numbers"


@dataclass(frozen=True, eq=False)
class OutputParts:
    kinds: tuple[Kind, ...]
    #: The greatest magnitude that each part was seen to have.
    peaks: tuple[float, ...]
    #: Each element's part. It has a length of 1 on the axes along which that does not change.
    layout: Array

    def regions(self, shape: tuple[int, ...]) -> Array:
        """Returns each element's part. An output of a shape that the layout lacks is all one."""
        lengths = zip(self.layout.shape, shape, strict=False)
        fits = self.layout.ndim == len(shape) and all(own in (1, n) for own, n in lengths)
        return np.broadcast_to(self.layout if fits else np.int8(0), shape)

    def labels(self, values: Array, other: Array | None = None) -> Array:
        """Returns each element's part, or -1 for a score that is near zero, in `other` too."""
        labels = self.regions(values.shape)
        for number, kind in enumerate(self.kinds):
            if kind is Kind.SCORES:
                inside = labels == number
                floor = TOP_SHARE * values.max(initial=0, where=inside)
                is_low = (values if other is None else np.maximum(values, np.abs(other))) < floor
                labels = np.where(inside & is_low, np.int8(-1), labels)
        return labels

    def name(self, number: int) -> str:
        """Names a part by its indices, such as `[:, 4:84, :]`, if they are one block."""
        inside, ranges = self.layout == number, []
        for axis, length in enumerate(inside.shape):
            others = tuple(n for n in range(inside.ndim) if n != axis)
            first, last = np.flatnonzero(inside.any(others))[[0, -1]]
            ranges.append((first, last + 1, length))
        if not inside[tuple(slice(start, stop) for start, stop, _ in ranges)].all():
            return f"part {number}"
        texts = (
            ":" if stop - start == length else f"{start}:{stop}" for start, stop, length in ranges
        )
        return f"[{', '.join(texts) or '...'}]"


def find_parts(model: Model, samples: Iterable[Sample]) -> dict[Tensor, OutputParts]:
    """Returns the parts of each output of real numbers, from the first few samples."""
    finder = PartFinder(model.main)
    probe = ActivationProbe(model, finder.tensors)
    runs = probe.runs(samples)
    return finder.parts(dict(zip(probe.tensors, values, strict=True)) for values in runs)


class PartFinder:
    """Does what `find_parts` does, for a caller that has a probe already."""

    def __init__(self, graph: Graph) -> None:
        self._tracer = PartTracer(graph)
        self._outputs = [t for t in graph.outputs if t.dtype.numpy.kind in "biuf"]
        #: The tensors to probe.
        self.tensors = list(dict.fromkeys([*graph.outputs, *self._tracer.tensors]))

    def parts(self, runs: Iterable[Mapping[Tensor, Array]]) -> dict[Tensor, OutputParts]:
        seen = [
            ({t: _finite(real_values(run[t], t)) for t in self._outputs}, self._tracer.origins(run))
            for run in self._enough(runs)
        ]
        return {
            tensor: _divide(
                [values[tensor] for values, _ in seen],
                [origins[tensor] for _, origins in seen if tensor in origins],
            )
            for tensor in self._outputs
        }

    def _enough(self, runs: Iterable[Mapping[Tensor, Array]]) -> Iterator[Mapping[Tensor, Array]]:
        elements = 0
        for count, run in enumerate(islice(runs, _MOST_SAMPLES), 1):
            yield run
            sizes = [run[tensor].size for tensor in self._outputs]
            elements += sum(sizes)
            has_short = any(1 < size <= _SHORT_AXIS for size in sizes)
            if elements >= _MOST_ELEMENTS or (count >= _FEWEST_SAMPLES and not has_short):
                return


def _finite(values: Array) -> Array:
    return np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0, copy=False)


class _Piece(NamedTuple):
    kind: Kind
    peak: float

    @classmethod
    def of(cls, values: Array) -> "_Piece":
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if (values == np.rint(values)).all():
            return cls(Kind.WHOLE, max(high, -low))
        is_sparse = low == 0 and high <= 1 and np.median(values) < _SPARSE * high
        return cls(Kind.SCORES if is_sparse else Kind.VALUES, max(high, -low))


def _divide(samples: Sequence[Array], origins: Sequence[Array]) -> OutputParts:
    proposals = [origins] if origins else []
    for proposal in (*proposals, *([runs] * len(samples) for runs in _runs(samples))):
        found = _joined(samples, proposal)
        if found and len(found.kinds) > 1:
            return found
    kind, peak = _Piece.of(np.concatenate([values.reshape(-1) for values in samples]))
    return OutputParts((kind,), (peak,), np.zeros((), np.int8))


def _joined(samples: Sequence[Array], origins: Sequence[Array]) -> OutputParts | None:
    """Joins like pieces into parts. Returns None if their places change between the samples."""
    origins = [_collapsed(labels) for labels in origins]
    pairs = [(v, np.broadcast_to(o, v.shape)) for v, o in zip(samples, origins, strict=True)]
    numbers = np.unique(np.concatenate([labels.reshape(-1) for labels in origins]))
    if numbers.size < 2:
        return None
    pieces = {n: _Piece.of(np.concatenate([v[o == n] for v, o in pairs])) for n in numbers}
    has_scores = any(piece.kind is Kind.SCORES for piece in pieces.values())
    # Each part goes by its widest piece. Zeros go with the first part, the widest of all.
    parts: list[_Piece] = []
    part_of = np.zeros(numbers[-1] + 1, np.int8)
    for number, piece in sorted(pieces.items(), key=lambda item: -item[1].peak):
        if not piece.peak:
            continue
        # A level of a detector that finds nothing has low scores, which need not be sparse.
        is_faint = has_scores and piece.kind is Kind.VALUES and piece.peak < TOP_SHARE
        kind = Kind.SCORES if is_faint else piece.kind
        alike = (
            n
            for n, part in enumerate(parts)
            if part.kind is kind and (kind is Kind.SCORES or part.peak < UNLIKE * piece.peak)
        )
        part_of[number] = next(alike, len(parts))
        if part_of[number] == len(parts):
            parts.append(_Piece(kind, piece.peak))
    layout, *others = (_collapsed(part_of[labels]) for labels in origins if labels.size)
    if not parts or not all(np.array_equal(layout, other) for other in others):
        return None
    return OutputParts(tuple(p.kind for p in parts), tuple(p.peak for p in parts), layout)


def _collapsed(labels: Array) -> Array:
    """Gives a length of 1 to each axis along which the labels do not change."""
    for axis in range(labels.ndim if labels.size else 0):
        if (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels


def _runs(samples: Sequence[Array]) -> Iterator[Array]:
    """Yields labels for each axis whose indices fall into a few runs of unlike ranges."""
    samples = [values for values in samples if values.size]
    if len({values.ndim for values in samples}) != 1:
        return
    rank = samples[0].ndim
    for axis in reversed(range(rank)):
        length, *unequal = {values.shape[axis] for values in samples}
        if unequal or length < 2 or sum(v.size for v in samples) < _FEWEST_VALUES * length:
            continue
        others = tuple(n for n in range(rank) if n != axis)
        low = np.min([values.min(others) for values in samples], axis=0)
        high = np.max([values.max(others) for values in samples], axis=0)
        peaks = np.maximum(high, -low)
        is_probability = (low >= 0) & (high <= 1)
        if is_probability.all() or peaks.max() < UNLIKE * peaks.min():
            continue
        if length <= _SHORT_AXIS:
            runs = np.arange(length)
        else:
            # Outlier channels and tokens stand among signed values, or alone.
            runs = np.append(0, np.cumsum(np.diff(is_probability)))
            is_wide = (peaks >= UNLIKE).sum() > 1 and peaks[is_probability].any()
            if runs[-1] >= _MOST_RUNS or not is_wide:
                continue
        yield np.expand_dims(runs, others)
