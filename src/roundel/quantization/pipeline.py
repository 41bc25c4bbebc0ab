"""From a float model and samples to a quantized model and its error."""

import warnings
from concurrent.futures import Executor
from dataclasses import dataclass
from math import inf, isnan, sqrt

from roundel.analysis.comparison import Comparison, compare
from roundel.analysis.metrics import Difference
from roundel.analysis.optimization import optimize
from roundel.analysis.parallel import Progress
from roundel.analysis.tapping import Tap
from roundel.data import Data, Dataset, open_data
from roundel.errors import OptionError
from roundel.ir import DType, Model, Node
from roundel.quantization.applying import Quantized, apply
from roundel.quantization.bisection import bisect_depth
from roundel.quantization.building import Builder, Stages
from roundel.quantization.calibration import float_activations
from roundel.quantization.equalization import equalize
from roundel.quantization.floats import to_float
from roundel.quantization.naming import renamed
from roundel.quantization.options import PATTERNS, Options
from roundel.quantization.patterns import with_patterns
from roundel.quantization.precisions import named_layers
from roundel.quantization.ranges import recorded
from roundel.quantization.scheme import Scheme
from roundel.quantization.search import search

_MOST_JUDGED_SAMPLES = 256
_RUINOUS_ERROR = 0.3
#: Logits may share a large offset, beside which any error is small. They are ruined all the same
#: if the winner mostly changes, and the error is this share of their range.
_RUINOUS_SHARE_OF_RANGE = 0.03


@dataclass(frozen=True)
class Outcome:
    model: Model
    #: Each with the reason.
    left_float: dict[Node, str]
    #: The layers whose type is not the scheme's own, by request or by search.
    layers: dict[Node, DType]
    #: With the original, on the samples or a part of them, if there are any.
    comparison: Comparison | None = None

    @property
    def ruined(self) -> list[Difference]:
        return list(filter(_is_ruined, self.comparison.outputs if self.comparison else ()))


def relative_error(output: Difference) -> float:
    """The error's root mean square, over that of the original's values."""
    return inf if isnan(output.sqnr) else float(10 ** (-output.sqnr / 20))


def _is_ruined(output: Difference) -> bool:
    low, high = output.first_range
    is_noisy = sqrt(output.mse) > _RUINOUS_SHARE_OF_RANGE * (high - low)
    is_reordered = output.top1_match is not None and output.top1_match < 0.5
    return relative_error(output) > _RUINOUS_ERROR or (is_noisy and is_reordered)


def quantize(
    original: Model,
    data: object,
    scheme: Scheme,
    options: Options,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Warns if the result is ruined."""
    options.check(scheme)
    plain = to_float(original)
    has_data = (data.source if isinstance(data, Data) else data) is not None
    if not has_data and (scheme.weights_only or _has_ranges(plain)):
        return _without_data(plain, scheme, options)
    dataset, stages = open_data(data, Tap(plain).inputs), _stages(progress)
    model, scheme = _prepared(plain, scheme, options, options.wants(options.optimize))
    if options.wants(options.equalize) and scheme.to in ("int8", "uint8"):
        model = equalize(model, dataset, scheme, executor, stages(0, 0.15))
    builder = Builder(model, dataset, scheme, options, executor, stages)
    judged = dataset.spread(_MOST_JUDGED_SAMPLES)
    scheme = _searched(builder, plain, judged, options, stages(0.85, 0.95))
    quantized = builder.build(scheme)
    comparison = compare(
        plain, quantized.model, judged, layers=False, executor=executor, progress=stages(0.85, 1)
    )
    outcome = _outcome(model, quantized, scheme, comparison)
    if ruined := outcome.ruined:
        worst = max(ruined, key=relative_error)
        warnings.warn(
            f"quantization has ruined the model: output {worst.name!r} is off by "
            f"{relative_error(worst):.0%}; see where with `roundel diff`, and try "
            + ("the default method" if options.is_one else "a wider type")
            + " or an error budget",
            stacklevel=3,
        )
    return outcome


def _has_ranges(model: Model) -> bool:
    tensors = float_activations(model)
    return bool(tensors) and recorded(model).keys() >= set(tensors)


def _prepared(
    plain: Model, scheme: Scheme, options: Options, optimizing: bool
) -> tuple[Model, Scheme]:
    found = {name: name in options.patterns for name in PATTERNS}
    # The optimizer would fuse what a pattern is to split between two types.
    if not optimizing or (options.patterns and options.optimize is None):
        return plain, with_patterns(plain, scheme, **found)
    model = optimize(plain).model
    return model, with_patterns(model, renamed(scheme, plain, model), **found)


def _without_data(plain: Model, scheme: Scheme, options: Options) -> Outcome:
    if options.budget is not None or options.error_ratio is not None:
        raise OptionError("a search needs data to measure the error on", remedy="give some")
    # Recorded ranges are those of the graph as it is.
    optimizing = scheme.weights_only and options.wants(options.optimize)
    model, scheme = _prepared(plain, scheme, options, optimizing)
    return _outcome(model, apply(model, None, scheme), scheme, None)


def _searched(
    builder: Builder, plain: Model, data: Dataset, options: Options, progress: Progress
) -> Scheme:
    scheme, executor = builder.scheme, builder.executor

    def error_of(model: Model) -> float:
        outputs = compare(plain, model, data, layers=False, executor=executor).outputs
        return max(map(relative_error, outputs), default=0)

    if options.budget is not None:
        return search(builder, error_of, options.budget, options.wider_types(scheme), progress)
    if options.error_ratio is not None:
        return bisect_depth(
            builder.model,
            lambda mixed: builder.build(mixed).model,
            data,
            scheme,
            ratio=options.error_ratio,
            side=options.side,
            executor=executor,
        )
    return scheme


def _outcome(
    model: Model, quantized: Quantized, scheme: Scheme, comparison: Comparison | None
) -> Outcome:
    left = {tensor for node in quantized.left_float for tensor in node.outputs}
    layers = {
        node: precision.dtype
        for node, precision in named_layers(model, scheme).items()
        if precision.dtype is not scheme.dtype and left.isdisjoint(node.outputs)
    }
    return Outcome(quantized.model, dict(quantized.left_float), layers, comparison)


def _stages(progress: Progress | None) -> Stages:
    """A search goes through some stages again, but the bar never moves back."""
    reached = 0.0

    def stage(start: float, end: float) -> Progress:
        def report(share: float) -> None:
            nonlocal reached
            reached = max(reached, start + share * (end - start))
            if progress:
                progress(reached)

        return report

    return stage
