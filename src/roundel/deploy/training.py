"""Stores what the C library needs to train a model, and to write it and its checkpoints.

The library has no FlatBuffer or JSON writer. Each file that it writes is a template: fixed pieces,
between which go the present values of the variables.
"""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from roundel.formats.content import Content
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.training_metadata import METADATA_NAME, encode_settings
from roundel.formats.flatbuffer.writer import file_pieces
from roundel.formats.package.compiled import (
    FIXED,
    LEARNING_RATE,
    REDUCTION,
    BlobWriter,
    CheckpointArray,
    EntryPoint,
    Piece,
    StoredTraining,
    StoredVariable,
)
from roundel.ir import Array, Model


class PlannedVariable(NamedTuple):
    key: str
    shape: tuple[int, ...]
    #: None if it starts as zeros.
    initial: Array | None
    #: Its kind and its name in a checkpoint, or None if no step changes it.
    checkpoint_name: tuple[str, str] | None


class TrainingPlan(NamedTuple):
    """The models and facts from which `stored_training` makes its record."""

    step: Model
    evaluation: Model
    #: The model to export, whose trained weights lie in the `initial` arrays of the variables.
    exported: Model
    settings: Mapping[str, Any]
    #: The number of the model's operators, and the positions of those that are trained.
    operators: int
    trained_positions: Sequence[int]
    #: The numbers of operators from the end that would train just these weights.
    trained_counts: range
    classes: tuple[int, ...]
    variables: Sequence[PlannedVariable]
    model_digest: str
    checkpoint_header: Array


def stored_training(
    plan: TrainingPlan, step: EntryPoint, evaluation: EntryPoint, writer: BlobWriter
) -> StoredTraining:
    settings, counts = plan.settings, plan.trained_counts or [0]
    variables = tuple(
        StoredVariable(key, 4 * int(np.prod(shape)), 0, writer.add(_bytes_of(initial)))
        for key, shape, initial, _ in plan.variables
    )
    arrays = tuple(
        CheckpointArray(number, json.dumps(variable.checkpoint_name), _npy_header(variable.shape))
        for number, variable in enumerate(plan.variables)
        if variable.checkpoint_name
    )
    header = plan.checkpoint_header
    return StoredTraining(
        step=step,
        evaluation=evaluation,
        optimizer=settings["optimizer"],
        loss=settings["loss"],
        reduction=settings["reduction"],
        learning_rate=float(settings["learning_rate"]),
        batch_size=settings["batch_size"],
        operators=plan.operators,
        fewest_trained=counts[0],
        most_trained=counts[-1],
        classes=plan.classes,
        variables=variables,
        circle=tuple(_template(plan, plan.exported, writer)),
        circle_plus=tuple(_template_with_settings(plan, writer)),
        model_digest=plan.model_digest,
        checkpoint_header=_npy_header(header.shape, "|u1") + header.tobytes(),
        checkpoint_arrays=arrays,
    )


def _bytes_of(array: Array | None) -> Content:
    return b"" if array is None else array.reshape(-1).view(np.uint8).data


def _npy_header(shape: tuple[int, ...], dtype: str = "<f4") -> bytes:
    file, sizes = io.BytesIO(), tuple(map(int, shape))
    fields = {"descr": dtype, "fortran_order": False, "shape": sizes}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def _address(content: Content) -> int:
    return int(np.frombuffer(content, np.uint8).ctypes.data)


def _template(plan: TrainingPlan, model: Model, writer: BlobWriter) -> Iterator[Piece]:
    """The pieces of a file are views of the model's constants, so their addresses identify them."""
    unseen = {
        variable.initial.ctypes.data: number
        for number, variable in enumerate(plan.variables)
        if variable.initial is not None and variable.checkpoint_name
    }
    for content in filter(len, file_pieces(model, Dialect.CIRCLE)):
        yield Piece(unseen.pop(_address(content), FIXED), writer.add(content))
    assert not unseen, "the file has a copy of some weights, which training would not update"


def _template_with_settings(plan: TrainingPlan, writer: BlobWriter) -> Iterator[Piece]:
    """The application may change two of the settings, so each of those is a piece of its own."""
    if not (encoded := encode_settings(plan.settings, plan.trained_positions)):
        return
    content, rate_at, reduction_at = encoded
    others = (entry for entry in plan.exported.metadata if entry[0] != METADATA_NAME)
    model = replace(plan.exported, metadata=(*others, (METADATA_NAME, content)))
    whole = writer.add(content)
    for piece in _template(plan, model, writer):
        if piece != Piece(FIXED, whole):
            yield piece
            continue
        start = 0
        for at, size, source in sorted([(rate_at, 4, LEARNING_RATE), (reduction_at, 1, REDUCTION)]):
            yield Piece(FIXED, writer.add(content[start:at]))
            start = at + size
            yield Piece(source, writer.add(content[at:start]))
        yield Piece(FIXED, writer.add(content[start:]))
