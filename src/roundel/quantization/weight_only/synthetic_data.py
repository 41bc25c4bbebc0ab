"""Generates synthetic calibration samples for a model that takes only tokens.

Which channels of a transformer are large, and which rows matter, depends little on what it reads.
"""

from collections.abc import Sequence

import numpy as np

from roundel.data import Dataset, Sample
from roundel.ir import Array, Graph, Tensor
from roundel.ops.math.conversion import Cast
from roundel.quantization.node_traits import computes_values
from roundel.quantization.weight_only.matrices import Matrix

#: Samples are made until they hold so many tokens, or are so many.
_TOKENS, _MOST_SAMPLES = 2304, 512
#: The sequence lengths that a dynamic last dimension cycles through.
_LENGTHS = (48, 8, 24, 16)
#: A table this short tells the segments of a text apart, and most texts have only the first.
_MOST_SEGMENTS = 2


def synthetic_samples(graph: Graph, matrices: Sequence[Matrix]) -> Dataset | None:
    """Returns random indices for inputs that index a table, and ones for others, such as masks."""
    counts = _row_counts(graph, matrices)
    if counts.keys().isdisjoint(graph.inputs) or not all(map(_is_plain_integer, graph.inputs)):
        return None

    def random_input(generator: np.random.Generator, tensor: Tensor, last: int) -> Array:
        shape = [dim if isinstance(dim, int) else 1 for dim in tensor.shape]
        if shape and not isinstance(tensor.shape[-1], int):
            shape[-1] = last
        if tensor not in counts:
            return np.ones(shape, tensor.dtype.numpy)
        count = counts[tensor] if counts[tensor] > _MOST_SEGMENTS else 1
        return np.asarray(generator.integers(count, size=shape)).astype(tensor.dtype.numpy)

    generator, samples, tokens = np.random.default_rng(0), list[Sample](), 0
    while tokens < _TOKENS and len(samples) < _MOST_SAMPLES:
        last = _LENGTHS[len(samples) % len(_LENGTHS)]
        arrays = tuple(random_input(generator, tensor, last) for tensor in graph.inputs)
        samples.append(Sample("a synthetic sample", arrays))
        tokens += max(array.size for array in arrays)
    return Dataset(lambda: iter(samples), len(samples))


def _is_plain_integer(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(("int", "uint", "bool")) and not tensor.is_quantized


def _row_counts(graph: Graph, matrices: Sequence[Matrix]) -> dict[Tensor, int]:
    """Maps each tensor whose elements become indices of tables to the shortest one's row count."""
    tables = {node: matrix.rows for matrix in matrices for node in matrix.lookups}
    counts: dict[Tensor, int] = {}
    for node in reversed(graph.nodes):
        forwards_indices = not computes_values(node) or node.op == Cast.name
        limits = [counts[t] for t in node.outputs if forwards_indices and t in counts]
        limits += [tables[node]] if node in tables else []
        for tensor in node.operands if limits else ():
            counts[tensor] = min(counts.get(tensor, limits[0]), *limits)
    return counts
