"""`roundel.diff`, and the names that go with it."""

import os
from concurrent.futures import Executor

from roundel.analysis.comparison import Comparison, compare
from roundel.analysis.metrics import Difference
from roundel.api.model import Model, ir_of
from roundel.data import Data
from roundel.files import PathLike
from roundel.progress import Progress

__all__ = ["Comparison", "Data", "Difference", "diff"]


def diff(
    first: Model | PathLike,
    second: Model | PathLike,
    data: object = None,
    *,
    second_data: object = None,
    layers: bool = True,
    threshold: float | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """How far the second model's outputs and layers are from the first's, on the same data.

    `threshold` is the SQNR, in decibels, below which a layer has diverged. `progress` is told what
    share is done.
    """

    def name(model: Model | PathLike, place: str) -> str:
        return f"the {place} model" if isinstance(model, Model) else os.fsdecode(model)

    return compare(
        ir_of(first),
        ir_of(second),
        data,
        second_data=second_data,
        layers=layers,
        threshold=threshold,
        executor=executor,
        progress=progress,
        names=(name(first, "first"), name(second, "second")),
    )
