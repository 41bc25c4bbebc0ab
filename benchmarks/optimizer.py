"""Prints how long the default pipeline takes on transformers of 2,000 and 20,000 nodes.

Usage: python benchmarks/optimizer.py
Exits with status 1 if a figure misses its goal.
"""

import time

import numpy as np
from common.command import finish, unmet

import roundel
from roundel.ir import Array, DType, Model, Tensor
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import int32s

TOKENS, WIDTH, HEADS = 16, 64, 4
NODE_COUNTS = (2_000, 20_000)
MAX_SECONDS = 3.0
MAX_GROWTH = 13


class Transformer(GraphBuilder):
    """Builds a transformer decomposed into primitive operators, as exporters write it."""

    rng = np.random.default_rng(0)

    def numbers(self, *shape: int) -> Array:
        return self.rng.normal(0, 0.1, shape).astype(np.float32)

    def linear(self, x: Tensor, inputs: int, outputs: int) -> Tensor:
        weights = self.add("TRANSPOSE", self.numbers(outputs, inputs), int32s([1, 0]))
        return self.add("ADD", self.add("BATCH_MATMUL", x, weights), self.numbers(outputs))

    def norm(self, x: Tensor) -> Tensor:
        last = int32s([-1])
        centred = self.add("SUB", x, self.add("MEAN", x, last, keep_dims=True))
        variance = self.add("MEAN", self.add("MUL", centred, centred), last, keep_dims=True)
        spread = self.add("SQRT", self.add("ADD", variance, np.array(1e-5, np.float32)))
        scaled = self.add("MUL", self.add("DIV", centred, spread), self.numbers(WIDTH))
        return self.add("ADD", scaled, self.numbers(WIDTH))

    def heads(self, x: Tensor) -> Tensor:
        split = self.add("RESHAPE", self.linear(x, WIDTH, WIDTH), int32s([1, TOKENS, HEADS, -1]))
        return self.add("TRANSPOSE", split, int32s([0, 2, 1, 3]))

    def layer(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        queries, keys, values = (self.heads(normed) for _ in range(3))
        scores = self.add(
            "BATCH_MATMUL", queries, self.add("TRANSPOSE", keys, int32s([0, 1, 3, 2]))
        )
        weights = self.add("SOFTMAX", self.add("MUL", scores, np.array(0.25, np.float32)))
        mixed = self.add(
            "TRANSPOSE", self.add("BATCH_MATMUL", weights, values), int32s([0, 2, 1, 3])
        )
        joined = self.add("RESHAPE", mixed, int32s([1, TOKENS, WIDTH]))
        x = self.add("ADD", x, self.linear(joined, WIDTH, WIDTH))
        hidden = self.add("GELU", self.linear(self.norm(x), WIDTH, 4 * WIDTH))
        return self.add("ADD", x, self.linear(hidden, 4 * WIDTH, WIDTH))


def transformer(nodes: int) -> Model:
    builder = Transformer()
    x = builder.layer(builder.input(DType.FLOAT32, [1, TOKENS, WIDTH]))
    for _ in range(nodes // len(builder.graph(x).nodes)):
        x = builder.layer(x)
    return builder.model(x)


def main() -> None:
    print("| Nodes | After | Time, s |\n|--:|--:|--:|")
    times = []
    for count in NODE_COUNTS:
        model = transformer(count)
        began = time.perf_counter()
        result = roundel.optimize(roundel.Model(model))._ir
        times.append(time.perf_counter() - began)
        print(f"| {len(model.main.nodes):,} | {len(result.main.nodes):,} | {times[-1]:.2f} |")
    goals = {
        f"{MAX_SECONDS} s": times[0] <= MAX_SECONDS,
        f"growth of at most {MAX_GROWTH}×": times[1] <= MAX_GROWTH * times[0],
    }
    finish(unmet(goals))


if __name__ == "__main__":
    main()
