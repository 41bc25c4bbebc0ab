"""Turns a float model and samples into an integer model, and measures its error.

The model is unpacked to plain floats, optimized, and its channels are equalized. A `Quantizer` then
gathers statistics from the samples, from which it makes a model in any mix of types without running
anything. The result is measured on samples that were held out, and a search mixes in wider types if
it is not accurate enough.
"""

import warnings
from collections import Counter
from concurrent.futures import Executor
from dataclasses import replace
from math import inf

from roundel.data import Data, Dataset
from roundel.data.request import RandomSource
from roundel.errors import OptionError
from roundel.evaluation.comparison import Comparison
from roundel.evaluation.subgraphs import activations
from roundel.evaluation.verified_optimization import optimize
from roundel.ir import DType, Model
from roundel.ops.nn.softmax import Softmax
from roundel.progress import Progress, Stages, stages_of
from roundel.quantization.calibration.collect import Calibration, calibrate
from roundel.quantization.calibration.ranges import recorded_ranges, with_recorded_ranges
from roundel.quantization.dynamic.quantizer import DynamicQuantizer
from roundel.quantization.floats import floats_in, to_float
from roundel.quantization.held_out import expect_numbers, split_samples
from roundel.quantization.mixed_precision.bisection import bisect_depth
from roundel.quantization.mixed_precision.builder import MixedBuilder
from roundel.quantization.mixed_precision.naming import rename_layers, with_distinct_names
from roundel.quantization.mixed_precision.patterns import with_patterns
from roundel.quantization.mixed_precision.precisions import named_layers, usual_precision
from roundel.quantization.mixed_precision.search import search
from roundel.quantization.options import PATTERNS, QuantizeOptions
from roundel.quantization.ptq.convert import ConvertedModel
from roundel.quantization.ptq.quantizer import Quantizer
from roundel.quantization.result import (
    MAX_EVALUATION_SAMPLES,
    QuantizationResult,
    evaluate,
)
from roundel.quantization.scheme import Scheme, type_name
from roundel.quantization.subgraphs.samples import open_samples
from roundel.runtime.codegen.reclaim import reusing_freed_pages

#: With no type named, plain int8 is the result up to the first error. Beyond it, a search aims at
#: the second.
_ACCEPTED_ERROR, _DEFAULT_BUDGET = 0.1, 0.05


