"""Runs a session on the samples in files and counts correct predictions, for `roundel run`."""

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


class SampleOutput(NamedTuple):
    #: The array's name in a `.npz` file.
    key: str
    #: Where the inputs came from, if there may be several runs.
    sample: str | None
    name: str
    array: Array


class SampleRunner:
    """Runs a session on each sample of the data or the array files, resetting its variables."""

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
        #: Accumulated over the runs so far.
        self.counts = AccuracyCounts()

    def outputs(self, progress: Progress) -> Iterator[SampleOutput]:
        ports = self._session.outputs
        for prefix, sample, done in self._samples():
            self._session.reset()
            with located(sample.name):
                arrays = self._session.run(*sample.arrays)
            if sample.labels:
                self._count_correct(list(map(as_real, arrays, ports)), sample.labels)
            for number, (port, array) in enumerate(zip(ports, arrays, strict=True)):
                key = f"{prefix}.output_{number}".removeprefix(".")
                yield SampleOutput(key, sample.name if prefix else None, port.name, array)
            progress(done)

    def _samples(self) -> Iterator[tuple[str, Sample, float]]:
        """Yields each sample with its outputs' key prefix and the fraction done after it."""
        ports = self._session.inputs
        if self._data is None:
            samples = find_samples(self._paths)
            for number, files in enumerate(samples, 1):
                arrays = tuple(files.read(ports, self._model))
                yield files.name, Sample(str(files), arrays), number / len(samples)
        else:
            dataset = open_data(for_model(self._data, self._model, "scored"), ports)
            for number, sample in enumerate(dataset):
                yield str(number), sample, (number + 1) / (dataset.count or inf)

    def _count_correct(self, outputs: Sequence[Array], labels: tuple[int, ...]) -> None:
        counts = (
            count_correct(output, labels) for output in outputs if output.dtype.kind in "biuf"
        )
        self.counts = self.counts.merged(
            next((count for count in counts if count.labels), AccuracyCounts())
        )
