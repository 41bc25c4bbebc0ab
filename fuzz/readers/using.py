"""Loads, saves, describes and runs a model that may be corrupt."""

import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import roundel
from roundel.analysis.bench import random_inputs
from roundel.analysis.summary import summarize
from roundel.files import PathLike
from roundel.formats.source import ModelFile
from roundel.ir import Array, Model
from roundel.ir.dims import shape_hint, size_hint
from roundel.ops import bind
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link

_MAX_ELEMENTS = 10**6
_MAX_MACS = 10**8


class _EndlessLoopError(Exception):
    pass


def use_model(path: PathLike, inputs: Sequence[Array] = ()) -> None:
    """Takes the model through each stage. Compiling is slow, so only some get that far."""
    file = ModelFile(path)
    if sum(tensor.size_in_bytes for g in file.model.graphs for tensor in g.tensors) < 10**6:
        _save_and_load(roundel.Model(file), int(file.digest, 16))
    summarize(file)
    if _is_small(file.model):
        run_model(file, "reference", inputs)
        if int(file.digest, 16) % 5 < 2:
            run_model(file, "native", inputs)


def _save_and_load(model: roundel.Model, choice: int) -> None:
    """Checks that a model loads again, unless saving it is refused."""
    suffix = ("circle", "tflite", "recipe")[choice % 3]
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, f"saved.{suffix}")
        try:
            model.save(saved, weights=True)
        except roundel.RoundelError:
            return
        try:
            roundel.load(saved)
        except roundel.RoundelError as error:
            raise AssertionError(f"what was saved does not load: {error}") from error


def _is_small(model: Model) -> bool:
    inference = infer(link(model))
    decided = (n for n in inference.graph.nodes if inference.undecided.isdisjoint(n.outputs))
    tensors = [t for graph in (inference.graph, *model.graphs) for t in graph.tensors]
    return all(size_hint(t.size) < _MAX_ELEMENTS for t in tensors) and all(
        size_hint(bind(node).macs()) < _MAX_MACS for node in decided if node.outputs
    )


def _stop(*_: object) -> None:
    raise _EndlessLoopError


def run_model(file: ModelFile, engine: str, inputs: Sequence[Array] = ()) -> None:
    """Runs on `inputs` if they fit. A loop may rightly be endless, so it gets one second."""
    session = roundel.Session(roundel.Model(file), engine=engine)
    wanted = [(port.dtype.numpy, shape_hint(port.shape)) for port in session.inputs]
    fits = [(array.dtype, array.shape) for array in inputs] == wanted
    previous = signal.signal(signal.SIGALRM, _stop)
    try:
        with suppress(_EndlessLoopError):
            if any(node.op == "WHILE" for graph in file.model.graphs for node in graph.nodes):
                # It repeats, since Python drops an exception that is raised within a finalizer.
                signal.setitimer(signal.ITIMER_REAL, 1, 0.5)
            session.run(*(inputs if fits else random_inputs(session.inputs)))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
