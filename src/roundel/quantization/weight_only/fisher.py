"""Runs a model on samples, forwards and back, to learn what an error in each matrix would cost.

An error e in row r costs about shares[r] * (e @ hessian @ e). That is Fisher's information, taken
as the product of a factor for the rows and one for the columns.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np

from roundel.data import Dataset, Sample
from roundel.errors import InputError
from roundel.evaluation.map_reduce import CHUNK_SAMPLES, map_merge
from roundel.evaluation.probe import ActivationProbe
from roundel.ir import Array, DType, Graph, Model, Tensor
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.progress import Progress
from roundel.quantization.calibration.statistics import expect_finite
from roundel.quantization.floats import value_of
from roundel.quantization.weight_only.gradients import gradients
from roundel.quantization.weight_only.matrices import Stack

#: A wider matrix is cut into blocks of columns, whose errors do not make up for one another's.
_MOST_COLUMNS = 2048
#: Vectors that wait for one matrix product to take them all.
_BATCH = 256


class Moment:
    """Sums over one kind of use of a stack: in products, or as a table."""

    def __init__(self, rows: int, columns: int) -> None:
        count = -(-columns // _MOST_COLUMNS)
        borders = [columns * number // count for number in range(count + 1)]
        self._parts = [slice(*pair) for pair in pairwise(borders)]
        #: Of the outer products of inputs, or for a table of its rows' gradients.
        self.blocks = [np.zeros((end - start,) * 2, np.float32) for start, end in pairwise(borders)]
        #: Of each row's squared gradients.
        self.energies = np.zeros(rows)
        #: What the energies would add up to if `blocks` were the hessian itself.
        self.weight = 0.0
        self.count = 0
        self._waiting: list[Array] = []

    def add(self, vectors: Array, weight: float) -> None:
        self._waiting.append(vectors)
        self.count, self.weight = self.count + len(vectors), self.weight + weight
        if sum(map(len, self._waiting)) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            vectors, self._waiting = np.concatenate(self._waiting), []
            for block, part in zip(self.blocks, self._parts, strict=True):
                block += vectors[:, part].T @ vectors[:, part]

    def absorb(self, other: "Moment") -> None:
        for own, block in zip(self.blocks, other.blocks, strict=True):
            own += block
        self.energies += other.energies
        self.count, self.weight = self.count + other.count, self.weight + other.weight


class _Use(NamedTuple):
    stack: int
    is_lookup: bool


_Moments = dict[_Use, Moment]


def study(
    model: Model,
    stacks: Sequence[Stack],
    data: Dataset,
    *,
    gives_logits: bool,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> dict[Stack, list[Moment]]:
    """For the stacks that the main graph uses."""
    job = _Study(model, stacks, gives_logits)
    if not job.tap.tensors:
        return {}
    chunk = 4 if gives_logits else CHUNK_SAMPLES
    found: dict[Stack, list[Moment]] = defaultdict(list)
    for use, moment in map_merge(job, _merged, data, executor, progress, chunk).items():
        stack = stacks[use.stack]
        totals: list[Array] = [*moment.blocks, moment.energies]
        if not all(np.isfinite(sums).all() for sums in totals):
            raise InputError(
                f"{stack[0].nodes[0]}: the samples give it values too large to square",
                remedy="check that they are scaled as the model expects",
            )
        if moment.weight > 0:
            found[stack].append(moment)
    return dict(found)


def _merged(first: _Moments, second: _Moments) -> _Moments:
    while second:
        use, moment = second.popitem()
        if first.setdefault(use, moment) is not moment:
            with np.errstate(all="ignore"):
                first[use].absorb(moment)
    return first


def _on_the_way_back(graph: Graph, results: set[Tensor]) -> list[Tensor]:
    """What the nodes with these results, and all nodes after them, read and write."""
    after, wanted = set(results), dict[Tensor, None]()
    for node in graph.nodes:
        if not after.isdisjoint(tensors := (*node.operands, *node.outputs)):
            after.update(node.outputs)
            wanted |= dict.fromkeys(tensors)
    return [t for t in wanted if t.data is None and not t.is_variable and t.dtype in MOVABLE_TYPES]


class _Study:
    def __init__(self, model: Model, stacks: Sequence[Stack], gives_logits: bool) -> None:
        self.graph, self.stacks, self.gives_logits = model.main, stacks, gives_logits
        self.results = {n.outputs[0] for stack in stacks for matrix in stack for n in matrix.nodes}
        self.tap = ActivationProbe(model, _on_the_way_back(model.main, self.results))

    def __call__(self, samples: Sequence[Sample]) -> _Moments:
        moments: _Moments = {}
        with np.errstate(all="ignore"):
            for sample in samples:
                self._add_sample(sample, moments)
            for moment in moments.values():
                moment.flush()
        return moments

    def _add_sample(self, sample: Sample, moments: _Moments) -> None:
        values = dict(zip(self.tap.tensors, self.tap.run(sample), strict=True))
        for tensor in filter(self.results.__contains__, values):
            expect_finite(sample, tensor, values[tensor])
        felt = self._gradients(sample, values)
        for number, stack in enumerate(self.stacks):
            size = sum(matrix.rows for matrix in stack), stack[0].columns
            for is_lookup, add in enumerate((_add_products, _add_lookups)):
                nodes = stack[0].lookups if is_lookup else stack[0].products
                if any(node.outputs[0] in values for node in nodes):
                    if (use := _Use(number, bool(is_lookup))) not in moments:
                        moments[use] = Moment(*size)
                    add(moments[use], stack, values, felt)

    def _gradients(self, sample: Sample, values: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """Of the layers' results."""
        outputs = [t for t in self.graph.outputs if t in values and t.dtype is DType.FLOAT32]
        # The same noise wherever the sample was read from, and whichever worker has it.
        numbers = (array for array in sample.arrays if array.dtype != object)
        generator = np.random.default_rng([crc32(array.tobytes()) for array in numbers])
        seeds = {t: self._seed(values[t], generator) for t in outputs if values[t].size}
        return {
            node.outputs[0]: gradient if np.isfinite(gradient).all() else np.zeros_like(gradient)
            for node, gradient in gradients(self.graph, values, seeds)
            if node.outputs[0] in self.results
        }

    def _seed(self, output: Array, generator: np.random.Generator) -> Array:
        """Noise whose covariance is the hessian of the loss: KL divergence, or squared error."""
        signs = np.asarray(generator.integers(0, 2, output.shape, np.bool_) * np.float32(2) - 1)
        if not self.gives_logits:
            return np.asarray(signs / (np.abs(output).mean() or 1))
        shares = np.exp(output - output.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        signs *= np.sqrt(shares)
        return np.asarray(signs - shares * signs.sum(axis=-1, keepdims=True))


def _add_lookups(
    moment: Moment, stack: Stack, values: Mapping[Tensor, Array], felt: Mapping[Tensor, Array]
) -> None:
    (table,) = stack
    for node in table.lookups:
        if node.outputs[0] in felt:
            rows, indices = felt[node.outputs[0]].reshape(-1, table.columns), node.operands[1]
            energies = np.vecdot(rows, rows)
            chosen = values[indices] if indices in values else value_of(indices)
            np.add.at(moment.energies, chosen.ravel(), energies)
            moment.add(rows, float(energies.sum()))


def _add_products(
    moment: Moment, stack: Stack, values: Mapping[Tensor, Array], felt: Mapping[Tensor, Array]
) -> None:
    """An input counts for more the more its result matters, but only by the gradient's length.

    By its square, as theory has it, a few inputs would stand for them all.
    """
    energies: dict[Tensor, Array | float] = {}
    start = 0
    for matrix in stack:
        for node in matrix.products:
            if (x := node.operands[0]) not in values:
                continue
            energies.setdefault(x, 0.0)
            if node.outputs[0] in felt:
                squares = np.square(felt[node.outputs[0]].reshape(-1, matrix.rows))
                moment.energies[start : start + matrix.rows] += squares.sum(axis=0)
                energies[x] = energies[x] + squares.sum(axis=1, keepdims=True)
        start += matrix.rows
    for x, energy in energies.items():
        rows = values[x].reshape(-1, stack[0].columns)
        weights = np.ones((len(rows), 1), np.float32) if isinstance(energy, float) else energy**0.5
        moment.add(rows * np.sqrt(weights), float(weights.sum()))
