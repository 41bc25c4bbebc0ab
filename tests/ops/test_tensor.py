"""Checks data-movement and creation operators against the peers, in every type and by example."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel import RoundelError
from roundel.compiler.pipeline import compile_declared, without_kernels
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.ir import DType, Graph, Model, Node, Quantization, Tensor
from roundel.lang.targets import TARGETS
from roundel.ops.core.checks import MOVABLE_TYPES
from roundel.ops.core.linking import link
from roundel.ops.math.random import philox
from roundel.runtime.session import Session
from tests.support.cases import movement
from tests.support.cases.arranging import MAKERS, Arranger, types_for
from tests.support.engines import (
    HOST_TARGETS,
    assert_agree,
    assert_native_agrees,
    interpret,
    litert_reference,
    next_target,
)
from tests.support.sketch import F32, I8, Sketch
from tests.support.standalone import run_as_c
from tests.support.tools import package

U8, I16, I32, I64 = DType.UINT8, DType.INT16, DType.INT32, DType.INT64
#: The operators whose shapes the host must work out.
_HOSTED = "WHERE", "UNIQUE", "RANGE"
_NOT_IN_LITERT = {"BroadcastTo", "SplitV", "MatrixBandPart", "StatelessRandomUniform", "DENSIFY"}
#: The types among float32, int8, uint8 and int32 that LiteRT has no kernel for.
_TYPES_NOT_IN_LITERT = {"REVERSE_SEQUENCE": {I8}, "ZEROS_LIKE": {I8, U8}}
#: Where the ends differ in scale, LiteRT copies the bytes or, for a uint8 CONCATENATION, converts.
_UNLIKE_SCALES_IN_LITERT = "RESHAPE TRANSPOSE SPLIT SPLIT_V STRIDED_SLICE GATHER CONCATENATION"


def _assert_litert_agrees(model, inputs):
    (node,) = model.main.nodes
    expected = interpret(model, inputs)
    # LiteRT's Python API cannot hand out an empty tensor that was sized at run time.
    if all(output.size for output in expected):
        assert_agree(expected, litert_reference(model, inputs), str(node))
        return 1
    return 0


@pytest.mark.parametrize("name", [name for name in MAKERS if name not in _NOT_IN_LITERT])
def test_reference_equals_litert(name):
    dtypes = {F32, I8, U8, I32}.intersection(types_for(name)) - _TYPES_NOT_IN_LITERT.get(
        name, set()
    )
    compared = 0
    for number, dtype in enumerate(sorted(dtypes) * (25 if name == "STRIDED_SLICE" else 4)):
        s = Arranger(number, dtype, late=0.3, most_rank=4)
        s.exotic = False
        compared += _assert_litert_agrees(*s.case(*MAKERS[name](s)))
    assert compared > 2 * len(dtypes)


@pytest.mark.parametrize("name", _UNLIKE_SCALES_IN_LITERT.split())
def test_unlike_scales_are_treated_as_in_litert(name):
    compared = 0
    for seed in range(30 if name == "CONCATENATION" else 4):
        s = Arranger(seed, U8, unlike=1, most_rank=4)
        s.exotic = False
        model, inputs = s.case(*MAKERS[name](s))
        # LiteRT refuses a fused activation here.
        if not model.main.nodes[0].options.fields.get("fused_activation_function"):
            compared += _assert_litert_agrees(model, inputs)
    assert compared


@pytest.mark.parametrize("family", [movement.gathers, movement.gathers_nd])
@given(data=st.data(), dtype=st.sampled_from([F32, I8, I64]))
def test_batched_and_deep_gathers_equal_litert(family, data, dtype):
    assert _assert_litert_agrees(*data.draw(family(dtype)))


@pytest.mark.parametrize("dtype", MOVABLE_TYPES)
def test_every_operator_runs_natively_in_every_type(dtype):
    s = Arranger(MOVABLE_TYPES.index(dtype), dtype, unlike=0.5, most_rank=4)
    made = {name: MAKERS[name](s) for name in MAKERS if dtype in types_for(name)}
    # These come last, so that the rest are one program.
    hosted = [made.pop(name, ()) for name in _HOSTED]
    model = s.model(*(output for outputs in (*made.values(), *hosted) for output in outputs))
    nodes = sorted(model.main.nodes, key=lambda node: node.outputs in hosted)
    model = Model((replace(model.main, nodes=tuple(nodes)),))
    assert not any(without_kernels(link(model)))
    assert_native_agrees(model, s.values, next_target("every type"))


def test_every_kernel_stays_within_its_buffers():
    """WHERE and UNIQUE are given their templates, as the host would give them."""
    s = Arranger(5, I32, most_rank=4)
    made = [MAKERS[name](s) for name in MAKERS if I32 in types_for(name) and name not in _HOSTED]
    model, inputs = s.case(*(output for outputs in made for output in outputs))
    assert_agree(run_as_c(model, inputs, HOST_TARGETS[0]), interpret(model, inputs))

    x, numbers = Tensor("x", I32, (40,)), np.arange(1, 41, dtype=np.int32)
    shapes = (40, 1), (), (40,), (40,), ()
    dtypes = I64, I64, I32, I32, I64
    outputs = tuple(Tensor("out", *both) for both in zip(dtypes, shapes, strict=True))
    output_shape_hints = tuple(Tensor("template", DType.BOOL, (0, *shape)) for shape in shapes)
    where = Node("WHERE", (x,), outputs[:2], output_shape_hints=output_shape_hints[:2])
    unique = Node("UNIQUE", (x,), outputs[2:], output_shape_hints=output_shape_hints[2:])
    model = Model((Graph((x, *output_shape_hints), outputs, (where, unique)),))
    results = run_as_c(
        model, [numbers, *(np.empty(t.shape, bool) for t in output_shape_hints)], "portable"
    )
    places, count = numbers - 1, np.array(40)
    assert_agree(results, [places[:, None].astype(np.int64), count, numbers, places, count])


def test_strings_move_as_their_numbers_would():
    def numbered(words):
        return np.array([len(word) and word[0] for word in words.flat], np.int32).reshape(
            words.shape
        )

    for name in MAKERS:
        if DType.STRING in types_for(name) and name not in ("SHAPE", "RANK"):
            s = Arranger(1, DType.STRING, late=0.3)
            model, inputs = s.case(*MAKERS[name](s))
            graph = model.main
            texts = [tensor for tensor in graph.tensors if tensor.dtype is DType.STRING]
            twin = Model((graph.rewired({t: replace(t, dtype=I32) for t in texts}),))
            given, made = (
                [numbered(array) if array.dtype == object else array for array in arrays]
                for arrays in (inputs, Session(model).run(*inputs))
            )
            assert_agree(made, interpret(twin, given), name)


def ints(*numbers):
    return np.array(numbers, np.int32)


def _built(op, *inputs, late=(0,), dtypes=None, **options):
    """One node, with the inputs at the positions in `late` given at run time."""
    sketch = Sketch()
    operands = [sketch.given(x) if n in late else x for n, x in enumerate(inputs)]
    outputs = [Tensor("out", dtype, ()) for dtype in dtypes or [DType(inputs[0].dtype.name)]]
    return sketch.case(*sketch.add_all(op, operands, outputs, **options))


def _run(*args, **kwargs):
    outputs = assert_native_agrees(*_built(*args, **kwargs), ["host"])
    return outputs[0] if len(outputs) == 1 else outputs


def test_a_reversed_slice_with_end_mask_keeps_element_0():
    x = np.arange(5, dtype=np.int32)
    assert _run("STRIDED_SLICE", x, ints(3), ints(0), ints(-1), end_mask=1).tolist() == [3, 2, 1, 0]
    assert _run("STRIDED_SLICE", x, ints(3), ints(0), ints(-1)).tolist() == [3, 2, 1]


@pytest.mark.parametrize("late", [(0,), (0, 1, 2)])
def test_shrinking_at_minus_1_gives_the_last_element(late):
    x = np.arange(5, dtype=np.int32)
    last = _run("STRIDED_SLICE", x, ints(-1), ints(0), ints(1), shrink_axis_mask=1, late=late)
    assert last.tolist() == 4


@pytest.mark.parametrize(
    ("key", "bounds", "options"),
    [
        (np.s_[1, ..., None, ::-2], [(1, 0, 1), (0, 0, 1), (0, 0, 1), (0, 0, -2)], (8, 8, 2, 4, 1)),
        (np.s_[:1, 1:, ..., -1, None], [(0, 1, 1), (1, 9, 1), *[(-1, 0, 1)] * 3], (0, 0, 4, 16, 8)),
        (np.s_[-9 : 9 : 2**31 - 1], [(-9, 9, 2**31 - 1)], ()),
        (np.s_[1:2, 1:3, 3:1:-1], [(1, 1, 1), (-2, 2, 1), (3, -2, -1)], (0, 0, 0, 0, 0, True)),
    ],
)
def test_strided_slices_are_numpy_s(key, bounds, options):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    names = [
        "begin_mask",
        "end_mask",
        "ellipsis_mask",
        "new_axis_mask",
        "shrink_axis_mask",
        "offset",
    ]
    named = dict(zip(names, options, strict=False))
    sliced = _run("STRIDED_SLICE", x, *np.array(bounds, np.int32).T, **named)
    np.testing.assert_array_equal(sliced, x[key], strict=True)


def test_where_of_nothing_true_keeps_the_rank():
    assert _run("WHERE", np.zeros((3, 4), bool), dtypes=[I64]).shape == (0, 2)
    assert _run("WHERE", np.zeros((0, 4), bool), dtypes=[I64]).shape == (0, 2)
    assert _run("WHERE", np.array(True), dtypes=[I64]).shape == (1, 0)


def test_unique_joins_the_zeros_and_parts_the_nans():
    x = np.array([-0.0, np.nan, 2, 0.0, np.nan, 2], np.float32)
    distinct, places = _run("UNIQUE", x, dtypes=[F32, I64])
    np.testing.assert_array_equal(distinct, x[[0, 1, 2, 4]])
    assert places.tolist() == [0, 1, 2, 0, 3, 2]


def test_unique_of_many_values_that_differ_only_in_high_bits():
    x = np.tile(np.arange(200_000, dtype=np.int64)[::-1] << 40, 2)
    model, inputs = _built("UNIQUE", x, dtypes=[I64, I32])
    distinct, places = Session(model).run(*inputs)
    np.testing.assert_array_equal(distinct, x[:200_000])
    np.testing.assert_array_equal(places, np.arange(400_000) % 200_000)


def test_reshape_takes_what_one_takes():
    x = np.zeros((2, 3, 4), np.float32)
    assert _run("RESHAPE", x, ints(0, -1)).shape == (2, 12)
    assert _run("RESHAPE", x[:0], ints(0, -1)).shape == (0, 12)
    sketch = Sketch()
    (flat,) = sketch.add_all("RESHAPE", [sketch.given(x)], [Tensor("flat", F32, (24,))])
    assert flat.shape == (24,)


def test_philox_gives_its_published_answers():
    """From the known-answer tests of Random123, by the generator's authors."""
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 0xFFFFFFFF
    assert philox([ones] * 4, [ones] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_random_numbers_equal_onert_s(tmp_path):
    model, seed = _built("StatelessRandomUniform", ints(3, 7), ints(7, 11), late=(1,), dtypes=[F32])
    (tmp_path / "random.circle").write_bytes(serialize(model, Dialect.CIRCLE))
    (theirs,) = package("onert").infer.session(str(tmp_path / "random.circle")).infer(seed)
    np.testing.assert_array_equal(Session(model).run(*seed)[0].ravel(), theirs.ravel())


@pytest.mark.parametrize("engine", ["reference", "native"])
def test_densify_writes_the_zeros_out(engine, tmp_path):
    (tmp_path / "sparse.recipe").write_text("""
        operand { name: "sparse" type: FLOAT32 shape { dim: 2 dim: 3 } make_sparse: true
                  filler { tag: "explicit" arg: ["0", "5", "0", "0", "0", "7"] } }
        operand { name: "dense" type: FLOAT32 shape { dim: 2 dim: 3 } }
        operation { type: "Densify" input: "sparse" output: "dense" }
        output: "dense"
    """)
    (dense,) = roundel.Session(roundel.load(tmp_path / "sparse.recipe"), engine=engine).run()
    assert dense.tolist() == [[0, 5, 0], [0, 0, 7]]


def test_a_uint8_concatenation_converts_every_byte():
    sketch, codes = Sketch(), np.arange(256, dtype=np.uint8)
    pieces = [sketch.given(codes, Quantization.of(*pair)) for pair in ((0.1, 3), (0.25, 7))]
    joined = sketch.add("CONCATENATION", *pieces, quantization=Quantization.of(0.25, 100))
    assert_native_agrees(*sketch.case(joined))


def test_a_band_of_a_matrix():
    x = np.arange(1, 21, dtype=np.float32).reshape(4, 5)
    for lower, upper, expected in [(1, -1, np.triu(x, -1)), (0, 2, np.triu(np.tril(x, 2)))]:
        band = _run("MatrixBandPart", x, np.array(lower), np.array(upper), late=(0, 1))
        np.testing.assert_array_equal(band, expected)


@pytest.mark.parametrize(
    ("op", "parameters", "expected"),
    [
        ("PAD", [ints([0, 0], [1, 0])], [[7, 7, 12, 57, 134]]),
        ("SLICE", [ints(0, 1), ints(1, 2)], [[12, 57]]),
        ("SQUEEZE", [], [7, 12, 57, 134]),
        ("EXPAND_DIMS", [ints(0)], [[[7, 12, 57, 134]]]),
    ],
)
def test_what_one_gives_a_scale_of_its_own_is_rescaled(op, parameters, expected):
    sketch = Sketch(dtype=U8)
    x = sketch.given(np.array([[1, 11, 101, 255]], np.uint8), Quantization.of(0.25, 1))
    output = sketch.add(op, x, *parameters, quantization=Quantization.of(0.5, 7))
    assert assert_native_agrees(*sketch.case(output), ["host"])[0].tolist() == expected


_X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("CONCATENATION", [_X, _X.T], {}, "do not fit together"),
        ("PACK", [_X, _X], {"values_count": 3}, "`values_count` is 3, but it has 2 inputs"),
        ("SPLIT_V", [_X, ints(4), ints(1)], {"num_splits": 1}, r"cannot be cut into \[4\]"),
        ("SLICE", [_X, ints(0, 2), ints(1, 2)], {}, "from 2 does not lie within axis 1"),
        ("STRIDED_SLICE", [_X, ints(0), ints(1), ints(0)], {}, "a stride of 0"),
        ("STRIDED_SLICE", [_X, *[ints(-3)] * 3], {"shrink_axis_mask": 1}, "index -3, but axis 0"),
        ("MIRROR_PAD", [_X, ints([2, 0], [0, 0])], {}, "too short to mirror 2"),
        ("BROADCAST_TO", [_X, ints(4, 3)], {}, r"cannot be broadcast to \[4, 3\]"),
        ("TILE", [_X, ints(2**20, 2**20)], {}, "over the limit"),
        ("REVERSE_V2", [_X, ints(2)], {}, "axis 2 is outside"),
        ("REVERSE_SEQUENCE", [_X, ints(0, 4)], {"seq_dim": 1}, "holds the length 4"),
        ("DEPTH_TO_SPACE", [_X[None, None]], {"block_size": 2}, "no multiple of 4"),
        ("RANGE", [ints(0), ints(5), ints(0)], {}, "steps of 0 do not lead from 0 to 5"),
        ("BROADCAST_ARGS", [ints(2, 3), ints(4)], {}, "3 meets 4"),
        ("SCATTER_ND", [ints([5]), ints(1), ints(5)], {}, "index 5, but axis 0"),
        ("SEGMENT_SUM", [_X, ints(1, 0)], {}, "must be sorted"),
        ("HASHTABLE_LOOKUP", [ints(1), ints(3, 2), _X], {"dtypes": [F32, U8]}, "3 before 2"),
    ],
)
@pytest.mark.parametrize("engine", ["reference", "native"])
def test_bad_parameters_are_named(op, inputs, options, message, engine):
    with pytest.raises(RoundelError, match=message):  # noqa: PT012
        model, arrays = _built(op, *inputs, late=range(len(inputs)), **options)
        Session(model, engine=engine).run(*arrays)


