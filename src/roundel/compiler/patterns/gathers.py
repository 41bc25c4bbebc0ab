"""Replaces gathers by cheaper forms, where the graph shows how their indices are made."""

import itertools
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from roundel.compiler.patterns.operator_graph import FusedOp, OperatorGraph, is_number
from roundel.ir import Array, Dim, Shape, Tensor
from roundel.ir.dims import product
from roundel.kernels.control import Action, Failing
from roundel.kernels.indexing.gather import Coordinate, GatherByCoordinates
from roundel.kernels.lowering.registry import LoweringContext, lowers
from roundel.kernels.lowering.tensor.copies import copy_view
from roundel.kernels.view import View, as_rows
from roundel.ops import Operator
from roundel.ops.math.elementwise import Add
from roundel.ops.math.logic import Less, SelectV2
from roundel.ops.tensor.concat import Concatenation
from roundel.ops.tensor.gather import Gather, GatherNd
from roundel.ops.tensor.reshape import Reshaping
from roundel.ops.tensor.tile_reverse import BroadcastTo
from roundel.passes.engine.reshape_helpers import is_plain_reshape, only_moves_data

_MAX_RUNS, _MAX_COPIES = 3, 27
#: A gather is as fast as copies unless its runs are this long on average.
_MIN_MEAN_RUN = 4


class _Run(NamedTuple):
    """Outputs along an axis whose inputs are evenly spaced."""

    output: int
    length: int
    first: int
    step: int


def _runs(indices: Array) -> Iterator[_Run]:
    """Splits indices into runs of equal or consecutive ones."""
    start = 0
    while start < len(indices):
        steps = np.diff(indices[start:])
        step = int(steps[0]) if len(steps) and abs(steps[0]) <= 1 else 0
        length = 1 + int(np.argmax(np.append(steps != step, True)))
        yield _Run(start, length, int(indices[start]), step)
        start += length


def _moves_plain_elements(op: Gather | GatherNd) -> bool:
    return not op.params.is_constant and op.batch_rank == 0 and only_moves_data(op)


