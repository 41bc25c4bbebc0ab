"""Pairs the rows that two models select by TOPK_V2, since near ties may come in either order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from roundel.evaluation.parts import TOP_SHARE, OutputParts
from roundel.ir import Array, Graph, Tensor
from roundel.ops import declaration_of
from roundel.ops.nn.matmul import BatchMatMul

#: Two scores nearly tie if they differ by less than this share of the top score.
_NEAR_TIE = 0.05
#: A row is another row, not a noisy copy, at this many times the median squared distance.
_OTHER_ROW = 16.0
#: Pairing takes a time that is quadratic in the rows.
_MOST_ROWS = 4096


def rankings(graph: Graph) -> dict[Tensor, list[Tensor]]:
    """Returns the sorted scores of each TOPK_V2, with the outputs whose rows it selects."""
    ranked_by: dict[Tensor, Tensor] = {}
    order: dict[Tensor, int] = {}
    for node in graph.nodes:
        declaration = declaration_of(node)
        is_layer = declaration.weight_channel_axis is not None or declaration is BatchMatMul
        sources = [ranked_by[tensor] for tensor in node.operands if tensor in ranked_by]
        if node.op == "TOPK_V2":
            order[node.outputs[0]] = len(order)
            ranked_by |= dict.fromkeys(node.outputs, node.outputs[0])
        elif sources and not is_layer and not declaration.reads_only_shapes:
            ranked_by |= dict.fromkeys(node.outputs, max(sources, key=order.__getitem__))
    found = defaultdict(list)
    for tensor in graph.outputs:
        if tensor in ranked_by:
            found[ranked_by[tensor]].append(tensor)
    return dict(found)


def pair_rows(
    scores: Array,
    outputs: Mapping[int, tuple[Array, Array]],
    parts: Mapping[int, OutputParts],
) -> dict[int, tuple[Array, Array]]:
    """Returns the second model's outputs in the first's order of rows, and which elements count.

    `scores` are the first model's, in descending order along the last axis.
    """
    rows = tuple(length for length in scores.shape if length != 1)
    ranked = {
        number: pair
        for number, pair in outputs.items()
        if tuple(length for length in pair[0].shape if length != 1)[: len(rows)] == rows
    }
    if not (ranked and scores.size and 1 < scores.shape[-1] <= _MOST_ROWS):
        return {}
    scores = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
    sides: list[list[Array]] = [[], []]
    for number, pair in ranked.items():
        peaks = np.array([peak or 1 for peak in parts[number].peaks])
        units = peaks[parts[number].regions(pair[0].shape)]
        for side, values in zip(sides, pair, strict=True):
            side.append(
                np.nan_to_num(values / units, posinf=0, neginf=0).reshape(*scores.shape, -1)
            )
    first, second = (np.concatenate(side, axis=-1) for side in sides)
    orders, counted = map(np.array, zip(*map(_paired, scores, first, second), strict=True))
    paired = {}
    for number, (_, values) in ranked.items():
        table = np.take_along_axis(values.reshape(*scores.shape, -1), orders[..., None], axis=1)
        mask = np.broadcast_to(counted[..., None], table.shape)
        paired[number] = table.reshape(values.shape), mask.reshape(values.shape)
    return paired


def _paired(scores: Array, first: Array, second: Array) -> Sequence[Array]:
    """Pairs rows greedily, the closest first, and within near ties as far as it can."""
    tolerance = _NEAR_TIE * np.abs(scores).max()
    distances = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    costs = distances + (np.abs(scores[:, None] - scores) > tolerance) * (distances.max() + 1)
    # Of equally close rows, the one in the same place is taken.
    costs[np.diag_indices_from(costs)] -= 1e-9
    order = np.zeros(len(scores), np.intp)
    for row in np.argsort(costs.min(axis=1), kind="stable"):
        order[row] = costs[row].argmin()
        costs[:, order[row]] = np.inf
    are_probabilities = scores[-1] >= 0 and scores[0] <= 1
    counted = scores >= (TOP_SHARE * scores[0] if are_probabilities else -np.inf)
    if counted.any():
        # A row that nearly ties with the last may have lost its place to one that did too.
        apart = ((first - second[order]) ** 2).sum(1)
        is_replaced = apart > _OTHER_ROW * np.median(apart[counted])
        counted &= ~(is_replaced & (scores - scores[-1] <= tolerance))
    return order, counted
