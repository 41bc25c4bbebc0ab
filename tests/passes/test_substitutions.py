"""Checks decompositions: on request, of custom operators, and for LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.ir import DType, Symbol, Tensor
from roundel.ops.core.fused_activation import Activation
from roundel.ops.nn.attention import RopeMode
from roundel.ops.nn.bcq import BcqMatrix
from roundel.ops.nn.matmul import WeightsFormat
from roundel.passes.legalization import for_litert
from roundel.runtime.session import Session
from tests.support.cases.recurrent import HYBRID, LSTM_EXTRAS, Layers
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.models.formulas import Term, case_of, counted
from tests.support.optimizing import assert_same_results, operators, optimized
from tests.support.sketch import F32, I8
from tests.support.tools import package

I32, I64 = DType.INT32, DType.INT64
RELU = {"fused_activation_function": Activation.RELU}
LENGTH = Symbol("length", 3).dim
FC = "FULLY_CONNECTED"
CLUSTERS = np.array([[2, 3], [1, 2]], np.int32)

SUBSTITUTED = [
    ("replace_sub_with_add", lambda s: s.SUB(s.x(2, 3), s.c(3), **RELU), "ADD"),
    (
        "replace_cw_mul_add_with_depthwise_conv",
        lambda s: s.ADD(s.x(1, 3, 3, 3) * s.c(3), s.c(3), **RELU),
        "DEPTHWISE_CONV_2D",
    ),
    (
        "replace_cw_mul_add_with_depthwise_conv",
        lambda s: s.x(1, 3, 3, 3) * s.c(3, 1) + 1,
        "MUL ADD",
    ),
    (
        "replace_non_const_fc_with_batch_matmul",
        lambda s: s.FULLY_CONNECTED(s.x(2, 3, 2), s.TRANSPOSE(s.x(4, 5), [1, 0]), s.c(5), **RELU),
        "RESHAPE BATCH_MATMUL ADD",
    ),
    ("replace_non_const_fc_with_batch_matmul", lambda s: s.dense(s.x(2, 3), 4), FC),
    ("decompose_hardswish", lambda s: s.HARD_SWISH(s.x(40)), "ADD RELU6 MUL MUL"),
    (
        "decompose_softmax",
        lambda s: s.SOFTMAX(s.x(3, 4), beta=2.0),
        "REDUCE_MAX SUB MUL EXP SUM DIV",
    ),
    ("resolve_customop_add", lambda s: s.AddV2(s.BroadcastTo(s.x(3), [2, 3]), s.x(2, 3)), "ADD"),
    (
        "resolve_customop_add",
        lambda s: s.AddV2(s.BroadcastTo(s.x(3), [2, 3]), s.x(3)),
        "BroadcastTo ADD",
    ),
    (
        "resolve_customop_batchmatmul",
        lambda s: s.BatchMatMulV2(s.x(2, 3, 3), s.x(3, 3), adj_x=True),
        "BATCH_MATMUL",
    ),
    (
        "resolve_customop_matmul",
        lambda s: s.MatMul(s.x(3, 2), s.c(3, 4), transpose_a=True),
        f"TRANSPOSE {FC}",
    ),
    (
        "resolve_customop_splitv",
        lambda s: s.several("SplitV", [F32] * 2, s.x(2, 5), np.array([2, -1]), [1]),
        "SPLIT_V",
    ),
    ("resolve_former_customop", lambda s: s.BroadcastTo(s.x(3), [2, 3]), "BROADCAST_TO"),
    ("resolve_former_customop", lambda s: s.All(s.x(9, 1, dtype=DType.BOOL), [1]), "REDUCE_ALL"),
]


@pytest.mark.parametrize(("name", "formula", "left"), SUBSTITUTED, ids=[r[0] for r in SUBSTITUTED])
def test_a_substitution(name, formula, left):
    assert operators(assert_same_results(*case_of(formula), [name])) == counted(left)


@pytest.mark.parametrize(
    ("name", "op", "formula"),
    [
        ("decompose_softmax", "SOFTMAX", lambda s: s.SOFTMAX(s.x(3, 4), beta=1.0)),
        ("decompose_hardswish", "HARD_SWISH", lambda s: s.HARD_SWISH(s.x(9))),
        ("decompose_for_litert", "RMS_NORM", lambda s: s.RMS_NORM(s.x(1, 3, 4), s.c(4))),
    ],
)
def test_the_default_pipeline_does_not_undo_what_is_asked_for(name, op, formula):
    assert op not in operators(assert_same_results(*case_of(formula), ["default", name]))


def pooled(padding, index_type, **options):
    def formula(s):
        # Few values make many ties, and the first of each must win.
        image = s.sketch.rng.choice(np.array([-3, -2, -1, np.nan], np.float32), (2, 5, 6, 2))
        image[:, ::2] = np.nan_to_num(image[:, ::2], nan=-4)
        shapes = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": padding}
        return s.several(
            "MaxPoolWithArgmax", [F32, index_type], s.given(image), **shapes, **options
        )

    return formula


def batch_norm(**options):
    return lambda s: s.FusedBatchNormV3(
        s.x(2, 3, 3, 3), s.c(3), s.c(3), s.c(3), np.abs(s.c(3)), **options
    )


@pytest.mark.parametrize(
    "formula",
    [
        *(formula for name, formula, _ in SUBSTITUTED if name.startswith("resolve")),
        pooled("SAME", I64),
        pooled("VALID", I32, include_batch_in_index=True),
        batch_norm(is_training=True),
        batch_norm(is_training=False, data_format="NCHW"),
        lambda s: s.MatrixBandPart(s.x(2, 4, 5), np.array(1), np.array(-1)),
        lambda s: s.Erf(s.given(np.array([*np.linspace(-6, 6, 99), 1e30, -np.inf], np.float32))),
        lambda s: s.Erf(s.given(s.c(9) * 1e-6)),
    ],
)
def test_the_default_pipeline_leaves_nothing_custom_for_litert(formula):
    model, inputs = case_of(formula)
    result = assert_same_results(model, inputs)
    assert_agree(litert_reference(result, inputs), interpret(model, inputs))


def test_a_quantized_pool_with_indices_is_resolved():
    def formula(s):
        x = s.x(1, 4, 4, 2, dtype=I8).tensor
        outputs = [
            Tensor("greatest", I8, (), s.sketch.quantization(dtype=I8)),
            Tensor("place", I64, ()),
        ]
        options = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
        made = s.sketch.add_all("MaxPoolWithArgmax", [x], outputs, **options)
        return tuple(Term(s, tensor) for tensor in made)

    assert "MaxPoolWithArgmax" not in operators(assert_same_results(*case_of(formula)))


def test_negative_gammas_become_tiny():
    gamma = np.array([2, -1, 0], np.float32)
    model, (x,) = case_of(lambda s: s.ADD(s.x(1, 2, 2, 3) * gamma, 1, **RELU))
    result = optimized(model, ["make_batchnorm_gamma_positive"])
    assert_agree(interpret(result, [x]), [np.maximum(x * np.maximum(gamma, 0) + 1, 0)])


@pytest.mark.parametrize(("units", "shuffled"), [(32, True), (24, False)])
def test_weights_are_shuffled_sixteen_rows_at_a_time(units, shuffled):
    case = case_of(lambda s: s.dense(s.x(2, 3), units))
    (node,) = assert_same_results(*case, ["shuffle_weight_to_16x1float32"]).main.nodes
    assert (node.options.fields["weights_format"] == WeightsFormat.SHUFFLED16x1FLOAT32) == shuffled


@pytest.mark.parametrize("extras", [(), LSTM_EXTRAS])
def test_an_lstm_is_unrolled(extras):
    sketch = Layers()
    options = {"time_major": bool(extras), "cell_clip": 0.5, "proj_clip": 0.3}
    model, inputs = sketch.case(*sketch.lstm([2, 3, 4], 6, extras, **options))
    result = assert_same_results(model, inputs, ["unroll_unidirseqlstm"])
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in operators(result)


def test_an_integer_lstm_is_not_unrolled():
    sketch = Layers(kind=I8)
    model, _ = sketch.case(*sketch.lstm([2, 3, 4], 6))
    assert operators(optimized(model, ["unroll_unidirseqlstm"])) == operators(model)


def codes(s):
    """The scales and the bits of a matrix of five rows."""
    return s.c(8), s.sketch.random(I32, [8, 2])


def with_bundle(use, *, as_stored):
    def formula(s):
        scales, binary = codes(s)
        parts = (Tensor.constant("", array) for array in (scales, binary, CLUSTERS))
        matrix = BcqMatrix(*parts, 40).decode(scales, binary)
        listed = [
            np.array([-1999999973, 1, 1, 7, 1999999973], np.int32),
            *(np.array(as_stored), scales, binary, np.array([2], np.int32)),
            *(CLUSTERS[:, 1], CLUSTERS[:, 0], matrix if as_stored else matrix.T),
        ]
        header, *bundle = (Term(s, Tensor.constant(f"bcq{n}", a)) for n, a in enumerate(listed))
        return header, use(s, matrix), *bundle

    return formula


def indices(s):
    return s.given(np.array([[4, 0, 2], [1, 1, 3]], np.int32))


@pytest.mark.parametrize("as_stored", [True, False])
@pytest.mark.parametrize(
    ("use", "fused"),
    [
        (lambda s, w: s.FULLY_CONNECTED(s.x(2, 3, 40), w, s.c(5), keep_num_dims=True, **RELU), FC),
        (lambda s, w: s.FULLY_CONNECTED(w, s.x(5, 40), s.c(5), **RELU), FC),
        (lambda s, w: s.GATHER(w, indices(s)), "GATHER"),
        (lambda s, w: s.GATHER(w.T, indices(s)), "GATHER"),
        (lambda s, w: s.GATHER(w.T, indices(s), axis=1), "GATHER"),
    ],
)
def test_binary_codes_are_fused(use, fused, as_stored):
    model, inputs = case_of(with_bundle(use, as_stored=as_stored))
    result = optimized(model, ["fuse_bcq"])
    assert (operators(result)[fused], operators(result)[f"BCQ_{fused}"]) == (0, 1)
    assert_agree(interpret(result, inputs), interpret(model, inputs)[1:2])


def test_a_broken_bundle_of_codes_is_refused():
    model, _ = case_of(with_bundle(lambda s, w: s.GATHER(w, indices(s)), as_stored=True))
    cut = replace(model, graphs=(replace(model.main, outputs=model.main.outputs[:-1]),))
    with pytest.raises(roundel.RoundelError, match="does not fit the 8 outputs"):
        optimized(cut, ["fuse_bcq"])


def layers(build, kind=F32, **options):
    sketch = Layers(kind=kind, **options)
    return sketch.case(*build(sketch))


def quantized_norm(s):
    gamma = s.sketch.operand([4], I8, constant=True, scale=0.01)
    return s.RMS_NORM(s.x(1, 3, 4, dtype=I8), gamma, epsilon=1e-6)


def norm_of_undecided_shape(s):
    x = s.RESHAPE(s.x(24), s.given(np.array([2, 3, 4], np.int32)))
    return s.RMS_NORM(x, s.c(4), epsilon=1e-6)


SHUFFLED = {"weights_format": WeightsFormat.SHUFFLED16x1FLOAT32}
CIRCLE_ONLY = {
    "image": lambda: case_of(
        lambda s: s.INSTANCE_NORM(s.x(2, LENGTH, 3, 3), s.c(3), s.c(3), **RELU)
    ),
    "sequence": lambda: case_of(
        lambda s: s.INSTANCE_NORM(s.x(2, 3, 3), s.x(3), s.c(1), epsilon=0.1)
    ),
    "rms": lambda: case_of(lambda s: s.RMS_NORM(s.x(1, LENGTH, 4), s.c(4), epsilon=0.1)),
    "rms int8": lambda: case_of(quantized_norm),
    "rms undecided": lambda: case_of(norm_of_undecided_shape),
    "rope": lambda: layers(lambda s: s.rope([1, 2, 3, 4], [3, 4], RopeMode.GPT_NEOX)),
    "rope int8": lambda: layers(lambda s: s.rope([1, 2, 3, 4], [3, 4], RopeMode.GPT_NEOX), I8),
    "rope neighbours": lambda: layers(
        lambda s: s.rope([1, 2, LENGTH, 4], [LENGTH, 4], RopeMode.GPT_J), constant=False
    ),
    "shuffled": lambda: case_of(lambda s: s.dense(s.x(2, 3), 32, **SHUFFLED)),
    "bcq product": lambda: case_of(
        lambda s: s.BCQ_FULLY_CONNECTED(
            s.x(40, LENGTH), *codes(s), s.c(5), CLUSTERS, weights_hidden_size=40, **RELU
        )
    ),
    "bcq gather": lambda: case_of(
        lambda s: s.BCQ_GATHER(*codes(s), indices(s), CLUSTERS, input_hidden_size=40, axis=1)
    ),
    "gru": lambda: layers(lambda s: s.gru([3, 2, 4], 5, biased=False), constant=False),
    "gru lasting": lambda: layers(
        lambda s: s.gru([LENGTH, 2, 4], 5, lasting=True, return_sequences=True)
    ),
    "gru hybrid": lambda: layers(lambda s: s.gru([3, 2, 4], 5), HYBRID),
    "attention": lambda: layers(lambda s: s.attention(2, 4, 40, 31, "constant")),
    "attention lasting": lambda: layers(lambda s: s.attention(2, 4, 40, 3, "variable")),
    "attention given": lambda: layers(lambda s: s.attention(2, 4, 5, 4, "input")),
    "attention in groups": lambda: layers(lambda s: s.attention(2, 4, 40, 9, "constant", 3)),
}


@pytest.mark.parametrize("name", CIRCLE_ONLY)
def test_litert_runs_what_only_circle_has(name, tmp_path):
    model, inputs = CIRCLE_ONLY[name]()
    roundel.Model(model).save(path := tmp_path / "model.tflite")
    peer = package("ai_edge_litert.interpreter")
    # Its default delegate quantizes a hybrid layer's input in a way of its own.
    kernels = peer.OpResolverType["BUILTIN_REF" if "hybrid" in name else "AUTO"]
    litert = peer.Interpreter(str(path), experimental_op_resolver_type=kernels)
    litert.allocate_tensors()
    original, saved = Session(model, engine="reference"), roundel.Session(path, engine="reference")
    for run in range(2):
        # Other values and another position show whether the first run's state has lasted.
        given = [x * (1 + run) if x.dtype.kind == "f" else x - run * (x.size == 1) for x in inputs]
        given = [np.asarray(new, old.dtype) for new, old in zip(given, inputs, strict=True)]
        given = [np.where(np.isinf(x), x.dtype.type(0), x) for x in given]
        for detail, x in zip(litert.get_input_details(), given, strict=True):
            litert.set_tensor(detail["index"], x)
        litert.invoke()
        expected = original.run(*given)
        # Between DEQUANTIZE and QUANTIZE, a result that is nearly a tie may round the other way.
        assert_agree(saved.run(*given), expected, "Roundel", steps=1)
        outputs = [litert.get_tensor(detail["index"]) for detail in litert.get_output_details()]
        assert_agree(outputs, expected, "LiteRT", steps=1)


def test_a_version_that_litert_lacks_is_raised():
    model, inputs = case_of(lambda s: s.BROADCAST_TO(s.x(3), [2, 3]))
    assert model.main.nodes[0].version == 1
    assert_agree(litert_reference(model, inputs), interpret(model, inputs))


def test_a_model_with_nothing_of_circles_is_saved_as_it_is():
    model, _ = case_of(lambda s: s.TANH(s.dense(s.x(2, 3) * 2, 4)) + 0)
    assert for_litert(model).graphs == model.graphs


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scale", [np.inf, np.nan, np.finfo(np.float32).max])
def test_codes_that_decode_to_no_number_are_saved_without_numpys_warnings(scale):
    def product(s):
        scales, binary = codes(s)
        operands = np.full_like(scales, scale), binary, s.c(5), CLUSTERS
        return s.BCQ_FULLY_CONNECTED(s.x(40, 1), *operands, weights_hidden_size=40)

    model, _ = case_of(product)
    (layer,) = (node for node in for_litert(model).main.nodes if node.op == FC)
    assert not np.isfinite(layer.inputs[1].value).all()
