"""Quantizes a model by the ranges that the reference sees, and judges the result."""

import os
from collections import defaultdict
from itertools import pairwise

import numpy as np

import roundel
from roundel import reference
from roundel.ir import DType
from roundel.ir.state import State
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.checks import has_scale
from roundel.ops.core.linking import link
from roundel.quantization.floats import to_float
from roundel.quantization.ptq.convert import apply
from roundel.quantization.ptq.qparams import QParams
from roundel.quantization.scheme import Scheme

#: Set ROUNDEL_ALL_SCHEMES to take every operator and every real model through every scheme.
ALL_SCHEMES = bool(os.environ.get("ROUNDEL_ALL_SCHEMES"))
FULL = ("int8", "uint8", "int16")


def ranges_of(model, samples, percentile=0, graph=0):
    """ONE's statistic over each sample's extremes. Subgraphs are not looked into."""
    linked, seen = link(model, graph), defaultdict(list)
    for inputs in samples:
        for tensor, value in reference.trace(linked, inputs, State()):
            if tensor.dtype is DType.FLOAT32:
                counted = value[value != np.finfo(np.float32).min]
                seen[tensor].append((counted.min(), counted.max()) if counted.size else (0, 0))
    with np.errstate(invalid="ignore"):
        return {
            tensor: tuple(
                float(np.percentile(ends, share))
                for ends, share in zip(
                    np.array(pairs).T, (percentile, 100 - percentile), strict=True
                )
            )
            for tensor, pairs in seen.items()
        }


def quantized(model, samples, to="int8", **options):
    model = to_float(model)
    return apply(model, ranges_of(model, samples), Scheme.of(to, **options))


def grid_of(tensor):
    return QParams.of(tensor.dtype, tensor.scale, tensor.zero_point)


def stored_inputs(model, inputs):
    pairs = zip(model.main.inputs, inputs, strict=True)
    return [grid_of(t).round(np.asarray(x)) if has_scale(t) else x for t, x in pairs]


def real_outputs(model, outputs):
    pairs = zip(model.main.outputs, outputs, strict=True)
    return [grid_of(t).real(y) if has_scale(t) else y for t, y in pairs]


def error_of(got, expected):
    """The root mean square error as a share of the largest magnitude, in the worst output."""
    return max(
        np.sqrt(np.mean(np.square(a.astype(float) - b))) / max(np.abs(b).max(), 1e-3)
        for a, b in zip(got, expected, strict=True)
        if b.size
    )


def named(model):
    return {tensor.name: tensor for graph in model.graphs for tensor in graph.tensors}


def perceptron(*layers):
    """Dense layers named `layer0` and so on, each given as (weights, bias), with ReLU between."""
    builder = GraphBuilder()
    x = builder.input(DType.FLOAT32, [1, layers[0][0].shape[1]], name="x")
    for number, (weights, bias) in enumerate(layers):
        x = builder.add(
            "FULLY_CONNECTED",
            x,
            np.float32(weights),
            np.float32(bias),
            name=f"layer{number}",
            fused_activation_function=int(number < len(layers) - 1),
        )
    return roundel.Model(builder.model(x))


def random_layers(*widths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=(units, depth)) * np.sqrt(2 / depth), rng.normal(size=units) / 10)
        for depth, units in pairwise(widths)
    ]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def interpreted(model, stack):
    """The first output for each sample, in real numbers and without a compile."""
    session = roundel.Session(model, engine="reference", float_io=True)
    return session.run_many(stack[:, None])[0][:, 0]


def relative_error(model, original, stack):
    exact = interpreted(original, stack)
    return np.linalg.norm(interpreted(model, stack) - exact) / np.linalg.norm(exact)


def fragile(*offsets):
    """Returns layers that add each offset and subtract it again, which wastes quantized range."""
    layers = [[np.eye(8)[::-1], np.zeros(8)] for _ in range(len(offsets) + 1)]
    for number, offset in enumerate(offsets):
        layers[number][1] += offset
        layers[number + 1][1] -= offset
    return perceptron(*layers)


FRAGILE = fragile(4, 4, 100, 4)
