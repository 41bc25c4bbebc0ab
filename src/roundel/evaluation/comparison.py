"""Runs two models on the same samples, and reports the error of their outputs and layers.

Tensors are matched on the first sample; after that only sums and extremes are kept.
"""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass
from math import isfinite
from numbers import Real
from typing import Any

from roundel.data import Dataset
from roundel.errors import ModelError, OptionError
from roundel.evaluation.error_tally import ComparisonJob, ComparisonTotals, ProbedModel
from roundel.evaluation.input_pairing import paired_data
from roundel.evaluation.map_reduce import map_merge
from roundel.evaluation.metrics import Difference
from roundel.evaluation.shared_probe import SharedProbe
from roundel.evaluation.subgraphs import activations
from roundel.files import PathLike
from roundel.ir import DType, Model, Tensor
from roundel.ir.analysis import UseDef
from roundel.progress import Progress

#: The SQNR in decibels below which a layer has diverged: an error of 10%, or of 0.1% if neither
#: model has anything of lower precision than float32.
ROUGH_THRESHOLD = 20.0
FLOAT_THRESHOLD = 60.0


class NothingToCompareError(ModelError):
    """No output of the two models has an error that can be measured."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The errors of a second model against a first. Layers are in the second's order."""

    samples: int
    outputs: tuple[Difference, ...]
    #: Each model's share of labels that it gets right, if the data has any.
    accuracy: tuple[float, float] | None
    threshold: float
    #: The second model's tensors for which the first has no match.
    unmatched: tuple[str, ...]
    _second: Model
    _layers: dict[Tensor, Difference]
    _output_tensors: tuple[Tensor, ...]
    _names: tuple[str, str]

    def __repr__(self) -> str:
        outputs = ", ".join(f"{output.name!r} {output.sqnr:.1f} dB" for output in self.outputs)
        return f"<roundel.Comparison on {self.samples} samples: {outputs}>"

    @property
    def layers(self) -> tuple[Difference, ...]:
        return tuple(self._layers.values())

    @property
    def first_divergence(self) -> Difference | None:
        return next((layer for layer in self.layers if not layer.sqnr >= self.threshold), None)

    def to_json(self) -> dict[str, Any]:
        diverged = self.first_divergence
        return {
            "samples": self.samples,
            "outputs": [output.to_json() for output in self.outputs],
            "accuracy": list(self.accuracy) if self.accuracy else None,
            "threshold": self.threshold,
            "first_divergence": diverged.name if diverged else None,
            "layers": [layer.to_json() for layer in self.layers],
            "unmatched": list(self.unmatched),
        }

    def save_html(self, path: PathLike) -> None:
        """Writes one page, which needs no other file and no network."""
        from roundel.evaluation.page import write_page
        from roundel.evaluation.page.content import PageComparison, page_content

        outputs = dict(zip(self._output_tensors, self.outputs, strict=True))
        findings = PageComparison(self._names[0], self.to_json(), self._layers, outputs)
        write_page(path, page_content(self._second, self._names[1], findings))


def compare(
    source: Model | SharedProbe,
    second: Model,
    data: object,
    *,
    second_data: object = None,
    layers: bool = True,
    threshold: float | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
    names: tuple[str, str] = ("the first model", "the second model"),
) -> Comparison:
    first = source.model if isinstance(source, SharedProbe) else source
    if threshold is None:
        threshold = FLOAT_THRESHOLD if _is_float(first) and _is_float(second) else ROUGH_THRESHOLD
    elif not isinstance(threshold, Real) or not isfinite(threshold):
        raise OptionError(f"threshold is {threshold!r:.40}, but must be a number of decibels")
    brief = isinstance(source, SharedProbe) and isinstance(data, Dataset) and source.is_brief(data)
    models = (
        ProbedModel(source, names[0], layers, is_first=True),
        ProbedModel(second, names[1], layers, brief=brief),
    )
    if len(first.main.outputs) != len(second.main.outputs):
        raise ModelError(
            f"{names[0]} has {len(first.main.outputs)} outputs, "
            f"but {names[1]} has {len(second.main.outputs)}",
            remedy="choose the same ones with roundel edit --outputs",
        )
    dataset = paired_data(models[0].probe.inputs, models[1].probe.inputs, data, second_data)
    job = ComparisonJob(models, dataset, layers)
    chunk_size = max(model.probe.chunk_size for model in models)
    totals = map_merge(job, ComparisonTotals.merged, dataset, executor, progress, chunk_size)

    operators = {tensor: node.kind for tensor, node in UseDef.of(second.main).producers.items()}
    found = [
        (pair, pair.difference(tally, operators.get(pair.second, "INPUT"), job.parts(n, totals)))
        for n, (pair, tally) in enumerate(zip(job.pairs, totals.tallies, strict=True))
    ]
    outputs = [(pair.second, difference) for pair, difference in found if pair.is_output]
    _warn_of_unmeasured(job.texts, [difference for _, difference in outputs])
    outputs = [(tensor, difference) for tensor, difference in outputs if difference.samples]
    _warn_of_gaps([difference for _, difference in outputs], totals)
    by_tensor = {pair.second: difference for pair, difference in found if difference.samples}
    inner = activations(second.main) if layers else []
    return Comparison(
        totals.samples,
        tuple(difference for _, difference in outputs),
        _accuracy(totals),
        float(threshold),
        tuple(tensor.name for tensor in inner if tensor not in by_tensor),
        second,
        {tensor: by_tensor[tensor] for tensor in inner if tensor in by_tensor},
        tuple(tensor for tensor, _ in outputs),
        names,
    )


def _is_float(model: Model) -> bool:
    tensors = model.all_tensors
    plain = (DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL, DType.STRING, DType.RESOURCE)
    return all(tensor.dtype in plain for tensor in tensors)


def _warn_of_unmeasured(texts: list[Tensor], outputs: list[Difference]) -> None:
    """Warns of the outputs whose error cannot be measured, or raises if there are no others."""
    reasons = [f"output {tensor.name!r} is text, which has no error to measure" for tensor in texts]
    reasons += [
        f"output {output.name!r} never has the same size in both models"
        for output in outputs
        if not output.samples
    ]
    if reasons and not any(output.samples for output in outputs):
        raise NothingToCompareError(reasons[0])
    for reason in reasons:
        warnings.warn(f"{reason}, so it is left out", stacklevel=1)


def _warn_of_gaps(outputs: list[Difference], totals: ComparisonTotals) -> None:
    for output in outputs:
        if output.samples < totals.samples:
            warnings.warn(
                f"output {output.name!r} has another size in each model on "
                f"{totals.samples - output.samples} samples, which its error leaves out",
                stacklevel=1,
            )
        if output.samples_with_nan:
            warnings.warn(
                f"output {output.name!r} has NaN on {output.samples_with_nan} samples", stacklevel=1
            )


def _accuracy(totals: ComparisonTotals) -> tuple[float, float] | None:
    first, second = totals.first_counts, totals.second_counts
    if first.unknown_labels:
        warnings.warn(
            f"there is no accuracy, since {first.unknown_labels} of the {first.labels} labels "
            "are not classes that the models have",
            stacklevel=1,
        )
    if first.accuracy is None or second.accuracy is None:
        return None
    return first.accuracy, second.accuracy
