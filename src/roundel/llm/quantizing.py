"""Adapts weight-only quantization to language models: text calibrates, and perplexity measures."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

from roundel.data import Data
from roundel.errors import OptionError
from roundel.ir import Model
from roundel.llm.calibration import EVALUATION_WINDOWS, WINDOW, TextCalibration, text_files
from roundel.llm.kv_cache import has_int8_cache, with_int8_kv_cache
from roundel.llm.kv_cache_accuracy import sensitive_layers
from roundel.llm.predictor import Predictor
from roundel.llm.scoring import TextComparison, compare_text
from roundel.options import one_of
from roundel.progress import Progress
from roundel.quantization.weight_only.matrices import Matrix
from roundel.quantization.weight_only.workload import CalibrationSet, WeightOnlyResult, Workload

#: A model counts as ruined if its perplexity is more than this many times the original's.
_MAX_PERPLEXITY_RATIO = 3


@dataclass(frozen=True)
class PerplexityResult(WeightOnlyResult):
    #: The comparison with the original, on the start of the text.
    text: TextComparison = field(kw_only=True)

    @property
    def accuracy_warning(self) -> str:
        before, after = self.text.perplexity
        if after <= _MAX_PERPLEXITY_RATIO * before:
            return ""
        return f"its perplexity goes from {before:.1f} to {after:.1f}"

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"text": self.text.to_json()}


class TextWorkload(Workload):
    """A language model's data: text files, arrays of tokens, or nothing."""

    # A converted language model already has the form that the compiler fuses.
    optimizes_by_default = False

    def _rereadable(self, model: Model, data: Data) -> Data:
        return data if text_files(data) else super()._rereadable(model, data)

    def calibration_set(self, model: Model, matrices: Sequence[Matrix]) -> CalibrationSet:
        text = TextCalibration(model)
        samples = text.samples(self.data) if self.data else text.synthetic_samples()
        return CalibrationSet(
            text.model, samples, gives_logits=True, token_frequencies=text.token_frequencies
        )

    def measure(
        self,
        result: WeightOnlyResult,
        original: Model,
        executor: Executor | None,
        progress: Progress,
    ) -> WeightOnlyResult:
        paths = text_files(self.data) if self.data else []
        if not paths:
            return super().measure(result, original, executor, progress)
        before, after = Predictor(original), Predictor(result.model)
        window = min(WINDOW, before.language.context)
        comparison = compare_text(
            before, after, paths[0], window=window, limit=EVALUATION_WINDOWS, progress=progress
        )
        return PerplexityResult(**vars(result), text=comparison)


class Int8CacheWorkload(TextWorkload):
    """Gives the result an int8 KV cache in the layers that can bear one, and then measures it."""

    def measure(
        self,
        result: WeightOnlyResult,
        original: Model,
        executor: Executor | None,
        progress: Progress,
    ) -> WeightOnlyResult:
        result = replace(result, model=with_int8_cache_where_harmless(result.model))
        return super().measure(result, original, executor, progress)


def with_int8_cache_where_harmless(model: Model) -> Model:
    return with_int8_kv_cache(model, sensitive_layers(model))


def wants_int8_cache(kv_cache: str | None) -> bool:
    """Checks a user's type for the KV cache of a quantized model."""
    return one_of("the KV cache's type", kv_cache or "int8", ("int8", "float32")) == "int8"


def workload_for(model: Model, kv_cache: str | None) -> type[Workload]:
    """Returns the workload for encoding a language model with this type of KV cache."""
    if wants_int8_cache(kv_cache):
        return Int8CacheWorkload
    if has_int8_cache(model):
        raise OptionError(
            "the model's KV cache is already int8", remedy="quantize the float model instead"
        )
    return TextWorkload


def refuse_text(data: object, to: str) -> None:
    """Raises if the data is text, on which only the weight-only formats can be calibrated."""
    if text_files(data if isinstance(data, Data) else Data(data)):
        raise OptionError(
            f"{to} cannot be calibrated on a text",
            remedy="quantize to q4_0 or a binary code, or to w8 without data",
        )
