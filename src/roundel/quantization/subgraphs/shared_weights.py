"""Finds the layers that have the same weights, as unrolled steps and signatures do.

A refinement that treated each layer alone would leave the file with a copy for each.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from roundel.ir import Array, Node
from roundel.quantization.editing import input_named
from roundel.quantization.node_traits import is_weighted

#: Fewer weights cost less to copy than their layers gain by being refined alone.
_MIN_WEIGHTS = 256
_LEADING_VALUES = 64


def sharing_weights(nodes: Iterable[Node]) -> list[list[Node]]:
    """Returns the sets of two or more layers that have one operator and equal constant weights."""
    buckets: dict[object, list[tuple[Array, list[Node]]]] = defaultdict(list)
    for node in filter(is_weighted, nodes):
        weights = input_named(node, "weights")
        if weights is None or (values := weights.value) is None or values.size < _MIN_WEIGHTS:
            continue
        bucket = buckets[node.op, values.shape, values.flat[:_LEADING_VALUES].tobytes()]
        equal = (own for first, own in bucket if first is values or np.array_equal(first, values))
        if (layers := next(equal, None)) is None:
            bucket.append((values, layers := []))
        layers.append(node)
    return [layers for bucket in buckets.values() for _, layers in bucket if len(layers) > 1]
