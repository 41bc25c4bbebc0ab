"""Times a step of training beside onert's and PyTorch's, and compares their losses.

Usage: python benchmarks/training.py CORPUS --peer-python PYTHON [--seconds S] [--profile]
PYTHON is an interpreter that has torch. Exits with status 1 if a figure misses its goal.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from math import prod
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from common.command import corpus_parser, finish, models_in

from roundel.analysis.bench import cpu_name
from roundel.api.model import ir_of
from roundel.formats.saving import save_model
from roundel.ir import Array, DType, Model, Tensor
from roundel.ir.dims import shape_hint
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.fused_activation import Activation
from roundel.ops.core.inference import infer
from roundel.ops.core.linking import link
from roundel.runtime.host import choose_target
from roundel.runtime.profile import time_steps
from roundel.training.network import Network
from roundel.training.settings import CATEGORICAL, Settings
from roundel.training.step import StepBuilder
from roundel.training.trainer import Trainer
from roundel.training.weights.parameters import ModelWeights, with_parameters

RATES = {"sgd": 0.01, "adam": 0.0001}
COMPARED_STEPS = 20
MAX_LOSS_DIFFERENCE = 1e-3
MIN_RATIOS = {
    ("resnet8_float", "onert"): 5.0,
    ("resnet8_float", "PyTorch"): 1.0,
    ("mlp", "PyTorch"): 1.0,
}
TURN_SECONDS = 0.1

Batches = Sequence[tuple[Array, Array]]
#: Takes a number of steps from the first batch on. Returns their losses, and seconds per step.
Engine = Callable[[int], tuple[list[float], float]]


def perceptron() -> Model:
    generator, graph = np.random.default_rng(0), GraphBuilder()
    x = graph.input(DType.FLOAT32, [1, 784])
    for units, activation in ((128, Activation.RELU), (10, Activation.NONE)):
        depth = x.static_shape[1]
        weights = generator.normal(0, (2 / depth) ** 0.5, (units, depth)).astype(np.float32)
        bias = np.zeros(units, np.float32)
        x = graph.add("FULLY_CONNECTED", x, weights, bias, fused_activation_function=activation)
    return graph.model(graph.add("SOFTMAX", x))


def timed(step: Callable[[Array, Array], float], batches: Batches) -> Engine:
    def run(count: int) -> tuple[list[float], float]:
        start = perf_counter()
        losses = [step(*batches[n % len(batches)]) for n in range(count)]
        return losses, (perf_counter() - start) / count

    return run


def roundel_engine(model: Model, settings: Settings, batches: Batches) -> Engine:
    trainer, shapes = Trainer(Network(model, None), settings), (model.main.inputs[0].static_shape,)
    trainer.session(shapes, learns=True)
    return timed(
        lambda x, y: trainer.run(shapes, [x, y], settings.learning_rate)[0].item(), batches
    )


def onert_engine(model: Model, settings: Settings, batches: Batches, folder: Path) -> Engine:
    os.environ["NUM_THREADS"] = "1"
    from onert.experimental import train

    save_model(model, folder / "model.circle")
    session = train.session(str(folder / "model.circle"))
    kind = train.optimizer.SGD if settings.optimizer == "sgd" else train.optimizer.Adam
    with redirect_stdout(StringIO()):
        session.compile(kind(settings.learning_rate), CATEGORICAL, batch_size=settings.batch_size)
    return timed(lambda x, y: session.train_step([x], [y])["loss"][0], batches)


@contextmanager
def torch_engine(
    python: str, model: Model, settings: Settings, batches: Batches, folder: Path, layout: str
) -> Iterator[Engine]:
    graph = infer(link(model), [shape_hint(model.main.inputs[0].shape)]).graph
    names = {tensor: f"t{number}" for number, tensor in enumerate(graph.tensors)}
    arrays: dict[str, Any] = {names[t]: t.value for t in graph.tensors if t.value is not None}
    nodes = [
        [
            n.op,
            [names[t] for t in n.operands],
            names[n.outputs[0]],
            dict(n.options.fields if n.options else {}),
        ]
        for n in graph.nodes
    ]
    x, y = map(np.stack, zip(*batches, strict=True))
    np.savez(folder / "job.npz", x=x, y=y, nodes=json.dumps(nodes, default=str), **arrays)
    script = Path(__file__).parent / "peers" / "training_torch.py"
    job = [folder / "job.npz", settings.optimizer, settings.learning_rate, layout]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipe = subprocess.PIPE
    command = [python, *map(str, [script, *job])]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as peer:

        def run(count: int) -> tuple[list[float], float]:
            assert peer.stdin and peer.stdout
            print(count, file=peer.stdin, flush=True)
            losses, seconds = json.loads(peer.stdout.readline())
            return losses, seconds

        yield run


def untrained(model: Model) -> Model:
    """Returns the model with random weights.

    The trained ResNet is too sensitive to compare engines on. One RELU input that rounds to the
    other side of zero makes runs diverge, even between onert and PyTorch.
    """
    generator, drawn = np.random.default_rng(0), {}
    for parameter in ModelWeights(model).chosen(None):
        shape = parameter.value.shape
        spread = prod(shape[1:]) ** -0.5 if shape[1:] else 0
        value = generator.normal(0, spread, shape).astype(np.float32)
        drawn[parameter] = Tensor.constant(parameter.name, value)
    return with_parameters(model, drawn)


def batches_for(model: Model, size: int) -> Batches:
    """Returns synthetic batches, in which each class is its own pattern plus noise."""
    generator, shape = np.random.default_rng(0), model.main.inputs[0].static_shape[1:]
    patterns = generator.normal(size=(10, *shape)) + generator.normal(
        size=(10, *[1] * (len(shape) - 1), shape[-1])
    )
    classes = generator.integers(0, 10, (COMPARED_STEPS, size))
    samples = (patterns[classes] + generator.normal(size=(*classes.shape, *shape))) / 2
    return list(zip(samples.astype(np.float32), np.eye(10, dtype=np.float32)[classes], strict=True))


def compare(name: str, model: Model, settings: Settings, python: str, seconds: float) -> list[str]:
    """Prints a row, and returns the goals that it misses."""
    batches = batches_for(model, settings.batch_size)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        engines = {
            "Roundel": roundel_engine(model, settings, batches),
            "onert": onert_engine(model, settings, batches, folder),
        }
        first = {peer: run(COMPARED_STEPS) for peer, run in engines.items()}
        is_image = batches[0][0].ndim == 4
        for layout in ("PyTorch", "channels_last") if is_image else ("PyTorch",):
            opened = torch_engine(python, model, settings, batches, folder, layout)
            engines[layout] = stack.enter_context(opened)
            first[layout] = engines[layout](COMPARED_STEPS)
        turns = {peer: [first[peer][1]] for peer in engines}
        for _ in range(max(round(seconds / TURN_SECONDS / len(engines)), 3)):
            for peer, run in engines.items():
                turns[peer].append(run(max(int(TURN_SECONDS / turns[peer][-1]), 1))[1])
    times = {peer: median(samples[1:]) for peer, samples in turns.items()}
    times["PyTorch"] = min(times["PyTorch"], times.get("channels_last", np.inf))
    cells = [name, str(settings.batch_size), settings.optimizer, f"{times['Roundel'] * 1e3:.3g}"]
    cells.append("{:.2f} to {:.2f}".format(*first["Roundel"][0][:: COMPARED_STEPS - 1]))
    missed = []
    for peer in ("onert", "PyTorch"):
        ratio = times[peer] / times["Roundel"]
        apart = np.abs(np.subtract(first[peer][0], first["Roundel"][0])).max()
        cells += [f"{times[peer] * 1e3:.3g}", f"{ratio:.1f}×", f"{apart:.0e}"]
        if ratio < MIN_RATIOS.get((name, peer), 0):
            missed.append(f"{name}, {settings.optimizer}: {ratio:.2f} times as fast as {peer}")
        if peer == "onert" and not apart <= MAX_LOSS_DIFFERENCE:
            missed.append(f"{name}, {settings.optimizer}: losses are {apart:.1e} from onert's")
    print(f"| {' | '.join(cells)} |", flush=True)
    return missed


def profile(name: str, model: Model, settings: Settings) -> None:
    step = StepBuilder(
        Network(model, None), settings, (model.main.inputs[0].static_shape,), weighted=False
    )
    graph = infer(link(step.training())).graph
    inputs = [*batches_for(model, settings.batch_size)[0], np.array(0, np.float32)]
    times = time_steps(graph, choose_target(None), inputs, 1.0)
    print(f"{name}, {settings.optimizer}: {sum(time.seconds for time in times) * 1e6:,.0f} µs")
    for time in sorted(times, key=lambda time: -time.seconds)[:40]:
        rate = f"{time.macs / time.seconds / 1e9:6.1f} GMAC/s" if time.macs else " " * 13
        print(f"{time.seconds * 1e6:9.1f} µs {rate} {' '.join(time.step.operators)} {time.shape}")


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--profile", action="store_true", help="only show Roundel's slowest steps")
    arguments = parser.parse_args()
    resnet = untrained(ir_of(models_in(arguments.corpus) / "resnet8_float.tflite"))
    measure: Callable[[str, Model, Settings], list[str] | None] = profile
    if not arguments.profile:
        measure = partial(compare, python=arguments.peer_python, seconds=arguments.seconds)
        print(f"{cpu_name()}, one thread. Times are in ms.\n")
        print("| Model | Batch | Optimizer | Roundel | Loss | onert | Ratio | Loss gap ", end="")
        print("| PyTorch | Ratio | Loss gap |\n|---|--:|---|" + "--:|" * 8)
    missed = []
    for name, model, size in (("resnet8_float", resnet, 16), ("mlp", perceptron(), 32)):
        for optimizer, rate in RATES.items():
            settings = Settings(
                batch_size=size, optimizer=optimizer, learning_rate=rate, loss=CATEGORICAL
            )
            missed += measure(name, model, settings) or []
    finish(missed)


if __name__ == "__main__":
    main()
