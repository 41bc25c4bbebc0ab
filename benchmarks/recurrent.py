"""Prints the time for one step of ONNX's recurrent layers and loops, beside onnxruntime's.

Usage: python benchmarks/recurrent.py
Both engines use one thread and take turns. Each figure is the least CPU time of several rounds.
The sequence length and the batch are dynamic. Exits with status 1 if a figure misses its goal.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time
from timeit import Timer

import numpy as np
import onnx
from common.command import finish

import roundel
from roundel.analysis.peers import onnxruntime_session
from roundel.ir import Array

GOAL = 1.5
FEATURES, ROUNDS = 64, 9
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
#: The hidden size, the batch and the numbers of steps.
SIZES = (
    (32, 1, (1, 100, 10_000)),
    (128, 1, (1, 100, 10_000)),
    (512, 1, (1, 100)),
    (128, 8, (1, 100)),
    (256, 32, (1, 100)),
)
LOOP = """g (float[64] x, int64 steps) => (float[?, 64] y) {{
    last, y = Loop({count}, yes, x) <body = b (int64 i, bool on, float[64] v)
        => (bool more, float[64] next, float[64] row) {{
      next = Tanh(v)  row = Identity(next)  done = Add(i, one)  more = {test} }}> }}"""
LOOPS = {
    "Loop, counted": LOOP.format(count="steps", test="Identity(on)"),
    "Loop, with a condition": LOOP.format(count='""', test="Less(done, steps)"),
}

RNG = np.random.default_rng(0)
#: A label, the graph in ONNX's syntax, its constants, and the inputs for each number of steps.
Case = tuple[str, str, Mapping[str, Array], Mapping[int, dict[str, Array]]]


def normal(*shape: int) -> Array:
    return RNG.standard_normal(shape, np.float32)


def layer(op: str, units: int) -> tuple[str, dict[str, Array]]:
    """Returns a layer's graph in ONNX's syntax, and its weights."""
    options, rows = ", linear_before_reset=1" if op == "GRU" else "", GATES[op] * units
    text = f"""g (float[steps, batch, {FEATURES}] x) => (float[?, ?, ?, ?] y) {{
        y = {op}<hidden_size={units}{options}>(x, w, r, b) }}"""
    return text, {
        "w": normal(1, rows, FEATURES) / FEATURES**0.5,
        "r": normal(1, rows, units) / (2 * units**0.5),
        "b": normal(1, 2 * rows),
    }


def save(text: str, constants: Mapping[str, Array], path: Path) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())
    onnx.save(model, path)


def cases() -> Iterator[Case]:
    for op in GATES:
        for units, batch, lengths in SIZES:
            text, weights = layer(op, units)
            inputs = {steps: {"x": normal(steps, batch, FEATURES)} for steps in lengths}
            yield f"{op}, {units} units, batch {batch}", text, weights, inputs
    for label, text in LOOPS.items():
        inputs = {steps: {"x": normal(64), "steps": np.array(steps)} for steps in (100, 10_000)}
        yield label, text, {"yes": np.array(True), "one": np.array(1)}, inputs


def least_seconds(*calls: Callable[[], object]) -> list[float]:
    timers = [Timer(call, timer=thread_time) for call in calls]
    repeats = max(int(0.003 / timers[0].timeit(1)), 1)
    rounds = [[timer.timeit(repeats) / repeats for timer in timers] for _ in range(ROUNDS)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def measure(case: Case, path: Path) -> Iterator[str]:
    """Prints a row for each number of steps, and yields the missed goals."""
    label, text, constants, input_sets = case
    save(text, constants, path)
    session, peer = roundel.Session(path, threads=1), onnxruntime_session(path)
    for steps, inputs in input_sets.items():
        calls = partial(session.run, *inputs.values()), partial(peer.run, None, inputs)
        np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], atol=1e-4)
        ours, theirs = (seconds / steps * 1e6 for seconds in least_seconds(*calls))
        print(f"| {label} | {steps:,} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}× |")
        if theirs / ours < GOAL:
            yield f"{GOAL}× onnxruntime in {label} over {steps} steps"


def main() -> None:
    print("| Layer | Steps | Roundel, µs a step | onnxruntime | Speed-up |")
    print("|---|--:|--:|--:|--:|")
    with TemporaryDirectory() as folder:
        missed = [goal for case in cases() for goal in measure(case, Path(folder, "model.onnx"))]
    finish(missed)


if __name__ == "__main__":
    main()
