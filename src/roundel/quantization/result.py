"""Holds a quantized model with its measured error, and decides whether its accuracy is ruined."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from math import sqrt
from typing import Any

from roundel.analysis.json_numbers import finite
from roundel.data import Dataset
from roundel.evaluation.comparison import Comparison, NothingToCompareError, compare
from roundel.evaluation.metrics import Difference
from roundel.evaluation.shared_probe import SharedProbe
from roundel.evaluation.signature_comparison import with_signatures
from roundel.ir import Model, Node
from roundel.progress import Progress
from roundel.quantization.scheme import Scheme

MAX_EVALUATION_SAMPLES = 256
_MAX_RELATIVE_ERROR = 0.3
#: Logits may share a large offset, beside which any error is small. They are ruined all the same
#: if the top-1 class mostly changes, and the error is this fraction of their range.
_MAX_ERROR_OF_RANGE = 0.03


@dataclass(frozen=True)
class QuantizationResult:
    model: Model
    #: The scheme that was applied, with any layers that a search has chosen.
    scheme: Scheme | None = None
    #: The layers that stay float, each with the reason.
    left_float: Mapping[Node, str] = field(default_factory=dict)
    #: The layers whose type is not the scheme's own, by request or by search.
    layers: Mapping[Node, str] = field(default_factory=dict)
    #: The comparison with the original, on the samples or a part of them.
    comparison: Comparison | None = None
    #: What int8 did to the model, if that is why it has another type.
    int8_accuracy_warning: str = ""
    #: Why a search has given each of some layers its type.
    reasons: Mapping[Node, str] = field(default_factory=dict)
    #: Whether the comparison's samples took no part in calibration.
    is_held_out: bool = False
    #: How many dynamic layers have each kind of transform.
    transforms: Mapping[str, int] = field(default_factory=dict)

    @property
    def _outputs(self) -> Sequence[Difference]:
        return self.comparison.outputs if self.comparison else ()

    @property
    def error(self) -> float:
        """The error of the worst output, or 0 if none was measured."""
        return max((output.error for output in self._outputs), default=0)

    def may_keep_accuracy(self, budget: float) -> bool:
        """Whether the error is within the budget, or over it by no more than chance explains."""
        least = (
            max((p.least_error for p in found.parts), default=found.error)
            for found in self._outputs
        )
        return all(error <= budget for error in least)

    def keeps_accuracy(self, budget: float) -> bool:
        """A budget overrules the usual limit on the error, but not a change of the top-1 class."""
        return self.error <= budget and (budget > _MAX_RELATIVE_ERROR or not self.ruined)

    @property
    def ruined(self) -> list[Difference]:
        # The brightest pixel of a mask or an image is no answer, as the top-1 class is.
        images = {t.name for t in self.model.main.outputs if sum(n != 1 for n in t.shape[1:]) > 1}
        return [
            found
            for found in self._outputs
            if _is_ruined(found, is_classification=found.name not in images)
        ]

    @property
    def accuracy_warning(self) -> str:
        """A description of the accuracy loss if the model is ruined, and otherwise empty."""
        return _describe_worst(self.ruined)

    @property
    def worst_output(self) -> str:
        return _describe_worst(self._outputs)

    def to_json(self) -> dict[str, Any]:
        def listed(nodes: Mapping[Node, str], key: str) -> list[dict[str, str]]:
            return [
                {
                    "name": "".join(t.name for t in node.outputs[:1]),
                    "operator": node.kind,
                    key: text,
                }
                | ({"reason": self.reasons[node]} if node in self.reasons else {})
                for node, text in nodes.items()
            ]

        found = self.comparison
        output_types = {tensor.name: str(tensor.dtype) for tensor in self.model.main.outputs}
        return {
            "to": self.scheme and self.scheme.to,
            "layers": listed(self.layers, "type"),
            "left_float": listed(self.left_float, "reason"),
            "samples": found.samples if found else 0,
            "dynamic_layers": dict(self.transforms),
            "held_out": self.is_held_out,
            "inputs": [{"name": t.name, "type": str(t.dtype)} for t in self.model.main.inputs],
            "outputs": [
                output.to_json()
                | {"type": output_types.get(output.name), "error": finite(output.error)}
                for output in self._outputs
            ],
            "accuracy": found and found.accuracy,
            "ruined": bool(self.accuracy_warning),
            "int8_rejected": self.int8_accuracy_warning or None,
        }


def evaluate(
    original: Model | SharedProbe,
    quantized: Model,
    data: Dataset,
    executor: Executor | None,
    progress: Progress,
) -> Comparison | None:
    """Compares the models' outputs.

    It only warns if they have no measurable error, as labels don't.
    """
    try:
        found = compare(
            original, quantized, data, layers=False, executor=executor, progress=progress
        )
        first = original.model if isinstance(original, SharedProbe) else original
        return with_signatures(found, first, quantized, data, executor)
    except NothingToCompareError as error:
        warnings.warn(f"the error is not known: {error}", stacklevel=1)
        return None


def _describe_worst(outputs: Iterable[Difference]) -> str:
    if (worst := max(outputs, key=lambda output: output.error, default=None)) is None:
        return ""
    error = worst.error
    return f"output {worst.name!r} is off by {error:.{0 if error >= 0.1 else 1}%}"


def _is_ruined(output: Difference, *, is_classification: bool) -> bool:
    low, high = output.first_range
    is_noisy = sqrt(output.mse) > _MAX_ERROR_OF_RANGE * (high - low)
    is_reordered = is_classification and output.top1_match is not None and output.top1_match < 0.5
    return output.error > _MAX_RELATIVE_ERROR or (is_noisy and is_reordered)
