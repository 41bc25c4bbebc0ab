"""Prints all-MiniLM-L6-v2's latency beside onnxruntime, and that of a large matrix in each format.

Usage: python benchmarks/transformers_speed.py
The model comes from the model hub. Exits with status 1 if a figure misses its goal.
"""

from itertools import cycle
from statistics import median
from time import perf_counter

import numpy as np
from common.command import finish
from embeddings import HUB_NAME
from huggingface_hub import hf_hub_download

import roundel
from roundel.analysis.bench import compare, time_interleaved
from roundel.analysis.peers import Run
from roundel.formats.source import ModelFile
from roundel.ir import Array, DType
from roundel.ops.core.builder import GraphBuilder
from roundel.runtime.session import Session

LENGTHS, UNSEEN_LENGTHS = (16, 128), (5, 23, 50, 77, 100)
MIN_RATIO = 1.1
MAX_EXTRA_SECONDS = 0.02
SIDE = 4096
MIN_BCQ3_RATIO = 6
#: Each format cycles through this many bytes of copies, so that no cache holds the weights.
STREAMED_BYTES = 300e6


def sentence(length: int) -> list[Array]:
    tokens = np.arange(1000, 1000 + length, dtype=np.int64)[np.newaxis]
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def encoder_table() -> list[str]:
    file = ModelFile(hf_hub_download(HUB_NAME, "onnx/model.onnx"))
    session, missed = Session(file), []
    print("| Tokens | Roundel, ms | onnxruntime, ms | Ratio |\n|--:|--:|--:|--:|")
    for length in LENGTHS:
        ours, theirs = compare(session, file, ["onnxruntime"], sentence(length), 3)
        times = f"{ours.latency.median / 1e3:.2f} | {theirs.latency.median / 1e3:.2f}"
        print(f"| {length} | {times} | {theirs.ratio:.2f}× |")
        if theirs.ratio < MIN_RATIO:
            missed.append(f"{length} tokens {MIN_RATIO}×")

    def seconds(length: int) -> float:
        inputs, began = sentence(length), perf_counter()
        session.run(*inputs)
        return perf_counter() - began

    extras = [seconds(n) - median(seconds(n) for _ in range(3)) for n in UNSEEN_LENGTHS]
    print(f"\nThe first run at an unseen length takes {median(extras) * 1e3:.1f} ms longer", end="")
    print(f" (the median of {len(extras)}; the most is {max(extras) * 1e3:.1f} ms).\n")
    if median(extras) > MAX_EXTRA_SECONDS:
        missed.append("an unseen length")
    return missed


def streamed(model: roundel.Model, bits: float) -> Run:
    sessions = cycle(
        [roundel.Session(model) for _ in range(int(STREAMED_BYTES * 8 / bits / SIDE**2) + 1)]
    )
    return lambda *inputs: next(sessions).run(*inputs)


def matrix_table() -> list[str]:
    random, builder = np.random.default_rng(0), GraphBuilder()
    x, weights = builder.input(DType.FLOAT32, [1, SIDE]), random.normal(size=(SIDE, SIDE))
    model = roundel.Model(builder.model(builder.add("FULLY_CONNECTED", x, weights.astype("f4"))))
    bits = {"q8_0": 8.5, "q4_0": 4.5, "bcq4": 4, "bcq3": 3, "bcq2": 2}
    engines = {"float32": streamed(model, 32)}
    engines |= {to: streamed(roundel.quantize(model, to=to), n) for to, n in bits.items()}
    timed = time_interleaved(engines, [random.normal(size=(1, SIDE)).astype("f4")], 4)
    ratios = {name: timed["float32"].median / latency.median for name, latency in timed.items()}
    print(f"| {SIDE}×{SIDE} times a vector | µs | Over float32 |\n|---|--:|--:|")
    for name, ratio in ratios.items():
        print(f"| {name} | {timed[name].median:,.0f} | {ratio:.1f}× |")
    return [f"bcq3 {MIN_BCQ3_RATIO}×"] if ratios["bcq3"] < MIN_BCQ3_RATIO else []


if __name__ == "__main__":
    finish(encoder_table() + matrix_table())
