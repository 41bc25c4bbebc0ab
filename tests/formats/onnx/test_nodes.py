"""ONNX's own backend node tests: each case passes or is refused, and none is wrong."""

import os
import random
import re

import pytest
from hypothesis import settings

import roundel
from tests.support.models.onnx_node_cases import assert_passes, node_cases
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
    return node_cases(pytestconfig.cache.mkdir("onnx-node-cases"))


def is_required(case):
    graph, types = case.model.graph, package("onnx").TensorProto
    return (
        len(graph.node) == 1
        and FAMILIES.fullmatch(graph.node[0].op_type)
        and graph.input[0].type.tensor_type.elem_type == types.FLOAT
    )


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_passes_or_is_refused_by_name(cases, share):
    chance, passed = random.Random(share), 0
    for case in cases[share::SHARES]:
        # These spell out another case in dozens of nodes, so a quick run takes a few.
        if "expanded" in case.name and settings().derandomize and chance.random() > 0.15:
            continue
        try:
            model = roundel.load(case.model)
            reference = roundel.Session(model, engine="reference")
        except roundel.UnsupportedError as refusal:
            assert not is_required(case), f"{case.name}: {refusal}"  # noqa: PT017
            continue
        assert_passes(case, reference)
        if chance.random() < NATIVE_SHARE:
            assert_passes(case, roundel.Session(model))
        passed += 1
    print(f"{passed} cases pass")
    assert passed >= (1300 if settings().derandomize else 1850) / SHARES
    assert sum(map(bool, map(is_required, cases))) >= 300
