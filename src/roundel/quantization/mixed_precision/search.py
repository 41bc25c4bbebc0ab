"""Searches for the fastest mix of types whose error is within a budget.

Sensitivities and timings are estimates, which order the mixes without compiling any. Only the few
that look best are built and measured, and each measurement corrects the estimates for the next.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import NamedTuple

from roundel.ir import DType, Node, Tensor
from roundel.ir.dims import size_hint
from roundel.progress import Progress, stages_of
from roundel.quantization.calibration.ranges import Ranges, constant_range, is_usable
from roundel.quantization.floats import floats_in, is_constant, value_of
from roundel.quantization.mixed_precision.builder import MixedBuilder
from roundel.quantization.mixed_precision.choices import Choices
from roundel.quantization.mixed_precision.frontier import Assignment, pareto_frontier
from roundel.quantization.mixed_precision.precisions import FLOAT, Precision
from roundel.quantization.mixed_precision.sensitivity import estimate_sensitivities
from roundel.quantization.node_traits import computes_values, is_weighted
from roundel.quantization.ptq.conventions import convention_for
from roundel.quantization.ptq.convert import ConvertedModel
from roundel.quantization.ptq.plan import BETWEEN_FLOATS
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.result import QuantizationResult
from roundel.quantization.scheme import Scheme

#: The backward pass gets as many samples as this many bytes of activations allow, within limits.
_SENSITIVITY_BYTES, _MIN_SAMPLES, _MAX_SAMPLES = 1 << 28, 2, 16
#: The last of a budget often buys next to no speed. So 1% more time is accepted for 2% less error,
#: up to a limit, and until the error is a negligible share of the budget.
_WORTH_OF_ACCURACY, _MAX_SLOWDOWN, _NEGLIGIBLE = 0.5, 1.2, 0.1
#: Another try is worth its compilation if it is to save this share of the time.
_WORTH_A_TRY = 0.1
#: The estimate aims this far under the budget, so that the first try usually holds.
_MARGIN = 0.9
#: After a mix has met the budget, so many tries may go to faster ones.
_TRIES_TO_IMPROVE = 2
#: A mix with floating point must beat an all-integer one by this factor, and by this much time. So
#: a model that is small enough for a microcontroller stays integer if it can.
_FLOAT_HANDICAP, _FLOAT_ALLOWANCE = 1.2, 2e7
#: With a type named, a wider family serves only if the one before cannot meet the budget.
_NEXT_FAMILY = 1e14


@dataclass
class _Family:
    """The mixes of one set of precisions that may still be worth a try, from the fastest."""

    choices: Choices
    frontier: list[Assignment]
    #: Its time counts as `time * handicap + allowance`.
    handicap: float
    allowance: float
    #: The time may grow by this factor for the sake of accuracy.
    max_slowdown: float
    #: The measured squared error over the estimated one, at the last try.
    correction: float = 1

    def best(self, budget: float) -> Assignment | None:
        fitting = [a for a in self.frontier if a.error * self.correction <= (_MARGIN * budget) ** 2]
        # An estimate that rules out a family is checked on its most accurate mix, if that is near
        # the budget or quick to try.
        fitting = fitting or [
            a
            for a in self.frontier[-1:]
            if a.error * self.correction <= (2 * budget) ** 2 or a.time < _FLOAT_ALLOWANCE
        ]

        def cost(assignment: Assignment) -> float:
            error = sqrt(assignment.error * self.correction) + _NEGLIGIBLE * budget
            return float(assignment.time * error**_WORTH_OF_ACCURACY)

        nearly_fastest = [a for a in fitting if a.time <= fitting[0].time * self.max_slowdown]
        return min(nearly_fastest, key=cost, default=None)

    def rank(self, assignment: Assignment) -> float:
        return assignment.time * self.handicap + self.allowance


class _Found(NamedTuple):
    rank: float
    result: QuantizationResult


def search(
    builder: MixedBuilder,
    plain: ConvertedModel,
    plain_result: QuantizationResult,
    measure: Callable[[Scheme], QuantizationResult],
    budget: float,
    families: Sequence[Sequence[Precision]],
    progress: Progress,
) -> QuantizationResult | None:
    """Returns a measured model whose precisions are all from one of the families.

    If the user named the type, that is the first family that can meet the budget. If none can, it
    returns the most accurate model that it tried.
    """
    stage = stages_of(progress)
    own = {tensor.name for tensor in plain.model.main.outputs}
    outputs = plain_result.comparison.outputs if plain_result.comparison else ()
    elsewhere = min(max((found.error for found in outputs if found.name not in own), default=0), 1)
    candidates = _candidates(builder, plain, elsewhere, budget, families, stage(0, 0.5))
    found: _Found | None = None
    closest, tries, tries_left = None, 0, _TRIES_TO_IMPROVE
    while tries_left:
        offers = [(family, best) for family in candidates if (best := family.best(budget))]
        if not offers and not found:
            offers = [(family, a) for family in candidates[-1:] for a in family.frontier[-1:]]
        if not offers:
            break
        family, assignment = min(offers, key=lambda offer: offer[0].rank(offer[1]))
        if found:
            if family.rank(assignment) * (1 + _WORTH_A_TRY) > found.rank:
                break
            tries_left -= 1
        result = measure(family.choices.scheme(assignment))
        error = result.error
        ratio = min(error, 10) ** 2 / assignment.error if assignment.error else 1
        # A few samples may flatter a model, so a pleasant surprise is only half believed.
        family.correction = max(ratio, sqrt(ratio))
        if result.keeps_accuracy(budget):
            reasons = {**result.reasons, **family.choices.reasons(assignment, budget)}
            found = _Found(family.rank(assignment), replace(result, reasons=reasons))
            family.frontier = [a for a in family.frontier if a.time < assignment.time]
        else:
            closest = closest if closest and closest.error <= error else result
            # Each further failure takes a longer step, so that the tries stay few.
            better = [a for a in family.frontier if a.error < assignment.error]
            family.frontier = [
                a for a in better if a.error * 2**tries < assignment.error
            ] or better[-1:]
        tries += 1
        stage(0.5, 1)(1 - 0.5**tries)
    return found.result if found else closest


def _candidates(
    builder: MixedBuilder,
    plain: ConvertedModel,
    signature_error: float,
    budget: float,
    families: Sequence[Sequence[Precision]],
    progress: Progress,
) -> list[_Family]:
    scheme, static = builder.scheme, builder.static
    assert static is not None
    types = {precision.dtype for family in families for precision in family} - {FLOAT.dtype}
    stored = {} if scheme.weights_only else {t: static.in_one_type(t) for t in sorted(types)}
    costs = estimate_sensitivities(
        builder.model,
        static.data.spread(_affordable_samples(builder)),
        _roundings(builder, stored),
        progress,
        static.probe,
    )
    left_float = {dtype: converted.left_float for dtype, (converted, _) in stored.items()}
    # If some layers must be float whatever is chosen, no family has the merit of being all-integer.
    has_floats = any(reason != BETWEEN_FLOATS for reason in plain.left_float.values())
    candidates = []
    for number, precisions in enumerate(families):
        choices = Choices(builder, plain, costs, precisions, left_float, signature_error)
        frontier = pareto_frontier(choices.vertices, budget**2)
        if not scheme.is_automatic:
            # What counts is the time that widening adds.
            allowance = number * _NEXT_FAMILY - frontier[0].time
            family = _Family(choices, frontier, 1, allowance if scheme.to != "dynamic" else 0, 1)
        elif FLOAT not in precisions or has_floats:
            family = _Family(choices, frontier, 1, 0, _MAX_SLOWDOWN)
        else:
            family = _Family(choices, frontier, _FLOAT_HANDICAP, _FLOAT_ALLOWANCE, _MAX_SLOWDOWN)
        candidates.append(family)
    return candidates


def _affordable_samples(builder: MixedBuilder) -> int:
    outputs = floats_in([t for node in builder.model.main.nodes for t in node.outputs])
    size = 4 * sum(size_hint(tensor.size) for tensor in outputs)
    return max(_MIN_SAMPLES, min(_MAX_SAMPLES, _SENSITIVITY_BYTES // max(size, 1)))


def _roundings(
    builder: MixedBuilder, stored: Mapping[DType, tuple[ConvertedModel, Ranges]]
) -> dict[Tensor, list[QParams]]:
    """Returns how each activation, and each constant but a layer's own, would be stored."""
    graph, found = builder.model.main, dict[Tensor, list[QParams]]()
    nodes: list[Node] = [node for node in graph.nodes if not is_weighted(node)]
    constants = [
        tensor
        for node in nodes
        if computes_values(node) or len(floats_in(node.operands)) > 1
        for tensor in floats_in(node.operands)
        if is_constant(tensor) and value_of(tensor).size > 1
    ]
    for dtype, (converted, activation_ranges) in stored.items():
        convention = convention_for(dtype, builder.scheme)
        ranges = {**activation_ranges, **{t: constant_range(t) for t in constants}}
        for tensor, (low, high) in ranges.items():
            if (own := converted.tensors.get(tensor)) and own.dtype is dtype:
                qparams = QParams.of(dtype, own.scale, own.zero_point)
            elif is_usable((low, high)):
                qparams = convention.qparams(dtype, low, high)
            else:
                continue
            found.setdefault(tensor, []).append(qparams)
    return found
