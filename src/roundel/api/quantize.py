"""Implements `roundel.quantize` and `roundel.calibrate`."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from roundel.api.model import AnyModel, Model, inlined_ir_of, ir_of
from roundel.data import Description, for_model
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.llm.metadata import is_language_model
from roundel.llm.quantizing import refuse_text, workload_for
from roundel.progress import Progress
from roundel.quantization import pipeline
from roundel.quantization.calibration.collect import Calibration
from roundel.quantization.options import QuantizeOptions, patterns_in
from roundel.quantization.result import QuantizationResult
from roundel.quantization.scheme import Scheme
from roundel.quantization.weight_only.pipeline import encode
from roundel.quantization.weight_only.request import WeightOnlyRequest
from roundel.quantization.weight_only.workload import Workload


class _QuantizedModel(Model):
    """A model that carries the report of its quantization."""

    def __init__(self, result: QuantizationResult) -> None:
        super().__init__(result.model)
        self._result = result


def quantization_result(model: Model) -> QuantizationResult:
    """Returns the model's quantization result, which has a report if `quantize` made it."""
    return model._result if isinstance(model, _QuantizedModel) else QuantizationResult(ir_of(model))


def quantize(
    model: AnyModel,
    data: object = None,
    to: str | None = None,
    *,
    granularity: str | None = None,
    input_type: str | Iterable[str] | None = None,
    output_type: str | Iterable[str] | None = None,
    config: PathLike | Mapping[str, object] | None = None,
    method: str = "histogram",
    percentiles: tuple[float, float] = (1, 99),
    moving_average: tuple[int, float] = (16, 0.1),
    optimize: bool | None = None,
    equalize: bool | None = None,
    compensate: bool | None = None,
    correct_bias: bool | None = None,
    budget: float | None = None,
    widen_to: str | None = None,
    error_ratio: float | None = None,
    side: str = "auto",
    patterns: str | Iterable[str] = (),
    bits: float | None = None,
    head_bits: float | None = None,
    group: int | None = None,
    kv_cache: str | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Model:
    """Quantizes a model, calibrating on `data`: an iterable of input lists, a path or a `Data`.

    With no type named the result is int8 if that is within 10% of float, and otherwise the fastest
    mix of types that is within 5%. A named type is always used, with a warning if it is ruined.
    docs/quantization.md explains the options, and docs/binary-codes.md those of q4_0 and BCQ.
    """
    options = QuantizeOptions(
        Calibration.of(method, percentiles, moving_average),
        optimize=optimize,
        equalize=equalize,
        compensate=compensate,
        correct_bias=correct_bias,
        budget=budget,
        widen_to=widen_to,
        error_ratio=error_ratio,
        side=side,
        patterns=patterns_in(patterns),
    )
    types: dict[str, Any] = {
        "granularity": granularity,
        "input_type": input_type,
        "output_type": output_type,
        "config": config,
    }
    request = WeightOnlyRequest.of(to, options, types, bits=bits, head_bits=head_bits, group=group)
    original = inlined_ir_of(model)
    is_language = is_language_model(original.metadata)
    if to is None and config is None and is_language:
        raise OptionError(
            "a language model is not made int8 by default",
            remedy="choose its format with --to: q4_0, q8_0, or bcq1 to bcq4",
        )
    data = for_model(data, Description(original), "incidental")
    if kv_cache is not None and not (request and is_language):
        raise OptionError(
            "the option `kv cache` is only for a language model in q4_0, q8_0 or a binary code"
        )
    if request:
        workload = workload_for(original, kv_cache) if is_language else Workload
        return _QuantizedModel(
            encode(original, data, request, executor, progress, workload_type=workload)
        )
    is_automatic = to is None and config is None and not options.is_one
    scheme = replace(Scheme.of(to, **types), is_automatic=is_automatic)
    if is_language:
        refuse_text(data, scheme.to)
    return _QuantizedModel(pipeline.quantize(original, data, scheme, options, executor, progress))


def calibrate(
    model: AnyModel,
    data: object = None,
    *,
    method: str = "histogram",
    percentiles: tuple[float, float] = (1, 99),
    moving_average: tuple[int, float] = (16, 0.1),
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Model:
    """Returns the float model with its activation ranges stored, to quantize without data."""
    calibration = Calibration.of(method, percentiles, moving_average)
    original = inlined_ir_of(model)
    data = for_model(data, Description(original), "unused")
    return Model(pipeline.record_ranges(original, data, calibration, executor, progress))
