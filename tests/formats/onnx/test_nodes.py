"""ONNX's own backend node tests: each case passes or is refused, and none is wrong."""

import os
import pickle
import random
import re
import warnings

import numpy as np
import pytest
from hypothesis import settings

import roundel
from tests.support.engines import assert_agree
from tests.support.tools import package

#: Every float32 case of these must pass.
FAMILIES = re.compile(
    r"Conv(Transpose)?|Gemm|MatMul|(Global)?(Average|Max|Lp)Pool|\w+Normalization|LRN|Reduce\w+|"
    r"Arg(Max|Min)|(Leaky|P|Thresholded)?Relu|(C|S|G)?[Ee]lu|(Hard)?(Sigmoid|Swish)|Tanh|Mish|Clip|"
    r"(Log)?Soft\w*?(max|plus|sign)|Resize|Pad|Slice|Gather(Elements|ND)?|LSTM|GRU|RNN|"
    r"NonMaxSuppression|(Affine)?Grid(Sample)?|RoiAlign|DeformConv|Col2Im|MaxUnpool|Unique|"
    r"Scatter(Elements|ND)|TensorScatter|DFT|STFT"
)
NATIVE_SHARE = 1 if os.environ.get("ROUNDEL_ONNX_NATIVE") else 0.05
SHARES = 2


@pytest.fixture(scope="module")
def cases(pytestconfig):
    """Generating them is slow, so they are kept for each release of onnx."""
    onnx = package("onnx")
    stored = pytestconfig.cache.mkdir("onnx-node-cases") / f"{onnx.__version__}.pickle"
    if not stored.exists():
        with warnings.catch_warnings(action="ignore"):
            generated = package("onnx.backend.test.case.node").collect_testcases(None)
        partial = stored.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(generated))
        partial.replace(stored)
    return pickle.loads(stored.read_bytes())


def as_array(given):
    onnx = package("onnx")
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


def is_required(case):
    graph, types = case.model.graph, package("onnx").TensorProto
    return (
        len(graph.node) == 1
        and FAMILIES.fullmatch(graph.node[0].op_type)
        and graph.input[0].type.tensor_type.elem_type == types.FLOAT
    )


def assert_passes(case, session):
    """Within ONNX's tolerances, or within Roundel's own."""
    for inputs, outputs in case.data_sets:
        results = session.run(*map(as_array, inputs))
        if "bernoulli" in case.name:
            # The expected draws are those of NumPy's generator, which no engine shares.
            assert results[0].dtype == outputs[0].dtype
            assert set(results[0].tolist()) <= {0, 1}
            continue
        for got, expected in zip(results, map(as_array, outputs), strict=True):
            is_alike = (got.dtype, got.shape) == (expected.dtype, expected.shape)
            is_real = is_alike and got.dtype.kind == "f"
            if not (is_real and np.allclose(got, expected, case.rtol, case.atol, equal_nan=True)):
                assert_agree([got], [expected], f"{case.name} in the {session.engine} engine")


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_passes_or_is_refused_by_name(cases, tmp_path, share):
    path, chance, passed = tmp_path / "case.onnx", random.Random(share), 0
    for case in cases[share::SHARES]:
        # These spell out another case in dozens of nodes, so a quick run takes a few.
        if "expanded" in case.name and settings().derandomize and chance.random() > 0.15:
            continue
        path.write_bytes(case.model.SerializeToString())
        try:
            model = roundel.load(path)
        except roundel.UnsupportedError as refusal:
            assert not is_required(case), f"{case.name}: {refusal}"  # noqa: PT017
            continue
        assert_passes(case, roundel.Session(model, engine="reference"))
        if chance.random() < NATIVE_SHARE:
            assert_passes(case, roundel.Session(model))
        passed += 1
    print(f"{passed} cases pass")
    assert passed >= (1100 if settings().derandomize else 1500) / SHARES
    assert sum(map(bool, map(is_required, cases))) >= 300
