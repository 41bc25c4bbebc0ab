"""Turns a float model and samples into an integer model, and measures its error.

The model is unpacked to plain floats, optimized, and its channels are equalized. A `Quantizer` then
gathers statistics from the samples, from which it makes a model in any mix of types without running
anything; the mixed-precision searches call that.
"""

import warnings
from concurrent.futures import Executor
from dataclasses import replace

from roundel.data import Data, Dataset, open_data
from roundel.data.request import RandomSource
from roundel.errors import OptionError
from roundel.evaluation.comparison import Comparison, compare
from roundel.evaluation.probe import ActivationProbe, activations
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import Model
from roundel.progress import Progress, Stages, stages_of
from roundel.quantization.calibration.collect import Calibration, calibrate
from roundel.quantization.calibration.ranges import recorded_ranges, with_recorded_ranges
from roundel.quantization.floats import floats_in, to_float
from roundel.quantization.mixed_precision.bisection import bisect_depth
from roundel.quantization.mixed_precision.naming import rename_layers, with_distinct_names
from roundel.quantization.mixed_precision.patterns import with_patterns
from roundel.quantization.mixed_precision.precisions import named_layers, usual_precision
from roundel.quantization.mixed_precision.search import search
from roundel.quantization.options import PATTERNS, QuantizeOptions
from roundel.quantization.ptq.convert import ConvertedModel, apply
from roundel.quantization.ptq.quantizer import Quantizer
from roundel.quantization.result import (
    MAX_EVALUATION_SAMPLES,
    QuantizationResult,
    evaluate,
    relative_error,
)
from roundel.quantization.scheme import Scheme, type_name


def record_ranges(
    model: Model,
    data: object,
    calibration: Calibration,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Model:
    float_model = to_float(model)
    dataset = open_data(data, ActivationProbe(float_model).inputs)
    ranges = calibrate(float_model, dataset, calibration, executor=executor, progress=progress)
    return with_recorded_ranges(float_model, ranges)


def quantize(
    original: Model,
    data: object,
    scheme: Scheme,
    options: QuantizeOptions,
    executor: Executor | None = None,
    progress: Progress | None = None,
    *,
    type_is_free: bool = False,
) -> QuantizationResult:
    """Returns the quantized model, and warns if its accuracy is ruined.

    With `type_is_free`, which says that the user named no type, it falls back to w8 instead.
    """
    options.check(scheme)
    float_model = with_distinct_names(to_float(original))
    source_data = data if isinstance(data, Data) else Data(data)
    if source_data.source is None and (scheme.weights_only or _has_ranges(float_model)):
        return _without_data(float_model, scheme, options)
    dataset, stages = open_data(data, ActivationProbe(float_model).inputs), stages_of(progress)
    result = _calibrate_and_quantize(float_model, dataset, scheme, options, executor, stages)
    # An error on random samples says nothing of real ones.
    if (
        result.accuracy_warning
        and type_is_free
        and not isinstance(source_data.source, RandomSource)
    ):
        return _fall_back(float_model, dataset, result, options, executor, stages)
    if result.accuracy_warning:
        warnings.warn(
            f"quantization has ruined the model: {result.accuracy_warning}; "
            "see where with `roundel diff`, and try "
            + ("the default method" if options.is_one else "a wider type")
            + " or an error budget",
            stacklevel=3,
        )
    return result


def _calibrate_and_quantize(
    float_model: Model,
    dataset: Dataset,
    scheme: Scheme,
    options: QuantizeOptions,
    executor: Executor | None,
    stages: Stages,
) -> QuantizationResult:
    model, scheme = _prepare(float_model, scheme, options, options.wants(options.optimize))
    quantizer = Quantizer(model, dataset, scheme, options, executor, stages)
    evaluation_data = dataset.spread(MAX_EVALUATION_SAMPLES)
    scheme = _search_precisions(quantizer, evaluation_data, options, stages(0.85, 0.95))
    quantized = quantizer.build(scheme)
    comparison = evaluate(
        quantizer.reference, quantized.model, evaluation_data, executor, stages(0.85, 1)
    )
    return _result(quantizer.model, quantized, scheme, comparison)


def _fall_back(
    float_model: Model,
    dataset: Dataset,
    ruined: QuantizationResult,
    options: QuantizeOptions,
    executor: Executor | None,
    stages: Stages,
) -> QuantizationResult:
    """Falls back to w8.

    Dynamic-range quantization has no calibrated scales for an outlier to stretch.
    """
    result = _calibrate_and_quantize(
        float_model, dataset, Scheme.of("w8"), options, executor, stages
    )
    if result.accuracy_warning:
        raise OptionError(
            f"int8 ruins the model, since {ruined.accuracy_warning}, and so does w8",
            remedy="keep the fragile layers wide with --budget 0.05, or insist with --to int8",
        )
    return replace(result, int8_accuracy_warning=ruined.accuracy_warning)


def _has_ranges(model: Model) -> bool:
    tensors = floats_in(activations(model.main))
    return bool(tensors) and recorded_ranges(model).keys() >= set(tensors)


def _prepare(
    float_model: Model, scheme: Scheme, options: QuantizeOptions, optimizing: bool
) -> tuple[Model, Scheme]:
    enabled = {name: name in options.patterns for name in PATTERNS}
    # The optimizer would fuse what a pattern is to split between two types.
    if not optimizing or (options.patterns and options.optimize is None):
        return float_model, with_patterns(float_model, scheme, **enabled)
    model = optimize(float_model).model
    return model, with_patterns(model, rename_layers(scheme, float_model, model), **enabled)


def _without_data(
    float_model: Model, scheme: Scheme, options: QuantizeOptions
) -> QuantizationResult:
    if options.budget is not None or options.error_ratio is not None:
        raise OptionError("a search needs data to measure the error on", remedy="give some")
    if options.equalize or options.compensate or options.correct_bias:
        raise OptionError(
            "equalization, compensation and bias correction need data", remedy="give some"
        )
    # Recorded ranges are those of the graph as it is.
    optimizing = scheme.weights_only and options.wants(options.optimize)
    model, scheme = _prepare(float_model, scheme, options, optimizing)
    return _result(model, apply(model, None, scheme), scheme, None)


def _search_precisions(
    quantizer: Quantizer,
    data: Dataset,
    options: QuantizeOptions,
    progress: Progress,
) -> Scheme:
    scheme, executor = quantizer.scheme, quantizer.executor

    def error_of(model: Model) -> float:
        outputs = compare(quantizer.reference, model, data, layers=False, executor=executor).outputs
        return max(map(relative_error, outputs), default=0)

    if options.budget is not None:
        return search(quantizer, error_of, options.budget, options.wider_types(scheme), progress)
    if options.error_ratio is not None:
        return bisect_depth(
            quantizer.model,
            lambda mixed: quantizer.build(mixed).model,
            data,
            scheme,
            ratio=options.error_ratio,
            side=options.side,
            executor=executor,
        )
    return scheme


def _result(
    model: Model, quantized: ConvertedModel, scheme: Scheme, comparison: Comparison | None
) -> QuantizationResult:
    float_outputs = {tensor for node in quantized.left_float for tensor in node.outputs}
    usual = usual_precision(scheme)
    layers = {
        node: type_name(precision.dtype, precision.weights)
        for node, precision in named_layers(model, scheme).items()
        if (precision.dtype, precision.weights) != (usual.dtype, usual.weights)
        and float_outputs.isdisjoint(node.outputs)
    }
    return QuantizationResult(quantized.model, scheme, quantized.left_float, layers, comparison)