def record_ranges(
    model: Model,
    data: object,
    calibration: Calibration,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Model:
    float_model = to_float(model)
    dataset = open_samples(float_model, data)
    ranges = calibrate(float_model, dataset, calibration, executor=executor, progress=progress)
    return with_recorded_ranges(float_model, ranges)


def quantize(
    original: Model,
    data: object,
    scheme: Scheme,
    options: QuantizeOptions,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> QuantizationResult:
    """Returns the quantized model, and warns if its accuracy is ruined."""
    options.check(scheme)
    float_model = with_distinct_names(to_float(original))
    source_data = data if isinstance(data, Data) else Data(data)
    if source_data.source is None and (scheme.weights_only or _has_ranges(float_model)):
        return _without_data(float_model, scheme, options)
    dataset, stages = open_samples(float_model, data), stages_of(progress)
    # An error on random samples says nothing of real ones.
    is_free = scheme.is_automatic and not isinstance(source_data.source, RandomSource)
    may_search = is_free or options.budget is not None
    calibrating = stages_of(stages(0, 0.6)) if may_search else stages
    run = _Calibrated(float_model, dataset, scheme, options, executor, calibrating)
    scheme = run.first_scheme()
    plain = run.builder.build(scheme)
    result = run.measured(scheme, plain)
    if options.budget is not None:
        # A dynamic model that meets the budget may still get faster, by its attention.
        if scheme.to == "dynamic" or not result.keeps_accuracy(options.budget):
            result = run.searched(plain, result, stages(0.6, 1))
    elif is_free:
        result = run.accepted(plain, result) or run.searched(plain, result, stages(0.6, 1))
    stages(0, 1)(1)
    if result.accuracy_warning:
        warnings.warn(
            f"quantization has ruined the model: {result.accuracy_warning}; "
            "see where with `roundel diff`, and try "
            + ("the default method" if options.is_one else "naming no type")
            + " or an error budget",
            stacklevel=3,
        )
    return result


class _Calibrated:
    """A model's statistics on the samples, from which quantized models are built and measured."""

    def __init__(
        self,
        float_model: Model,
        dataset: Dataset,
        scheme: Scheme,
        options: QuantizeOptions,
        executor: Executor | None,
        stages: Stages,
    ) -> None:
        self._options, self._executor, self._progress = options, executor, stages(0.85, 1)
        calibration, self._held_out = dataset, None
        # The other methods are defined on all the samples, and so hold none out.
        if options.calibration.method == "histogram":
            calibration, self._held_out = split_samples(float_model, dataset)
        model, scheme = _prepare(float_model, scheme, options, options.wants(options.optimize))
        with reusing_freed_pages():
            self._static = static = Quantizer(model, calibration, scheme, options, executor, stages)
        dynamic = DynamicQuantizer(static.model, options, static)
        self.builder = MixedBuilder(static.model, scheme, static, dynamic)
        self._all = dataset.spread(MAX_EVALUATION_SAMPLES)

    def first_scheme(self) -> Scheme:
        """Returns the scheme that was asked for, after ONE's bisection if that was too."""
        if self._options.error_ratio is None:
            return self.builder.scheme
        return bisect_depth(
            self.builder.model,
            lambda mixed: self.builder.build(mixed).model,
            self._all,
            self.builder.scheme,
            ratio=self._options.error_ratio,
            side=self._options.side,
            executor=self._executor,
        )

    def measured(
        self, scheme: Scheme, built: ConvertedModel | None = None, *, on_all: bool = False
    ) -> QuantizationResult:
        built, held_out = built or self.builder.build(scheme), None if on_all else self._held_out
        reference, data = self._static.reference, held_out or self._all
        comparison = evaluate(reference, built.model, data, self._executor, self._progress)
        result = _result(self.builder, built, scheme, comparison)
        if held_out and not result.error < inf:
            expect_numbers(reference, held_out)
        return replace(result, is_held_out=bool(held_out))

    def accepted(
        self, plain: ConvertedModel, result: QuantizationResult
    ) -> QuantizationResult | None:
        """Returns plain int8's result if it is accurate enough, as far as the samples can tell."""
        if result.keeps_accuracy(_ACCEPTED_ERROR):
            return result
        # One near tie among a classifier's few samples must not cost it plain int8.
        has_few = self._held_out and self._held_out.counted() < MAX_EVALUATION_SAMPLES
        if has_few and result.may_keep_accuracy(_ACCEPTED_ERROR):
            result = self.measured(self.builder.scheme, plain, on_all=True)
        return result if result.may_keep_accuracy(_ACCEPTED_ERROR) and not result.ruined else None

    def searched(
        self, plain: ConvertedModel, result: QuantizationResult, progress: Progress
    ) -> QuantizationResult:
        budget, families = self._options.budget, self._options.families(self.builder.scheme)
        found = search(
            self.builder,
            plain,
            result,
            self.measured,
            budget or _DEFAULT_BUDGET,
            families,
            progress,
        )
        return _after_search(result, found, budget)


def _after_search(
    plain: QuantizationResult, found: QuantizationResult | None, budget: float | None
) -> QuantizationResult:
    """A budget that the user gave must be met. The default one may be out of reach."""
    found = found or plain
    if budget is not None and not found.keeps_accuracy(budget):
        raise OptionError(
            f"the budget of {budget:.3g} cannot be met: the least error is {found.error:.3g}",
            remedy="raise it, or give the inputs and outputs a wider type",
        )
    if not found.keeps_accuracy(budget or _DEFAULT_BUDGET) and not found.error < plain.error / 2:
        return plain
    if not any(t.is_quantized for t in found.model.all_tensors):
        warnings.warn(
            "no layer can be quantized within the budget, so the model is still float; "
            "raise the budget, or name a type",
            stacklevel=5,
        )
    is_automatic = plain.scheme and plain.scheme.is_automatic
    return replace(found, int8_accuracy_warning=plain.worst_output) if is_automatic else found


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
    builder = MixedBuilder(model, scheme, None, DynamicQuantizer(model, options, None))
    return _result(builder, builder.build(scheme), scheme, None)


def _result(
    builder: MixedBuilder, built: ConvertedModel, scheme: Scheme, comparison: Comparison | None
) -> QuantizationResult:
    float_outputs = {tensor for node in built.left_float for tensor in node.outputs}
    usual, layers = usual_precision(scheme), {}
    for node, precision in named_layers(builder.model, scheme).items():
        is_usual = (precision.dtype, precision.weights) == (usual.dtype, usual.weights)
        if (node.op == Softmax.name or not is_usual) and float_outputs.isdisjoint(node.outputs):
            layers[node] = type_name(precision.dtype, precision.weights)
    # With no override, only a recurrent cell's layers are wider than the scheme.
    cells = {
        node: "a recurrent state needs 16 bits"
        for graph in builder.model.graphs
        for node in graph.nodes
        if node.outputs and node not in layers and scheme.dtype is DType.INT8
        if (stored := built.tensors.get(node.outputs[0])) and stored.dtype is DType.INT16
    }
    layers |= dict.fromkeys(cells, "int16")
    transforms = Counter(
        str(builder.dynamic.transform_of(node)) for node in builder.dynamic_nodes(scheme)
    )
    return QuantizationResult(
        built.model,
        scheme,
        built.left_float,
        layers,
        comparison,
        reasons=cells,
        transforms=transforms,
    )
