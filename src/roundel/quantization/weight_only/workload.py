"""Supplies the samples on which a weight-only model is calibrated, and measures its error.

`Workload` serves models whose samples are arrays. `roundel.llm` extends it for text.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from roundel.data import Data, Dataset, open_data
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, Model
from roundel.progress import Progress
from roundel.quantization.result import MAX_EVALUATION_SAMPLES, QuantizationResult, evaluate
from roundel.quantization.weight_only.matrices import Matrix
from roundel.quantization.weight_only.synthetic_data import synthetic_samples

_MAX_CALIBRATION_SAMPLES = 512


@dataclass(frozen=True)
class WeightOnlyResult(QuantizationResult):
    to: str = ""
    #: The mean over the encoded matrices, with their scales and clusters counted.
    bits_per_weight: float = 0

    def to_json(self) -> dict[str, Any]:
        """The key `text` is null, except in a language model's result."""
        return super().to_json() | {
            "to": self.to,
            "bits_per_weight": self.bits_per_weight,
            "text": None,
        }


@dataclass(frozen=True)
class CalibrationSet:
    """Samples, and the model to run them on, which has the matrices of the one to be encoded."""

    model: Model
    samples: Dataset
    #: Whether the loss is the KL divergence of the outputs as logits, or their squared error.
    gives_logits: bool = False
    #: How often each row of an embedding table is expected to be used.
    token_frequencies: Array | None = None


class Workload:
    """The data that a user gave for a model, if any, and the ways in which the encoder uses it."""

    optimizes_by_default = True

    def __init__(self, model: Model, data: object) -> None:
        source = data if isinstance(data, Data) else Data(data)
        self.data = None if source.source is None else self._rereadable(model, source)

    def _rereadable(self, model: Model, data: Data) -> Data:
        """Returns data that can be read twice, even if its source is an iterator."""
        return Data(open_data(data, ActivationProbe(model).inputs), limit=data.limit)

    def calibration_set(self, model: Model, matrices: Sequence[Matrix]) -> CalibrationSet | None:
        """Returns the user's samples, or else synthetic ones if the model's inputs allow them."""
        if self.data:
            dataset = open_data(self.data, ActivationProbe(model).inputs)
            return CalibrationSet(model, dataset.spread(_MAX_CALIBRATION_SAMPLES))
        samples = synthetic_samples(model.main, matrices)
        return CalibrationSet(model, samples) if samples else None

    def measure(
        self,
        result: WeightOnlyResult,
        original: Model,
        executor: Executor | None,
        progress: Progress,
    ) -> WeightOnlyResult:
        """Returns the result with its error against the original, if there is data."""
        if not self.data:
            return result
        samples = open_data(self.data, ActivationProbe(original).inputs).spread(
            MAX_EVALUATION_SAMPLES
        )
        comparison = evaluate(original, result.model, samples, executor, progress)
        return replace(result, comparison=comparison)
