"""Estimates what an error in each matrix would cost, by running samples forwards and backwards.

An error e in row r costs about energies[r] * (e @ hessian @ e). That is the Fisher information,
Kronecker-factored as in K-FAC: a diagonal factor for the rows, and a dense one for the columns. The
backward pass starts from noise whose covariance is the Hessian of the loss.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np

from roundel.autodiff.backward_pass import BackwardPass
from roundel.data import Dataset, Sample
from roundel.errors import InputError
from roundel.evaluation.map_reduce import CHUNK_SAMPLES, map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, DType, Graph, Model, Tensor
from roundel.ir.dims import ceil_div
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.progress import Progress
from roundel.quantization.calibration.statistics import expect_finite
from roundel.quantization.floats import value_of
from roundel.quantization.weight_only.matrices import MatrixStack

#: A wider matrix is cut into blocks of columns, whose errors do not make up for one another's.
_MAX_BLOCK_COLUMNS = 2048
#: Vectors that wait for one matrix product to take them all.
_BATCH = 256


class FisherFactors:
    """The row and column factors, summed over one kind of use of a stack: products or lookups."""

    def __init__(self, rows: int, columns: int) -> None:
        count = ceil_div(columns, _MAX_BLOCK_COLUMNS)
        borders = [columns * number // count for number in range(count + 1)]
        self._parts = [slice(*pair) for pair in pairwise(borders)]
        #: The diagonal blocks of the summed outer products of inputs, or of a table's gradients.
        self.blocks = [np.zeros((end - start,) * 2, np.float32) for start, end in pairwise(borders)]
        #: The sum of each row's squared gradients.
        self.energies = np.zeros(rows)
        #: What the energies would add up to if `blocks` were the Hessian itself.
        self.weight = 0.0
        self.count = 0
        self._pending: list[Array] = []

    def add(self, vectors: Array, weight: float) -> None:
        self._pending.append(vectors)
        self.count, self.weight = self.count + len(vectors), self.weight + weight
        if sum(map(len, self._pending)) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            vectors, self._pending = np.concatenate(self._pending), []
            for block, part in zip(self.blocks, self._parts, strict=True):
                block += vectors[:, part].T @ vectors[:, part]

    def absorb(self, other: "FisherFactors") -> None:
        for own, block in zip(self.blocks, other.blocks, strict=True):
            own += block
        self.energies += other.energies
        self.count, self.weight = self.count + other.count, self.weight + other.weight


class _Use(NamedTuple):
    stack: int
    is_lookup: bool


class _ChunkResult(NamedTuple):
    factors: dict[_Use, FisherFactors]
    #: A message for each place that a gradient could not pass.
    blocked: set[str]


def estimate_fisher(
    model: Model,
    stacks: Sequence[MatrixStack],
    data: Dataset,
    *,
    gives_logits: bool,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> dict[MatrixStack, list[FisherFactors]]:
    """Returns the factors of each stack that the main graph uses. Warns of blocked gradients."""
    job = _FisherJob(model, stacks, gives_logits)
    if not job.probe.tensors:
        return {}
    chunk = 4 if gives_logits else CHUNK_SAMPLES
    found: dict[MatrixStack, list[FisherFactors]] = defaultdict(list)
    total = map_merge(job, _merged, data, executor, progress, chunk)
    if total.blocked:
        first, *others = sorted(total.blocked)
        more = f" (and so for {len(others)} more)" if others else ""
        warnings.warn(
            f"{first}{more}, so errors in the layers before it are weighed only in part",
            stacklevel=5,
        )
    for use, factors in total.factors.items():
        stack = stacks[use.stack]
        totals: list[Array] = [*factors.blocks, factors.energies]
        if not all(np.isfinite(sums).all() for sums in totals):
            raise InputError(
                f"{stack[0].nodes[0]}: the samples give it values too large to square",
                remedy="check that they are scaled as the model expects",
            )
        if factors.weight > 0:
            found[stack].append(factors)
    return dict(found)


def _merged(first: _ChunkResult, second: _ChunkResult) -> _ChunkResult:
    first.blocked.update(second.blocked)
    while second.factors:
        use, factors = second.factors.popitem()
        if first.factors.setdefault(use, factors) is not factors:
            with np.errstate(all="ignore"):
                first.factors[use].absorb(factors)
    return first


def _needed_by_backward(graph: Graph, layer_outputs: set[Tensor]) -> list[Tensor]:
    """Returns what the nodes with these outputs, and all nodes after them, read and write."""
    after, wanted = set(layer_outputs), dict[Tensor, None]()
    for node in graph.nodes:
        if not after.isdisjoint(tensors := (*node.operands, *node.outputs)):
            after.update(node.outputs)
            wanted |= dict.fromkeys(tensors)
    return [t for t in wanted if t.data is None and not t.is_variable and t.dtype in MOVABLE_TYPES]


class _FisherJob:
    def __init__(self, model: Model, stacks: Sequence[MatrixStack], gives_logits: bool) -> None:
        self.stacks, self.gives_logits = stacks, gives_logits
        layers = [node for stack in stacks for matrix in stack for node in matrix.nodes]
        self.layer_outputs = {node.outputs[0] for node in layers}
        self.probe = ActivationProbe(model, _needed_by_backward(model.main, self.layer_outputs))
        recorded = self.probe.tensors
        self.outputs = [t for t in model.main.outputs if t in recorded and t.dtype is DType.FLOAT32]
        self.backward = BackwardPass(model, layers, recorded, self.outputs)

    def __call__(self, samples: Sequence[Sample]) -> _ChunkResult:
        result = _ChunkResult({}, set())
        with np.errstate(all="ignore"):
            for sample in samples:
                self._add_sample(sample, result)
            for factors in result.factors.values():
                factors.flush()
        return result

    def _add_sample(self, sample: Sample, result: _ChunkResult) -> None:
        values = dict(zip(self.probe.tensors, self.probe.run(sample), strict=True))
        for tensor in filter(self.layer_outputs.__contains__, values):
            expect_finite(sample, tensor, values[tensor])
        gradients, blocked = self.backward.run(values, self._seeds(sample, values))
        result.blocked.update(blocked)
        for tensor, gradient in gradients.items():
            if not np.isfinite(gradient).all():
                gradients[tensor] = np.zeros_like(gradient)
        for number, stack in enumerate(self.stacks):
            size = sum(matrix.rows for matrix in stack), stack[0].columns
            for is_lookup, add in ((False, _add_products), (True, _add_lookups)):
                nodes = stack[0].lookups if is_lookup else stack[0].products
                if any(node.outputs[0] in values for node in nodes):
                    if (use := _Use(number, is_lookup)) not in result.factors:
                        result.factors[use] = FisherFactors(*size)
                    add(result.factors[use], stack, values, gradients)

    def _seeds(self, sample: Sample, values: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        # The same noise wherever the sample was read from, and whichever worker has it.
        numbers = (array for array in sample.arrays if array.dtype != object)
        generator = np.random.default_rng([crc32(array.tobytes()) for array in numbers])
        return {tensor: self._seed(values[tensor], generator) for tensor in self.outputs}

    def _seed(self, output: Array, generator: np.random.Generator) -> Array:
        """Returns noise whose covariance is the Hessian of KL divergence or of squared error."""
        if not output.size:
            return output
        signs = np.asarray(generator.integers(0, 2, output.shape, np.bool_) * np.float32(2) - 1)
        if not self.gives_logits:
            return np.asarray(signs / (np.abs(output).mean() or 1))
        probabilities = np.exp(output - output.max(axis=-1, keepdims=True))
        probabilities /= probabilities.sum(axis=-1, keepdims=True)
        signs *= np.sqrt(probabilities)
        return np.asarray(signs - probabilities * signs.sum(axis=-1, keepdims=True))


def _add_lookups(
    factors: FisherFactors,
    stack: MatrixStack,
    values: Mapping[Tensor, Array],
    gradients: Mapping[Tensor, Array],
) -> None:
    (table,) = stack
    for node in table.lookups:
        if node.outputs[0] in gradients:
            rows, indices = gradients[node.outputs[0]].reshape(-1, table.columns), node.operands[1]
            energies = np.vecdot(rows, rows)
            looked_up = values[indices] if indices in values else value_of(indices)
            np.add.at(factors.energies, looked_up.ravel(), energies)
            factors.add(rows, float(energies.sum()))


def _add_products(
    factors: FisherFactors,
    stack: MatrixStack,
    values: Mapping[Tensor, Array],
    gradients: Mapping[Tensor, Array],
) -> None:
    """Adds the layers' input vectors, each weighted by the norm of its output's gradient.

    With the squared norm, which theory asks for, a few inputs would stand for them all.
    """
    energies: dict[Tensor, Array | float] = {}
    start = 0
    for matrix in stack:
        for node in matrix.products:
            if (x := node.operands[0]) not in values:
                continue
            energies.setdefault(x, 0.0)
            if node.outputs[0] in gradients:
                squares = np.square(gradients[node.outputs[0]].reshape(-1, matrix.rows))
                factors.energies[start : start + matrix.rows] += squares.sum(axis=0)
                energies[x] = energies[x] + squares.sum(axis=1, keepdims=True)
        start += matrix.rows
    for x, energy in energies.items():
        rows = values[x].reshape(-1, stack[0].columns)
        weights = np.ones((len(rows), 1), np.float32) if isinstance(energy, float) else energy**0.5
        factors.add(rows * np.sqrt(weights), float(weights.sum()))
