"""Prints how long a model takes to compile and to open, and how that grows with a graph's size.

Usage: python benchmarks/startup.py CORPUS
Exits with status 1 if a figure misses its goal.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from common.command import corpus_parser, finish, models_in

import roundel
from roundel.ir import DType, Model, Node
from roundel.ops.core.builder import GraphBuilder

NODE_COUNTS = (1_000, 10_000)
MAX_GROWTH = 13
MAX_COMPILE_SECONDS = 3.0
MAX_OPEN_SECONDS = 0.15
STARTS = 5

# Roundel's modules and LLVM load on first use, so their import is part of what is timed.
TIME_TO_OPEN = """
import sys, time, numpy, roundel
start = time.perf_counter()
Session = roundel.Session
imported = time.perf_counter()
Session(sys.argv[1])
print(time.perf_counter() - start, imported - start)
"""


def start_table(model: Path) -> list[str]:
    def seconds_to_open(cache: str) -> list[float]:
        command = [sys.executable, "-c", TIME_TO_OPEN, str(model)]
        # An installed package has its bytecode, which a checkout gets only if Python may write it.
        settings = {"ROUNDEL_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        printed = subprocess.check_output(command, env=os.environ | settings)
        return [float(seconds) for seconds in printed.split()]

    cold, warm, importing = [], [], []
    for _ in range(STARTS):
        with TemporaryDirectory() as cache:
            cold.append(seconds_to_open(cache)[0])
            whole, imports = seconds_to_open(cache)
            warm.append(whole)
            importing.append(imports)
    print(f"| {model.stem}, in a new process | Time |\n|---|--:|")
    print(f"| Read, check and compile | {median(cold):.2f} s |")
    print(f"| Open from the code cache | {median(warm) * 1000:.0f} ms |")
    print(f"| of which importing Roundel | {median(importing) * 1000:.0f} ms |")
    goals = (("compile", cold, MAX_COMPILE_SECONDS), ("open", warm, MAX_OPEN_SECONDS))
    return [f"{what} in {most} s" for what, times, most in goals if median(times) > most]


def chain(length: int) -> Model:
    """Returns a chain of `length` nodes, in residual blocks of four."""
    builder = GraphBuilder()
    x = builder.input(DType.FLOAT32, [2, 8])
    dense = builder.add("FULLY_CONNECTED", x, np.eye(8, dtype=np.float32))
    block = builder.graph(builder.add("SOFTMAX", builder.add("RELU", builder.add("ADD", dense, x))))
    nodes: list[Node] = []
    last = x
    while len(nodes) < length:
        copies = {x: last} | {node.outputs[0]: replace(node.outputs[0]) for node in block.nodes}
        nodes += [node.rewired(copies) for node in block.nodes]
        last = copies[block.outputs[0]]
    return Model((replace(block, nodes=tuple(nodes), outputs=(last,)),))


def growth_table() -> list[str]:
    print("| Nodes | Load, s | Compile, s |\n|--:|--:|--:|")
    totals = []
    with TemporaryDirectory() as folder:
        os.environ["ROUNDEL_CACHE_DIR"] = folder
        for count in NODE_COUNTS:
            path = Path(folder, "chain.circle")
            roundel.Model(chain(count)).save(path)
            began = time.perf_counter()
            model = roundel.load(path)
            loaded = time.perf_counter()
            roundel.Session(model)
            totals.append(time.perf_counter() - began)
            print(f"| {count:,} | {loaded - began:.2f} | {totals[-1] - (loaded - began):.2f} |")
    return [f"growth of at most {MAX_GROWTH}×"] if totals[1] > MAX_GROWTH * totals[0] else []


def main() -> None:
    models = models_in(corpus_parser(__doc__).parse_args().corpus)
    missed = start_table(models / "mobilenet_v2_int8.tflite")
    print()
    finish(missed + growth_table())


if __name__ == "__main__":
    main()
