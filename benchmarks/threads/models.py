"""Opens the models that the thread benchmarks run, and measures what two real threads gain."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common.command import models_in

from roundel.analysis.bench import random_inputs, time_interleaved
from roundel.analysis.peers import Run
from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.runtime.session import Session

#: Long enough that waking a worker, or another engine's spinning, does not move a median.
_SLICE_SECONDS = 0.1


class Timed(NamedTuple):
    """A model with its inputs, and its session of one thread."""

    title: str
    file: ModelFile
    inputs: Sequence[Array]
    one: Session

    @classmethod
    def of(cls, title: str, path: Path, inputs: Sequence[Array] = ()) -> "Timed":
        one = Session(file := ModelFile(path))
        return cls(title, file, inputs or random_inputs(one.inputs), one)

    def microseconds(self, engines: Mapping[str, Run], seconds: float) -> list[float]:
        timed = time_interleaved(engines, self.inputs, seconds, slice_seconds=_SLICE_SECONDS)
        return [latency.median for latency in timed.values()]

    def beside_two_runs(self, engines: Mapping[str, Run], seconds: float) -> list[float]:
        """Times one thread, then the engines, and last two separate runs at once."""
        with ThreadPoolExecutor(1) as executor:

            def run_two_at_once(*arrays: Array) -> list[Array]:
                other = executor.submit(self.one.run, *arrays)
                self.one.run(*arrays)
                return other.result()

            every = {"one": self.one.run, **engines, "pair": run_two_at_once}
            return self.microseconds(every, seconds)


def corpus_models(corpus: Path, names: Sequence[str]) -> Iterator[Timed]:
    for name in names:
        yield Timed.of(name, models_in(corpus) / f"{name}.tflite")


def zoo_models(corpus: Path, folder: Path, names: Sequence[str]) -> Iterator[Timed]:
    """Yields each network in float and in int8."""
    # Only the zoo needs the peers' interpreter.
    from zoo.networks import NETWORKS, Workload

    for name in names:
        workload, title = Workload.of(name, corpus, folder), NETWORKS[name].title
        yield Timed.of(f"{title}, float", workload.path, workload.inputs)
        yield Timed.of(f"{title}, int8", workload.quantized_path(), workload.inputs)
