"""Random attributes against onnxruntime. ONNX's node tests give most of them at run time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from tests.support.engines import assert_agree
from tests.support.models.onnx_models import onnxruntime_session, write_onnx

X = np.random.default_rng(0).standard_normal((1, 2, 7, 6), np.float32)
DIMS = st.sampled_from(["1, 2, 7, 6", "n, 2, height, width"])


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


def assert_alike(folders, dims, node, **constants):
    text = f"g (float[{dims}] x) => (float[?, ?, ?, ?] y) {{ y = {node} }}"
    path = write_onnx(folders.mktemp("onnx") / "m.onnx", text, **constants)
    got = roundel.Session(path, engine="reference").run(X)
    assert_agree(got, onnxruntime_session(path)(X), node)


@given(
    DIMS,
    pairs(-6, 8),
    pairs(-9, 9),
    st.lists(st.sampled_from([-2, -1, 1, 3]), min_size=2, max_size=2),
)
def test_slices(tmp_path_factory, dims, starts, ends, steps):
    bounds = {"starts": starts, "ends": ends, "axes": [-1, 2], "steps": steps}
    assert_alike(tmp_path_factory, dims, "Slice(x, starts, ends, axes, steps)", **bounds)


@given(DIMS, st.sampled_from(["constant", "reflect", "edge", "wrap"]), pairs(0, 4), pairs(0, 4))
def test_padding(tmp_path_factory, dims, mode, before, after):
    pads = [0, 0, *before, 0, 0, *after]
    assert_alike(tmp_path_factory, dims, f'Pad<mode="{mode}">(x, pads)', pads=pads)


@given(DIMS, st.data(), pairs(2, 4), pairs(1, 4), pairs(0, 1), pairs(0, 1))
def test_pools(tmp_path_factory, dims, data, taps, strides, before, after):
    op = data.draw(
        st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
    )
    window = f"kernel_shape={taps}, strides={strides}, pads={before + after}"
    assert_alike(
        tmp_path_factory, dims, f"{op} {window}, ceil_mode={data.draw(st.integers(0, 1))}>(x)"
    )


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
@pytest.mark.parametrize(("taps", "pads"), [([30000, 30000], [0] * 4), ([4, 20], [0, 1, 1, 2])])
def test_a_window_may_be_far_larger_than_its_image(tmp_path_factory, op, taps, pads):
    window = f"kernel_shape={taps}, strides={taps}, pads={pads}, ceil_mode=1"
    assert_alike(tmp_path_factory, "1, 2, 7, 6", f"{op} {window}>(x)")


@given(
    DIMS,
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.lists(st.sampled_from([0.5, 0.75, 1, 1.5, 2, 3]), min_size=2, max_size=2),
)
def test_resizing(tmp_path_factory, dims, mode, transform, scales):
    node = f'Resize<mode="{mode}", coordinate_transformation_mode="{transform}">(x, , scales)'
    assert_alike(tmp_path_factory, dims, node, scales=np.float32([1, 1, *scales]))
