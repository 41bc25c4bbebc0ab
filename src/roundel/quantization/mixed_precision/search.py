"""Searches greedily for the fewest layers of a wider type that keep the error within a budget."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from roundel.analysis.summary import macs_of
from roundel.errors import OptionError
from roundel.ir import DType, Model, Node
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link
from roundel.progress import Progress, stages_of
from roundel.quantization.floats import floats_in
from roundel.quantization.mixed_precision.precisions import named_layers, widened
from roundel.quantization.mixed_precision.sensitivity import ErrorSource, sensitivities
from roundel.quantization.node_traits import has_hybrid_form
from roundel.quantization.ptq.quantizer import Quantizer, interface_types
from roundel.quantization.scheme import Scheme

#: Each sample runs once for each rounding, so a large model gets fewer: about a minute's worth.
_MAX_SAMPLES, _MIN_SAMPLES = 16, 2
_SENSITIVITY_MACS = 2e12
#: Errors only roughly add, so narrowing a layer again is tried unless it should miss by this much.
_RETRY_MARGIN = 4.0
#: Each try at narrowing compiles the model, so a large one gets fewer: so many nodes in all.
_MAX_NODES_TRIED, _MIN_TRIES = 15_000, 16


def search(
    quantizer: Quantizer,
    error_of: Callable[[Model], float],
    budget: float,
    types: Sequence[DType],
    progress: Progress,
) -> Scheme:
    """Returns a scheme that uses the first of the types that can meet the budget.

    Sensitivities only order the candidates: every error is measured on a real quantized model.
    """
    model, scheme = quantizer.model, quantizer.scheme

    @cache
    def error(nodes: tuple[Node, ...], dtype: DType) -> float:
        return error_of(quantizer.build(widened(model, scheme, list(nodes), dtype)).model)

    if error((), types[0]) <= budget:
        return scheme
    named = named_layers(model, scheme)
    widenable = tuple(
        node
        for node in model.main.nodes
        if node.outputs and node not in named and floats_in((*node.operands, *node.outputs))
        if has_hybrid_form(node) or not scheme.weights_only
    )
    dtype = next((dtype for dtype in types if error(widenable, dtype) <= budget), None)
    if dtype is None:
        raise OptionError(
            f"the budget of {budget:.3g} cannot be met: with every layer in {types[-1]}, "
            f"the error is {error(widenable, types[-1]):.3g}",
            remedy="raise it, or give the inputs and outputs a wider type",
        )
    data, stage = quantizer.data.spread(_affordable_samples(model)), stages_of(progress)
    quantized, adjustments = quantizer.build_adjusted(scheme)
    costs = sensitivities(model, quantized, adjustments, data, quantizer.executor, stage(0, 0.5))
    costs = _removable(costs, set(widenable), dtype, quantizer)
    steps = [*_greedy_steps(costs), widenable]
    meets = bisect_left(steps[:-1], True, key=lambda nodes: error(nodes, dtype) <= budget)
    chosen = steps[meets]

    def loss(node: Node) -> float:
        return sum(c for s, c in costs.items() if node in s.nodes and {*s.nodes} <= {*chosen})

    candidates = [
        node for node in sorted(chosen, key=loss) if loss(node) <= _RETRY_MARGIN * budget**2
    ]
    tries = max(_MAX_NODES_TRIED // len(widenable), _MIN_TRIES)
    chosen = _narrowed(
        chosen, candidates, lambda nodes: error(nodes, dtype) <= budget, tries, stage(0.5, 1)
    )
    return widened(model, scheme, [node for node in widenable if node in chosen], dtype)


def _affordable_samples(model: Model) -> int:
    inference = infer(link(model))
    nodes = inference.graph.nodes
    macs_per_sample = len(nodes) * sum(macs_of(node, inference) or 0 for node in nodes)
    return max(_MIN_SAMPLES, min(_MAX_SAMPLES, int(_SENSITIVITY_MACS / max(macs_per_sample, 1))))


def _narrowed(
    chosen: tuple[Node, ...],
    candidates: Sequence[Node],
    suffices: Callable[[tuple[Node, ...]], bool],
    tries: int,
    progress: Progress,
) -> tuple[Node, ...]:
    """Leaves out the candidates that it can, and twice as many at once after each success."""
    done, count = 0, 1
    for number in range(1, tries + 1):
        if not (tried := candidates[done : done + count]):
            break
        if suffices(fewer := tuple(node for node in chosen if node not in tried)):
            chosen, done, count = fewer, done + len(tried), 2 * count
        else:
            if len(tried) == 1:
                done += 1
            count = 1
        progress(max(done / len(candidates), number / tries))
    return chosen


def _removable(
    costs: Mapping[ErrorSource, float], widenable: set[Node], dtype: DType, quantizer: Quantizer
) -> dict[ErrorSource, float]:
    scheme = quantizer.scheme
    fixed = {t for t, kept in interface_types(quantizer.model.main, scheme) if kept is scheme.dtype}
    # TFLite's int16 layers keep int8 weights.
    same_weights = (scheme.to, dtype) == ("int8", DType.INT16)
    return {
        source: cost
        for source, cost in costs.items()
        if source.nodes and widenable.issuperset(source.nodes) and fixed.isdisjoint(source.tensors)
        if source.tensors or not same_weights
        if not source.tensors or dtype is not scheme.dtype
    }


def _greedy_steps(costs: Mapping[ErrorSource, float]) -> list[tuple[Node, ...]]:
    """Returns ever larger sets of nodes. Each adds those that remove the most error per node."""
    missing = {source: frozenset(source.nodes) for source in costs}
    steps: list[tuple[Node, ...]] = []
    while missing:
        near: dict[Node, list[ErrorSource]] = {}
        for source, nodes in missing.items():
            for node in nodes:
                near.setdefault(node, []).append(source)
        gains = {}
        for source, nodes in missing.items():
            touched = dict.fromkeys(s for node in source.nodes for s in near.get(node, ()))
            gains[source] = sum(costs[s] for s in touched if missing[s] <= nodes) / len(nodes)
        best = max(gains, key=gains.__getitem__)
        added = missing[best]
        steps.append(tuple(dict.fromkeys([*(steps[-1] if steps else ()), *best.nodes])))
        missing = {source: nodes - added for source, nodes in missing.items() if nodes - added}
    return steps
