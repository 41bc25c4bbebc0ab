"""Checks downloaded ONNX models against onnxruntime, and times both at several input sizes.

Usage: python benchmarks/imported_models.py [--models NAME ...] [--without NAME ...]
           [--folder FOLDER] [--peer-python PYTHON] [--cpu-time] [--keep-cache]
The models are listed in shapes/imported.py. Both engines use one thread. Exits with status 1 if a
figure misses its goal.
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from common.command import add_folder_option, finish, print_row, unmet
from dynamic_shapes import MIN_RATIO, header
from shapes.imported import MODELS, Imported
from shapes.inputs import Inputs
from shapes.worker import Run, cache_files, open_engine, relative_error

MIN_ROUNDS, MIN_SECONDS = 2, 3


def checkpoints_of(source: Path, model: Imported) -> list[str]:
    names = list(model.checkpoints)
    if model.checkpoints_before:
        graph = onnx.load(source).graph
        computed = {name for node in graph.node for name in node.output}
        rounded = (n.input[0] for n in graph.node if n.op_type in model.checkpoints_before)
        names += [name for name in rounded if name in computed]
    return list(dict.fromkeys(names))


def with_checkpoints(source: Path, names: Sequence[str], path: Path, *, resumes: bool) -> str:
    """Saves the model with the named tensors as further outputs.

    If it `resumes`, what reads each of them reads a further input instead.
    """
    model = onnx.load(source)
    for name in names:
        port = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        model.graph.output.append(port)
        if resumes:
            port.name = f"{name} given"
            model.graph.input.append(port)
            for node in model.graph.node:
                node.input[:] = [port.name if read == name else read for read in node.input]
    onnx.save(model, path)
    return str(path)


def difference_at_checkpoints(source: Path, names: Sequence[str], series: list[Inputs]) -> float:
    with TemporaryDirectory() as scratch:
        ours, judge = (
            open_engine(
                engine,
                with_checkpoints(source, names, Path(scratch, f"{engine}.onnx"), resumes=resumes),
            )
            for engine, resumes in (("roundel", False), ("onnxruntime", True))
        )
        return max(difference(ours, judge, inputs, len(names)) for inputs in series)


def difference(ours: Run, judge: Run, inputs: Inputs, checkpoints: int) -> float:
    outputs = ours(*inputs)
    return relative_error(outputs, judge(*inputs, *outputs[len(outputs) - checkpoints :]))


def measure(name: str, model: Imported, arguments: argparse.Namespace) -> list[str]:
    """Prints the model's row, and returns the goals that it misses."""
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    def seconds(run: Callable[..., object], inputs: Inputs) -> float:
        began = clock()
        run(*inputs)
        return clock() - began

    source, series = model.fetch(arguments.folder, arguments.peer_python), list(model.inputs())
    names = checkpoints_of(source, model)
    error = difference_at_checkpoints(source, names, series) if names else 0.0
    began = clock()
    ours = open_engine("roundel", str(source))
    opening, at_opening = clock() - began, cache_files()
    theirs = open_engine("onnxruntime", str(source))
    if not names:
        error = max(
            relative_error(*(model.arrange(list(run(*inputs))) for run in (ours, theirs)))
            for inputs in series
        )
    # No engine meets one size twice in a row.
    rounds: list[list[list[float]]] = []
    began = time.perf_counter()
    while len(rounds) < MIN_ROUNDS or time.perf_counter() - began < MIN_SECONDS:
        rounds.append([[seconds(run, inputs) for run in (ours, theirs)] for inputs in series])
    our_times, their_times = np.min(rounds, axis=0).T
    ratios, compiles = their_times / our_times, len(cache_files().keys() - at_opening.keys())
    times = (", ".join(f"{1e3 * t:,.1f}" for t in each) for each in (our_times, their_times))
    span = f"{ratios.min():.2f} to {ratios.max():.2f}×"
    print_row(name, f"{opening:.1f}", compiles, *times, span, f"{error:.0e}")
    goals = {
        f"one compile of {name}": compiles == 0,
        f"{MIN_RATIO}× for {name} at each size": ratios.min() >= MIN_RATIO,
        f"the same outputs from {name}": error <= model.tolerance,
    }
    return unmet(goals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, metavar="NAME")
    parser.add_argument("--without", nargs="+", choices=MODELS, default=(), metavar="NAME")
    add_folder_option(parser)
    parser.add_argument("--peer-python", help="an interpreter that has PyTorch")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine"
    )
    parser.add_argument(
        "--keep-cache", action="store_true", help="keep compiled code in FOLDER for the next time"
    )
    arguments = parser.parse_args()
    header(
        *("Opening, s", "Later compiles", "Roundel, ms at each size"),
        *("onnxruntime, ms", "Ratio", "Difference"),
    )
    missed = []
    with TemporaryDirectory() as scratch:
        cache = arguments.folder / "cache" if arguments.keep_cache else scratch
        os.environ["ROUNDEL_CACHE_DIR"] = str(cache)
        for name in (name for name in arguments.models if name not in arguments.without):
            missed += measure(name, MODELS[name], arguments)
    finish(missed)


if __name__ == "__main__":
    main()
