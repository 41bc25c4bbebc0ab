"""Implements `roundel.diff`, which compares two models' outputs and layers."""

import os
from concurrent.futures import Executor
from dataclasses import replace

from roundel import ir
from roundel.api.model import AnyModel, inlined_ir_of
from roundel.compiler.program import Port
from roundel.data import Data, Description, for_model
from roundel.data.description import PairDescription
from roundel.data.names import InputNames
from roundel.errors import InputError, ModelError
from roundel.evaluation.comparison import Comparison, compare
from roundel.evaluation.metrics import Difference
from roundel.progress import Progress

__all__ = ["Comparison", "Data", "Difference", "diff"]


def diff(
    first: AnyModel,
    second: AnyModel,
    data: object = None,
    *,
    second_data: object = None,
    layers: bool = True,
    threshold: float | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Measures how far the second model's outputs and layers are from the first's.

    `threshold` is the SQNR, in decibels, below which a layer has diverged. `progress` receives the
    fraction of the work that is done.
    """

    def name(model: AnyModel, ordinal: str) -> str:
        return (
            os.fsdecode(model) if isinstance(model, str | os.PathLike) else f"the {ordinal} model"
        )

    reference, candidate = inlined_ir_of(first), inlined_ir_of(second)
    if second_data is not None:
        data = for_model(data, Description(reference), "scored")
        second_data = for_model(second_data, Description(candidate), "incidental")
    elif len(reference.main.inputs) == len(candidate.main.inputs):
        order = _matching_inputs(reference, candidate)
        data = for_model(data, PairDescription(reference, candidate, order), "scored")
        if order != sorted(order):
            main = replace(candidate.main, inputs=tuple(candidate.main.inputs[n] for n in order))
            candidate = replace(candidate, graphs=(main, *candidate.graphs[1:]))
    return compare(
        reference,
        candidate,
        data,
        second_data=second_data,
        layers=layers,
        threshold=threshold,
        executor=executor,
        progress=progress,
        names=(name(first, "first"), name(second, "second")),
    )


def _matching_inputs(first: ir.Model, second: ir.Model) -> list[int]:
    """Returns, for each input of the first model, the position of its namesake in the second."""
    inputs = InputNames(list(map(Port.of, first.main.inputs)), Description(first))
    aliases = map(Description(second).aliases, range(len(inputs.ports)))
    names = [next((n for n in own if inputs.named(n) is not None), own[0]) for own in aliases]
    try:
        return inputs.order(names)
    except InputError as error:
        raise ModelError(
            f"the second model's inputs do not pair off with the first's: {error.problem}",
            remedy="give the second model data of its own, with --second-data",
        ) from error
