"""Pools, convolutions and resizes of images of any size take one compile."""

import numpy as np
import pytest

import roundel
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, write_onnx

POOL = "kernel_shape = [3, 4], strides = [2, 3]"
NODES = [
    f"MaxPool <{POOL}, pads = [1, 1, 1, 2]> (x)",
    f"MaxPool <{POOL}, ceil_mode = 1> (x)",
    f'MaxPool <{POOL}, auto_pad = "SAME_LOWER"> (x)',
    "MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)",
    "MaxPool <kernel_shape = [2, 2], dilations = [2, 1], pads = [1, 0, 1, 1]> (x)",
    f"AveragePool <{POOL}, pads = [1, 1, 1, 1], ceil_mode = 1> (x)",
    f"AveragePool <{POOL}, pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1> (x)",
    f'AveragePool <{POOL}, auto_pad = "SAME_UPPER", count_include_pad = 1> (x)',
    f'AveragePool <{POOL}, auto_pad = "SAME_LOWER"> (x)',
    f'LpPool <{POOL}, auto_pad = "SAME_UPPER"> (x)',
    "GlobalMaxPool (x)",
    'Conv <strides = [2, 3], auto_pad = "SAME_LOWER"> (x, w)',
    'Conv <strides = [2, 3], auto_pad = "SAME_UPPER"> (x, w)',
    "ConvTranspose <strides = [2, 2], pads = [0, 1, 1, 1]> (x, w)",
    "ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 0]> (x, w)",
    'ConvTranspose <strides = [2, 3], auto_pad = "SAME_LOWER"> (x, w)',
    "ConvTranspose <strides = [2, 1], dilations = [1, 2]> (x, w)",
    'Resize <mode = "linear"> (x, , doubled)',
    'Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, , , sizes)',
    'Resize <mode = "linear"> (x, , halves)',
    'Resize <mode = "cubic"> (x, , doubled)',
    'Resize <mode = "nearest"> (x, , doubled)',
    'Resize <mode = "nearest"> (x, , halves)',
    'Resize <mode = "linear"> (x, , inexact)',
]
SIZES = [(8, 8), (3, 4), (4, 5), (5, 6), (17, 33), (6, 16)]


def _write(path, node, rng):
    constants = {
        "w": rng.normal(size=(4, 4, 3, 4)).astype(np.float32),
        "doubled": np.array([1, 1, 2, 2], np.float32),
        "halves": np.array([1, 1, 0.5, 1.5], np.float32),
        "inexact": np.array([1, 1, 0.7, 1.3], np.float32),
        "sizes": np.array([1, 4, 9, 5]),
    }
    text = f"g (float[1, 4, height, width] x) => (float[a, b, c, d] y) {{ y = {node} }}"
    return write_onnx(path / "m.onnx", text, **constants)


@pytest.mark.parametrize("node", NODES)
def test_one_program_matches_onnxruntime_at_every_size(node, tmp_path, compiles, rng):
    path = _write(tmp_path, node, rng)
    session, judge = roundel.Session(path), onnxruntime_session(path)
    counts = set()
    for size in SIZES:
        x = rng.normal(size=(1, 4, *size)).astype(np.float32)
        assert_agree(session.run(x), judge(x), str(size))
        counts.add(len(compiles))
    assert counts == {1}


@pytest.mark.parametrize("scales", ["doubled", "halves"])
def test_a_resized_size_is_not_read_from_data(scales, tmp_path, rng):
    model = roundel.load(_write(tmp_path, f'Resize <mode = "linear"> (x, , {scales})', rng))
    graph = model._ir.main
    height, width = graph.inputs[0].shape[2:]
    expected = (2 * height, 2 * width) if scales == "doubled" else (height // 2, 3 * width // 2)
    assert graph.outputs[0].shape[2:] == expected


def test_a_fixed_output_shape_crops_inputs_of_any_size(tmp_path, compiles, rng):
    path = _write(tmp_path, "ConvTranspose <strides = [2, 2], output_shape = [12, 14]> (x, w)", rng)
    session, judge = roundel.Session(path), onnxruntime_session(path)
    for size in (5, 6), (6, 6), (6, 7):
        x = rng.normal(size=(1, 4, *size)).astype(np.float32)
        assert_agree(session.run(x), judge(x), str(size))
    assert len(compiles) == 1
