"""Runs of a session on files, for `roundel run`."""

from collections.abc import Iterator, Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple

from roundel.api.session import Session
from roundel.data import Data, Description, for_model, open_data
from roundel.data.dataset import Sample
from roundel.data.input_files import find_samples
from roundel.data.values import as_real
from roundel.errors import InputError, located
from roundel.evaluation.accuracy import AccuracyCounts, count_correct
from roundel.ir import Array
from roundel.progress import Progress


class Output(NamedTuple):
    #: Its name in a `.npz` file.
    key: str
    #: Where the inputs came from, if there may be several runs.
    sample: str | None
    name: str
    array: Array


class Runs:
    """One for each sample of the data, or else of the array files. Each has fresh variables."""

    def __init__(
        self, session: Session, paths: Sequence[Path], data: Data | None, model: Description
    ) -> None:
        if session.inputs and not paths and data is None:
            raise InputError(
                f"nothing was given for {', '.join(map(str, session.inputs))}",
                remedy="give arrays with -i, samples with --data, or try --random 1",
            )
        self._session, self._paths, self._data = session, paths, data
        self._model = model
        #: Those of the runs so far.
        self.marks = AccuracyCounts()

    def outputs(self, progress: Progress) -> Iterator[Output]:
        ports = self._session.outputs
        for prefix, sample, done in self._samples():
            self._session.reset()
            with located(sample.name):
                arrays = self._session.run(*sample.arrays)
            if sample.labels:
                self._mark(list(map(as_real, arrays, ports)), sample.labels)
            for number, (port, array) in enumerate(zip(ports, arrays, strict=True)):
                key = f"{prefix}.output_{number}".removeprefix(".")
                yield Output(key, sample.name if prefix else None, port.name, array)
            progress(done)

    def _samples(self) -> Iterator[tuple[str, Sample, float]]:
        """Each with what its outputs' keys start with, and the share that it completes."""
        ports = self._session.inputs
        if self._data is None:
            found = find_samples(self._paths)
            for number, files in enumerate(found, 1):
                arrays = tuple(files.read(ports, self._model))
                yield files.name, Sample(str(files), arrays), number / len(found)
        else:
            dataset = open_data(for_model(self._data, self._model, "scored"), ports)
            for number, sample in enumerate(dataset):
                yield str(number), sample, (number + 1) / (dataset.count or inf)

    def _mark(self, outputs: Sequence[Array], labels: tuple[int, ...]) -> None:
        marks = (count_correct(output, labels) for output in outputs if output.dtype.kind in "biuf")
        self.marks = self.marks.merged(
            next((each for each in marks if each.labels), AccuracyCounts())
        )
