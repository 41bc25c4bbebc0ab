"""Each operator in each scheme: near the float one, and alike in both engines and the peers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.compiler.pipeline import without_kernels
from roundel.ir import DType
from roundel.ir.dims import is_static
from roundel.ops import OPERATORS
from roundel.ops.core.linking import link
from roundel.ops.core.traits import ScaleRule
from roundel.quantization.one.fake_quant import fake_quantize
from roundel.quantization.ptq.conventions import ONE, convention_for
from roundel.quantization.ptq.convert import apply
from roundel.quantization.scheme import LAYER_TYPES, LayerOverride, Scheme
from roundel.runtime.session import Session
from tests.support.cases.arranging import MAKERS, Arranger
from tests.support.cases.common import seeds
from tests.support.engines import (
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    next_target,
    tflite_micro,
)
from tests.support.models.float_operators import float_case
from tests.support.models.rewrite_patterns import tangle
from tests.support.quantizing import (
    ALL_SCHEMES,
    error_of,
    ranges_of,
    real_outputs,
    stored_inputs,
)

I8, U8, I16 = DType.INT8, DType.UINT8, DType.INT16
#: The type of the layers, and the scheme around them.
FORMS = {
    "int8": (I8, Scheme.of("int8")),
    "int16 in int8": (I16, Scheme.of("int8", input_type="int16", output_type="int16")),
    "uint8 layer": (U8, Scheme.of("uint8")),
    "uint8 channel": (U8, Scheme.of("uint8", granularity="channel")),
    "int16": (I16, Scheme.of("int16")),
}
SEEDS = range(6 if ALL_SCHEMES else 1)
#: An input that is rounded across a jump changes the result by the whole jump.
_JUMPING = {"CEIL", "FLOOR", "FLOOR_DIV", "FLOOR_MOD", "ROUND", "SIGN"}
#: tflite-micro lacks these in float too. Its STRIDED_SLICE lacks only some of the masks.
_NOT_IN_MICRO = {"GELU", "REDUCE_PROD", "RELU_0_TO_1", "RELU_N1_TO_1", "SELECT", "TILE", "TOPK_V2"}
_NOT_IN_MICRO |= {"STRIDED_SLICE"}
#: In steps. LiteRT rounds these once where tflite-micro rounds twice.
_LITERT_DIFFERS = {"FULLY_CONNECTED": 1, "UNIDIRECTIONAL_SEQUENCE_LSTM": 2}


def names_in(form):
    dtype, scheme = FORMS[form]
    convention = convention_for(dtype, scheme)
    kinds = [kind for kind, op in OPERATORS.items() if convention.runs(op, dtype)]
    return sorted(kind.removeprefix("CUSTOM ").strip("'") for kind in kinds)


def in_form(form, model, inputs):
    dtype, scheme = FORMS[form]
    layers = tuple(
        LayerOverride(node.outputs, dtype, scheme.granularity) for node in model.main.nodes
    )
    scheme = Scheme(**vars(scheme) | {"layers": layers})
    result = apply(model, ranges_of(model, [inputs]), scheme)
    assert all(node.op == "SPACE_TO_BATCH_ND" and dtype is I8 for node in result.left_float)
    return result.model, stored_inputs(result.model, inputs)


@pytest.mark.parametrize("form", FORMS)
def test_each_operator_is_near_the_float_one(form):
    dtype, scheme = FORMS[form]
    for name in names_in(form):
        for seed in SEEDS:
            case = float_case([name], seed)
            model, stored = in_form(form, *case)
            outputs = interpret(model, stored)
            is_weighted = name in OPERATORS and OPERATORS[name].weight_channel_axis is not None
            has_int8_weights = scheme.to == "int8" and is_weighted
            most = 0.001 if dtype is I16 and not has_int8_weights else 0.015
            error = error_of(real_outputs(model, outputs), interpret(*case))
            is_exact = outputs[0].dtype.kind == "b" or name.startswith("ARG_")
            assert error < (0.15 if name in _JUMPING or is_exact else most), (name, seed)
            if scheme.to != "int8":
                continue
            if name not in _NOT_IN_MICRO:
                assert_agree(tflite_micro(model)(stored), outputs, f"{name}, tflite-micro")
            theirs = litert_reference(model, stored)
            # LiteRT's int16 RSQRT is a table of its own.
            if (name, dtype) != ("RSQRT", I16):
                assert_agree(theirs, outputs, f"{name}, LiteRT", steps=_LITERT_DIFFERS.get(name, 0))


@pytest.mark.parametrize("form", FORMS)
def test_each_operator_runs_natively(form):
    """A quick run takes a different share of the operators in each form."""
    names = names_in(form)
    names = names if ALL_SCHEMES else names[list(FORMS).index(form) :: 12]
    for seed in SEEDS[:3]:
        model, stored = in_form(form, *float_case(names, seed))
        assert not any(without_kernels(link(model)))
        assert_native_agrees(model, stored, next_target(form))


@pytest.mark.parametrize("dtype", [U8, I16])
def test_what_only_moves_values_keeps_their_meaning_between_scales(dtype):
    """These are all that ONE gives an output range of their own, late parameters included."""
    copying = {
        kind
        for kind, op in OPERATORS.items()
        if kind in MAKERS and ONE.runs(op, dtype)
        if op.one_scale not in (ScaleRule.FROM_INPUT, ScaleRule.SHARED)
    }
    s = Arranger(dtype is U8, dtype, late=0.3, unlike=1, most_rank=4)
    model = s.model(*(output for name in sorted(copying) for output in MAKERS[name](s)))
    outputs = interpret(model, s.values)
    real = [
        (x.astype(np.float32) - t.zero_point) * t.scale if t.is_quantized else x
        for t, x in zip(model.main.inputs, s.values, strict=True)
    ]
    expected = interpret(fake_quantize(model), real)
    for tensor, got, wanted in zip(
        model.main.outputs, real_outputs(model, outputs), expected, strict=True
    ):
        np.testing.assert_allclose(got, wanted, 0, 1.01 * tensor.scale, err_msg=tensor.name)
    if ALL_SCHEMES or dtype is U8:
        assert_agree(Session(model).run(*s.values), outputs)


@settings(max_examples=settings().max_examples * (16 if ALL_SCHEMES else 1))
@given(seeds, st.sampled_from(["int8", "int8", "uint8", "int16"]), st.data())
def test_random_graphs_in_random_mixtures_of_types(seed, to, data):
    model, inputs = tangle(seed)
    nodes = st.sampled_from(model.main.nodes)
    types = st.sampled_from([t for t in LAYER_TYPES if to != "int8" or t is not U8])
    chosen = data.draw(st.dictionaries(nodes, types, max_size=3))
    ends = st.sampled_from([(), (), (DType.FLOAT32,), (I16,)])
    layers = tuple(LayerOverride(node.outputs, dtype) for node, dtype in chosen.items())
    scheme = Scheme(to, "channel", data.draw(ends), data.draw(ends), layers)
    ranges = ranges_of(model, [inputs])
    result = apply(model, ranges, scheme)
    for node, dtype in chosen.items():
        assert result.tensors[node.outputs[0]].dtype is dtype or node in result.left_float
    stored = stored_inputs(result.model, inputs)
    outputs = interpret(result.model, stored)
    # A root of a small variance magnifies any rounding.
    is_exact = to == "int16" and {*chosen.values()} <= {I16, DType.FLOAT32}
    if is_exact or not any("SQRT" in node.op for node in model.main.nodes):
        largest = np.abs(list(ranges.values())).max()
        pairs = zip(real_outputs(result.model, outputs), interpret(model, inputs), strict=True)
        for got, wanted in pairs:
            assert np.abs(got - wanted).mean() <= largest * (0.002 if is_exact else 0.04)
    if all(t.dtype is not DType.FLOAT32 for t in result.model.main.tensors):
        if ALL_SCHEMES or seed % 3 == 0:
            assert_native_agrees(result.model, stored, next_target("tangles"))
        if to == "int8" and is_static(model.main.inputs[0].shape):
            assert_agree(tflite_micro(result.model)(stored), outputs)
