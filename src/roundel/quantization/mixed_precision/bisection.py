"""Bisects on depth for the shortest front or back of a model to keep in int16.

This is the method of ONE's circle-mpqsolver.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import cache
from statistics import fmean

from roundel.data import Dataset
from roundel.errors import ModelError, OptionError
from roundel.evaluation.comparison import compare
from roundel.ir import DType, Graph, Model, Node, Tensor
from roundel.options import one_of, real_number
from roundel.quantization.calibration.ranges import Ranges
from roundel.quantization.mixed_precision.precisions import widened
from roundel.quantization.ptq.convert import apply
from roundel.quantization.scheme import Scheme

SIDES = ("auto", "front", "back")


def check_bisection(scheme: Scheme, ratio: object, side: object) -> str:
    """Returns the side in its plain spelling."""
    real_number("the error ratio", ratio, 0, 1)
    if scheme.to not in ("int8", "uint8"):
        raise OptionError(f"bisection mixes int16 into int8 or uint8, but not into {scheme.to}")
    return one_of("the side to keep in int16", side, SIDES)


def bisect(
    model: Model,
    ranges: Ranges,
    data: Dataset,
    scheme: Scheme,
    *,
    ratio: float = 0.5,
    side: str = "auto",
    layer_errors: Mapping[str, float] | None = None,
    executor: Executor | None = None,
) -> Scheme:
    """Runs `bisect_depth` for a model that is to be quantized from these ranges alone."""
    return bisect_depth(
        model,
        lambda mixed: apply(model, ranges, mixed).model,
        data,
        scheme,
        ratio=ratio,
        side=side,
        layer_errors=layer_errors,
        executor=executor,
    )


def bisect_depth(
    model: Model,
    build: Callable[[Scheme], Model],
    data: Dataset,
    scheme: Scheme,
    *,
    ratio: float,
    side: str,
    layer_errors: Mapping[str, float] | None = None,
    executor: Executor | None = None,
) -> Scheme:
    """Returns a scheme whose mean absolute error is at most e16 + ratio * (e8 - e16).

    "auto" widens the half whose `layer_errors`, by name, add up to more.
    """
    side, depths = check_bisection(scheme, ratio, side), _depths(model.main)
    deepest = max(depths.values(), default=0)
    if side == "auto":
        if layer_errors is None:
            found = compare(model, build(scheme), data, executor=executor)
            layer_errors = {layer.name: layer.relaxed_mpeir for layer in found.layers}
        balance = sum(
            layer_errors.get(node.outputs[0].name, 0) * (1 if 2 * depth <= deepest + 1 else -1)
            for node, depth in depths.items()
        )
        side = "front" if balance > 0 else "back"

    def with_wide(levels: int) -> Scheme:
        wide = range(1, levels + 1) if side == "front" else range(deepest, deepest - levels, -1)
        nodes = [node for node, depth in depths.items() if depth in wide]
        return widened(model, scheme, nodes, DType.INT16)

    @cache
    def error(levels: int) -> float:
        found = compare(model, build(with_wide(levels)), data, layers=False, executor=executor)
        return fmean(output.mae for output in found.outputs)

    narrow, wide = error(0), error(deepest)
    if wide > narrow:
        raise ModelError(
            f"its error in int16, {wide:.3g}, is more than that in {scheme.to}, {narrow:.3g}",
            remedy="quantize it without mixed precision",
        )
    target = narrow - (1 - ratio) * (narrow - wide) if ratio else wide
    if narrow <= target:
        return scheme
    return with_wide(bisect_left(range(deepest), True, lo=1, key=lambda n: error(n) <= target))


def _depths(graph: Graph) -> dict[Node, int]:
    """Counts the nodes on the longest path from an input to each node, itself included."""
    reached: dict[Tensor, int] = dict.fromkeys(graph.inputs, 0)
    depths = {}
    for node in graph.nodes:
        if node.outputs and (before := [reached[t] for t in node.operands if t in reached]):
            depths[node] = max(before) + 1
            reached |= dict.fromkeys(node.outputs, depths[node])
    return depths
