"""Times ONNX's operators for detection, warping and scattering beside onnxruntime's.

Usage: python benchmarks/vision_operators.py [NAME ...]
Each is a model of one node, in ONNX's layout, on one thread. Exits with status 1 if one is slower.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx.parser
from common.command import finish
from shapes.inputs import Inputs
from shapes.worker import Run, open_engine, relative_error

ROUNDS, TOLERANCE = 7, 1e-3
rng = np.random.default_rng(0)


class Case(NamedTuple):
    #: The node, whose operands are x0, x1 and so on: the inputs, and then the constants.
    node: str
    inputs: Inputs
    constants: tuple[np.ndarray, ...] = ()
    outputs: int = 1
    opset: int = 20


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def boxes(count: int, side: int) -> np.ndarray:
    starts = rng.uniform(0, 0.7 * side, (count, 2))
    return np.hstack([starts, starts + rng.uniform(2, 0.3 * side, (count, 2))]).astype(np.float32)


def warp(side: int, axes: int = 2) -> np.ndarray:
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * axes, indexing="ij")[::-1], -1)
    return np.asarray(grid + 0.02 * normal(*grid.shape), np.float32)[None]


def cases() -> dict[str, Case]:
    features, first_image = normal(1, 256, 50, 50), np.zeros(200, np.int64)
    limits = np.array([100]), *np.array([[0.5], [0.9]], np.float32)
    scores = rng.random((1, 80, 8400), np.float32) ** 8
    pool = "<kernel_shape=[2, 2], strides=[2, 2]>"
    corners = np.arange(64 * 112 * 112).reshape(1, 64, 112, 112)[..., ::2, ::2].copy()
    return {
        "nms": Case("NonMaxSuppression", [boxes(8400, 640)[None], scores], limits),
        "warp_image": Case("GridSample", [normal(1, 3, 512, 512), warp(512)]),
        "warp_features": Case("GridSample", [normal(1, 64, 96, 96), warp(96)]),
        "warp_nearest": Case('GridSample <mode="nearest">', [normal(1, 3, 512, 512), warp(512)]),
        "warp_cubic": Case('GridSample <mode="cubic">', [normal(1, 3, 256, 256), warp(256)]),
        "warp_volume": Case("GridSample", [normal(1, 4, 48, 48, 48), warp(48, 3)]),
        "affine_grid": Case("AffineGrid", [normal(1, 2, 3)], (np.array([1, 3, 512, 512]),)),
        "roi_align": Case(
            "RoiAlign <output_height=7, output_width=7, sampling_ratio=2>",
            [features, boxes(200, 50), first_image],
        ),
        "roi_pool": Case(
            "MaxRoiPool <pooled_shape=[7, 7]>",
            [features, np.pad(boxes(200, 50), [(0, 0), (1, 0)])],
        ),
        "deform_conv": Case(
            "DeformConv <pads=[1, 1, 1, 1]> (x0, x2, x1)",
            [normal(1, 64, 56, 56), normal(1, 18, 56, 56)],
            (normal(64, 64, 3, 3),),
            opset=22,
        ),
        "col2im": Case(
            "Col2Im <pads=[1, 1, 1, 1]>",
            [normal(1, 64 * 9, 56 * 56)],
            (np.array([56, 56]), np.array([3, 3])),
        ),
        "overlap_add": Case(
            "Col2Im <strides=[1, 256]>",
            [normal(1, 1024, 200)],
            (np.array([1, 199 * 256 + 1024]), np.array([1, 1024])),
        ),
        "pool_indices": Case(f"MaxPool {pool}", [normal(1, 64, 112, 112)], outputs=2),
        "unpool": Case(f"MaxUnpool {pool}", [normal(*corners.shape), corners]),
        "unique": Case("Unique", [rng.integers(0, 5000, 100_000)], outputs=4),
        "unique_rows": Case("Unique <axis=0>", [rng.integers(0, 20, (20_000, 3))], outputs=4),
        "cumprod": Case("CumProd", [1 + normal(256, 1024) / 99], (np.array(1),), opset=26),
        "scatter_elements": Case(
            'ScatterElements <reduction="max">',
            [normal(2000, 64), rng.integers(0, 2000, (8000, 64)), normal(8000, 64)],
        ),
        "scatter_rows": Case(
            'ScatterND <reduction="add">',
            [normal(2000, 64), rng.integers(0, 2000, (8000, 1)), normal(8000, 64)],
        ),
        "tensor_scatter": Case(
            "TensorScatter", [normal(1, 8, 1024, 64), normal(1, 8, 1, 64), np.array([99])], opset=24
        ),
    }


def write(case: Case, path: Path) -> str:
    names = [f"x{n}" for n in range(len(case.inputs) + len(case.constants))]
    ports = (
        f"{x.dtype.name.replace('float32', 'float')}{list(x.shape)} {name}"
        for name, x in zip(names, case.inputs, strict=False)
    )
    outputs = ", ".join(f"y{n}" for n in range(case.outputs))
    node = case.node if case.node.endswith(")") else f"{case.node} ({', '.join(names)})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {case.opset}]>'
        f"g ({', '.join(ports)}) => ({outputs}) {{ {outputs} = {node} }}"
    )
    constants = map(onnx.numpy_helper.from_array, case.constants, names[len(case.inputs) :])
    model.graph.initializer.extend(constants)
    onnx.save(model, path)
    return str(path)


def milliseconds(run: Run, inputs: Inputs) -> float:
    began = time.process_time()
    run(*inputs)
    return 1e3 * (time.process_time() - began)


def main() -> None:
    known, missed = cases(), []
    print("| Operator | Roundel, ms | onnxruntime, ms | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or known:
        with TemporaryDirectory() as scratch:
            path, inputs = write(known[name], Path(scratch, "model.onnx")), known[name].inputs
            runs = [open_engine(engine, path) for engine in ("roundel", "onnxruntime")]
        times = [[milliseconds(run, inputs) for run in runs] for _ in range(ROUNDS)]
        ours, theirs = np.min(times, axis=0)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}× |", flush=True)
        if relative_error(*(run(*inputs) for run in runs)) > TOLERANCE:
            missed.append(f"the same outputs from {name}")
        if ours > theirs:
            missed.append(f"onnxruntime's speed for {name}")
    finish(missed)


if __name__ == "__main__":
    main()
