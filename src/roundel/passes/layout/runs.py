"""Composes transposes that have reshapes between them, by following strides through all of them."""

from collections.abc import Sequence

from roundel.ir import Dim, Shape
from roundel.ir.dims import divide_exactly
from roundel.passes.layout.permutation import Permuted

#: A run of evenly spaced elements: how many, and their stride in the original tensor.
Run = tuple[Dim, Dim]


def transposed_runs(transposes: Sequence[Permuted]) -> list[Run] | None:
    """Returns the nested runs in which the last result has the first source's elements.

    Each source is a reshape of the result before it. Returns None if strides cannot express that.
    """
    runs: list[Run] = [(transposes[0].source.size, 1)]
    for source, order in transposes:
        if (axes := _runs_by_axis(runs, source.shape)) is None:
            return None
        runs = _merge_contiguous([run for axis in order for run in axes[axis]])
    return runs


def _merge_contiguous(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for length, stride in runs:
        if merged and merged[-1][1] == length * stride:
            merged[-1] = merged[-1][0] * length, stride
        elif length != 1:
            merged.append((length, stride))
    return merged


def _runs_by_axis(runs: Sequence[Run], shape: Shape) -> list[list[Run]] | None:
    """Returns the runs that make up each axis of a shape, unless an axis ends within a run."""
    left = list(runs)
    axes: list[list[Run]] = []
    for dim in shape:
        axes.append([])
        wanted: Dim | None = dim
        while wanted != 1:
            if wanted is None or not left:
                return None
            length, stride = left.pop(0)
            if rest := divide_exactly(length, wanted):
                if rest != 1:
                    left.insert(0, (rest, stride))
                length, stride = wanted, stride * rest
            axes[-1].append((length, stride))
            wanted = divide_exactly(wanted, length)
    return axes
