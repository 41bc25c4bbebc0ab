"""Finds per-channel scales and shifts after a layer, so that an integer layer can absorb them.

Quantization-aware training leaves a batch norm between a convolution and its QuantizeLinear.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from roundel.formats.onnx.values import producer_of
from roundel.ir import Array, Node, Tensor
from roundel.ir.dims import product
from roundel.ops.core.value import Value

_ARITHMETIC = {"ADD", "SUB", "MUL", "DIV"}
_MOVES = {"TRANSPOSE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"}


class ChannelAffine(NamedTuple):
    """Stands for moves(layer * gains + offsets)."""

    layer: Node
    gains: Array
    offsets: Array
    #: Transposes and reshapes, in their order.
    moves: tuple[Node, ...]
    #: Where the moves have put the channels.
    axis: int


def find_channel_affine(x: Value, layers: Collection[str], most: int) -> ChannelAffine | None:
    """Looks back through at most `most` nodes, for a layer whose channels are its last axis."""
    node = producer_of(x)
    if node is None or not most:
        return None
    if node.op in layers:
        return ChannelAffine(node, np.ones(1), np.zeros(1), (), x.rank - 1)
    if node.op not in _ARITHMETIC | _MOVES:
        return None
    source, *others = node.operands
    if node.op in ("ADD", "MUL") and source.data is not None:
        source, others = others[0], [source]
    if (found := find_channel_affine(x.coerce(source), layers, most - 1)) is None:
        return None
    if node.op in _MOVES:
        axis = _moved_axis(node, found.axis)
        return None if axis is None else found._replace(moves=(*found.moves, node), axis=axis)
    numbers = _per_channel(others[0], x.rank, found.axis) if source.shape == x.shape else None
    if numbers is None:
        return None
    if node.op in ("ADD", "SUB"):
        return found._replace(offsets=found.offsets + (numbers if node.op == "ADD" else -numbers))
    factors = numbers if node.op == "MUL" else 1 / numbers
    return found._replace(gains=found.gains * factors, offsets=found.offsets * factors)


def _moved_axis(node: Node, axis: int) -> int | None:
    before, after = node.operands[0].shape, node.outputs[0].shape
    if node.op == "TRANSPOSE":
        order = node.operands[1].value
        return None if order is None else int(np.argsort(order)[axis])
    place = before[axis], product(before[axis + 1 :])
    return next((n for n, dim in enumerate(after) if (dim, product(after[n + 1 :])) == place), None)


def _per_channel(constant: Tensor, rank: int, axis: int) -> Array | None:
    shape = (1,) * (rank - constant.rank) + constant.shape
    if constant.value is None or constant.size != shape[axis]:
        return None
    return constant.value.reshape(-1).astype(np.float64)