@pytest.mark.parametrize("dtype", [F32, I8])
def test_narrow_and_reversed_copies_past_a_vector(dtype):
    s = Arranger(0, dtype)
    image, wide = s.data([1, 6, 37, 3]), s.data([2, 3, 19, 4])
    outputs = [
        s.add("PAD", image, ints([0, 0], [1, 0], [0, 0], [0, 1])),
        s.add("PACK", image, s.data(image.shape), values_count=2, axis=-1),
        s.add("REVERSE_V2", image, ints(3)),
        s.add("REVERSE_V2", image, ints(2, 3)),
        s.add("STRIDED_SLICE", image, ints(0, 1), ints(0, 2), ints(1, 1), ellipsis_mask=1),
        s.add("DEPTH_TO_SPACE", wide, block_size=2),
        s.add("SPACE_TO_DEPTH", s.data([1, 4, 70, 1]), block_size=2),
        s.add("TILE", s.data([41, 1]), ints(1, 3)),
    ]
    assert_native_agrees(*s.case(*outputs))


def test_a_thousand_pieces_share_their_kernels():
    sketch = Sketch(dtype=F32)
    pieces = [Tensor(f"piece{n}", F32, ()) for n in range(1000)]
    pieces = sketch.add_all("UNPACK", [sketch.operand([3, 1000, 2])], pieces, num=1000, axis=1)
    model, (x,) = sketch.case(sketch.add("CONCATENATION", *pieces[::-1], axis=1))
    assert len(compile_declared(link(model), TARGETS["portable"]).kernels) == 2
    np.testing.assert_array_equal(Session(model).run(x)[0], x[:, ::-1].reshape(3, -1))