def _runs_of(op: Operator | None) -> tuple[int, list[_Run]] | None:
    """Returns a gather's axis and runs, if its indices are constant, valid and in a few runs."""
    if type(op) is not Gather or op.indices.value is None or op.indices.rank != 1:
        return None
    if not _moves_plain_elements(op) or not op.indices.value.size:
        return None
    axis, indices = op.indexed_axes.start, op.indices.value.astype(np.int64)
    if not isinstance(length := op.params.shape[axis], int) or indices.max() >= length:
        return None
    runs = list(itertools.islice(_runs(indices), _MAX_RUNS + 1))
    is_few = len(runs) <= min(_MAX_RUNS, len(indices) // _MIN_MEAN_RUN)
    return (axis, runs) if is_few and indices.min() >= 0 else None


class GatherOfRuns(FusedOp):
    """Gathers along several axes as a few strided copies, as for edge or circular padding."""

    name = "GATHER_OF_RUNS"
    runs: dict[int, list[_Run]]

    @classmethod
    def fuse_ending_at(cls, last: Operator, dataflow: OperatorGraph) -> None:
        parts: list[Operator] = []
        runs: dict[int, list[_Run]] = {}
        op: Operator | None = last
        while op and (found := _runs_of(op)) and found[0] not in runs:
            if len(found[1]) * prod(map(len, runs.values())) > _MAX_COPIES:
                break
            parts.append(op)
            runs[found[0]], x = found[1], op.node.operands[0]
            op = dataflow.producer(x) if dataflow.has_one_use(x) else None
        if any(len(along_axis) > 1 for along_axis in runs.values()):
            fused = cls(last, parts[1:], parts[-1].node.operands[:1], last.outputs)
            fused.runs = runs
            dataflow.fuse(fused)


@lowers(GatherOfRuns)
def gather_of_runs(op: GatherOfRuns, context: LoweringContext) -> list[Action]:
    actions: list[Action] = []
    for box in itertools.product(*op.runs.values()):
        source, destination = context.view(op.node.operands[0]), context.view(op.output)
        for axis, run in zip(op.runs, box, strict=True):
            source = source.stepped(axis, run.first, run.length, run.step)
            destination = destination.sliced(axis, run.output, run.length)
        actions += copy_view(source, destination)
    return actions


class _CoordinateSource(NamedTuple):
    """Where one coordinate of every tuple comes from."""

    indices: Tensor
    #: What the indices are reshaped to, before they are broadcast.
    shape: Shape
    wraps: bool


def _coordinate_source(part: Tensor, length: Dim, dataflow: OperatorGraph) -> _CoordinateSource:
    """Looks through a broadcast, a reshape and the wrapping of negative indices."""
    op = dataflow.producer(part)
    indices = shaped = op.x if isinstance(op, BroadcastTo) and only_moves_data(op) else part
    if isinstance(op := dataflow.producer(indices), Reshaping) and is_plain_reshape(op):
        indices = op.x
    unwrapped = _before_wrapping(indices, length, dataflow)
    return _CoordinateSource(unwrapped or indices, shaped.shape, unwrapped is not None)


def _before_wrapping(indices: Tensor, length: Dim, dataflow: OperatorGraph) -> Tensor | None:
    """Returns i, if the indices are where(i < 0, i + length, i)."""
    if not isinstance(choice := dataflow.producer(indices), SelectV2):
        return None
    condition, moved, raw = choice.node.operands
    for tensor, kind, number in (condition, Less, 0), (moved, Add, length):
        op = dataflow.producer(tensor)
        if op is None or type(op) is not kind or op.node.operands[0] is not raw:
            return None
        if not is_number(op.node.operands[1], number) or getattr(op, "is_activated", False):
            return None
    return raw if raw.shape == indices.shape else None


class GatherOfConcatenated(FusedOp):
    """A GATHER_ND that reads each coordinate where it is, and not from their concatenation.

    That is how GatherElements and PyTorch's indexing by several tensors are imported.
    """

    name = "GATHER_BY_COORDINATES"
    entries: list[_CoordinateSource]

    @classmethod
    def fuse_at(cls, gather: Operator, dataflow: OperatorGraph) -> None:
        if not (isinstance(gather, GatherNd) and _moves_plain_elements(gather)):
            return
        joined = dataflow.producer(gather.indices)
        if not (isinstance(joined, Concatenation) and dataflow.has_one_use(gather.indices)):
            return
        is_by_entries = all(part.shape == (*gather.picks, 1) for part in joined.values)
        if is_by_entries and only_moves_data(joined) and not joined.is_activated:
            pairs = zip(joined.values, gather.params.shape, strict=False)
            entries = [_coordinate_source(part, length, dataflow) for part, length in pairs]
            inputs = [gather.params, *(entry.indices for entry in entries)]
            fused = cls(gather, [joined], inputs, gather.outputs)
            fused.entries = entries
            dataflow.fuse(fused)


def _without_repeats(view: View) -> View:
    """Undoes any broadcast that was folded into a constant."""
    if (value := view.value) is None or not value.size:
        return view
    for axis in range(value.ndim):
        if (value == (first := value.take([0], axis))).all():
            value = first
    return View.constant(value)


@lowers(GatherOfConcatenated)
def gather_of_concatenated(op: GatherOfConcatenated, context: LoweringContext) -> list[Action]:
    gather = op.anchor
    assert isinstance(gather, GatherNd)
    params, *entries = map(context.view, op.node.operands)
    width = product(params.shape[len(entries) :])
    output = context.view(op.output).reshaped([*gather.picks, width])
    views = [
        _without_repeats(view.reshaped(entry.shape)).broadcast((*gather.picks, 1))
        for view, entry in zip(entries, op.entries, strict=True)
    ]
    *views, firsts = as_rows([view.at(0, len(gather.picks)) for view in (*views, output)])
    coordinates = tuple(
        Coordinate(axis, axis, params.shape[axis], params.strides[axis], wraps=entry.wraps)
        for axis, entry in enumerate(op.entries)
    )
    kernel = GatherByCoordinates(params, tuple(views), coordinates, firsts, width)
    return [Failing(kernel, gather.fault)]
