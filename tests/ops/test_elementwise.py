"""Tests elementwise operators: every kernel in every type, edge cases, and what is refused."""

from itertools import product

import numpy as np
import pytest

from roundel.errors import InputError, ModelError
from roundel.ir import DType, Quantization, Symbol, Tensor
from roundel.ops.core.checks import MOVABLE_TYPES, NUMBER_TYPES, QUANTIZED_TYPES
from roundel.runtime.session import Session
from tests.support.cases import arithmetic
from tests.support.cases.arithmetic import FUNCTIONS, PAIRINGS, STORED_TYPES, types_taken
from tests.support.engines import HOST_TARGETS, assert_agree, assert_native_agrees, interpret
from tests.support.sketch import F32, I8, Sketch

I16, I32, I64, U8 = DType.INT16, DType.INT32, DType.INT64, DType.UINT8
HOST = HOST_TARGETS[:1]
ENGINES = ("native", "reference")
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2, 3, 1e-42, -3e38, np.inf, -np.inf, np.nan], np.float32)


def every_operator(dtype, length, seed=0, regime="typical", plain=False):
    sketch, shape = Sketch(seed, dtype, regime), [length]
    outputs = []
    for name in (*FUNCTIONS, *PAIRINGS):
        if dtype not in types_taken(name) or (plain and not arithmetic.takes_plain_integers(name)):
            continue
        if name in PAIRINGS:
            outputs.append(arithmetic.pairing(sketch, name, dtype, shape, shape, plain=plain))
        else:
            x = arithmetic.operand(sketch, name, shape, dtype, plain=plain)
            outputs.append(arithmetic.apply(sketch, name, x))
    a, b = (arithmetic.operand(sketch, "", shape, dtype, plain=plain) for _ in range(2))
    truths = sketch.operand(shape, DType.BOOL)
    outputs.append(sketch.add("LOGICAL_NOT", truths))
    if dtype in NUMBER_TYPES:
        outputs += [arithmetic.apply(sketch, "ADD_N", *[a, b] * count) for count in (2, 5)]
    for name in ("SELECT", "SELECT_V2"):
        outputs.append(sketch.add(name, truths, a, b, dtype=dtype, quantization=a.quantization))
    return sketch.case(*outputs)


def every_conversion(length, seed=0):
    sketch = Sketch(seed)
    outputs = []
    for source in MOVABLE_TYPES:
        x = sketch.given(arithmetic.spread(sketch, source, [length]))
        outputs += [sketch.add("CAST", x, dtype=wanted) for wanted in MOVABLE_TYPES]
        if source is DType.COMPLEX64:
            outputs += [sketch.add(op, x, dtype=F32) for op in ("REAL", "IMAG", "COMPLEX_ABS")]
    for number, ends in enumerate(list(product((F32, *STORED_TYPES), repeat=2))[1:]):
        for axis in (None, number % 2):
            outputs.append(arithmetic.conversion(sketch, *ends, [2, length], axis))
    x = sketch.operand([length], F32)
    outputs.append(sketch.add("FAKE_QUANT", x, min=-0.9, max=1.3, num_bits=5, narrow_range=True))
    return sketch.case(*outputs)


@pytest.mark.parametrize("dtype", [*NUMBER_TYPES, DType.BOOL])
def test_every_operator_runs_natively(dtype):
    assert_native_agrees(*every_operator(dtype, 16), HOST)


@pytest.mark.parametrize("dtype", [I8, U8])
def test_every_operator_on_bytes_without_a_scale(dtype):
    assert_native_agrees(*every_operator(dtype, 16, plain=True), HOST)


def test_every_conversion_runs_natively():
    assert_native_agrees(*every_conversion(16), HOST)


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_tables_give_every_entry(target):
    sketch, outputs = Sketch(), []
    for dtype in QUANTIZED_TYPES:
        least, greatest = dtype.limits
        values = np.arange(least - 5, greatest + 1).astype(dtype.numpy)
        x = sketch.given(values, sketch.quantization(0.05, dtype))
        outputs.append(sketch.add("SIN", x, quantization=sketch.quantization(0.01, dtype)))
    assert_native_agrees(*sketch.case(*outputs), [target])


def test_layers_that_differ_only_in_their_tables_share_code(compiles):
    sketch = Sketch()
    outputs = [sketch.add(op, sketch.operand([70])) for op in ("HARD_SWISH", "GELU", "ELU")]
    assert_native_agrees(*sketch.case(*outputs), HOST)
    assert sum(line.startswith("define") and "Map" in line for line in compiles[0].split("\n")) == 1


def _assert_each_is_close(case, tolerance):
    """Every element on its own, rather than against the largest."""
    got = Session(case.model).run(*case.inputs)
    for ours, exact, tensor in zip(got, interpret(*case), case.model.main.outputs, strict=True):
        np.testing.assert_allclose(ours, exact, tolerance, 2.0**-120, err_msg=tensor.name)


def test_float_functions_are_accurate_at_every_size(rng):
    any_bits = rng.integers(0, 2**32, 3480, np.uint32).view(np.float32)
    halves = np.arange(-300, 300) / 2
    values = [
        SPECIAL,
        any_bits,
        rng.normal(0, 4, 2300),
        halves * 0.7,
        halves,
        halves * np.pi,
        halves * 13 * np.pi,
    ]
    sketch = Sketch(dtype=F32)
    with np.errstate(invalid="ignore"):
        x = sketch.given(np.concatenate(values, dtype=np.float32))
    outputs = [arithmetic.apply(sketch, name, x) for name in FUNCTIONS]
    outputs += [sketch.add("GELU", x, approximate=form) for form in (False, True)]
    # A LOGISTIC that is an output too would not be fused into a SiLU.
    gated = sketch.given(sketch.values[0])
    outputs.append(sketch.add("MUL", gated, sketch.add("LOGISTIC", gated)))
    _assert_each_is_close(sketch.case(*outputs), 3e-5)


def test_float_pairs_at_every_size_and_with_special_values(rng):
    special = np.array(list(product(SPECIAL, repeat=2))).T
    any_bits = rng.integers(0, 2**32, (2, 2048 - 144), np.uint32).view(np.float32)
    tenths = rng.integers(-60, 60, (2, 2048)).astype(np.float32) / 10
    sketch = Sketch(dtype=F32)
    a, b = map(sketch.given, np.concatenate([special, any_bits, tenths], axis=1))
    outputs = [arithmetic.apply(sketch, n, a, b) for n in PAIRINGS if F32 in types_taken(n)]
    outputs.append(sketch.add("POW", a, np.array(3, np.float32)))
    _assert_each_is_close(sketch.case(*outputs), 3e-5)


def test_every_float16_and_every_tie_between_two():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
    sketch = Sketch()
    widened = sketch.add("DEQUANTIZE", sketch.given(halves), dtype=F32)
    narrowed = sketch.add(
        "CAST", sketch.given(np.append(ties, np.float32(65520))), dtype=DType.FLOAT16
    )
    _assert_each_is_close(sketch.case(widened, narrowed), 0)


def _both_ways(op, *inputs, **options):
    sketch = Sketch()
    operands = [sketch.given(*x) if isinstance(x, tuple) else sketch.given(x) for x in inputs]
    return assert_native_agrees(*sketch.case(sketch.add(op, *operands, **options)), HOST)[0]


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("DIV", [3, -3, -3, 3, -(2**31)]),
        ("FLOOR_DIV", [3, -4, -4, 3, -(2**31)]),
        ("FLOOR_MOD", [1, 1, -1, -1, 0]),
    ],
)
def test_integer_division(op, expected):
    a, b = np.array([[7, -7, 7, -7, -(2**31)], [2, 2, -2, -2, -1]], np.int32)
    assert _both_ways(op, a, b).tolist() == expected


def test_casts_wrap_integers_and_saturate_floats():
    floats = np.array([-1.9, 300.7, np.nan, -np.inf, 3e9], np.float32)
    assert _both_ways("CAST", floats, dtype=I32).tolist() == [-1, 300, 0, -(2**31), 2**31 - 1]
    assert _both_ways("CAST", floats, dtype=U8).tolist() == [0, 255, 0, 0, 255]
    assert _both_ways("CAST", np.array([200, -129, 256]), dtype=I8).tolist() == [-56, 127, 0]


def test_a_quantized_division_by_zero_saturates():
    unit = Quantization.of(1, 10)
    a, b = np.array([[12, 8, 10, 16], [10, 10, 10, 8]], np.int8)
    assert _both_ways("DIV", (a, unit), (b, unit)).tolist() == [127, -128, 10, 7]


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_quantized_results_are_within_a_step_of_the_real_ones(dtype):
    """For those that no peer computes, or none with different scales."""
    names = "NEG SQUARE SIN ROUND ELU HARD_SWISH POW DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM ADD_N"
    for name in names.split():
        sketch = Sketch(1, dtype)
        shapes = [[500]] * (1 if name in FUNCTIONS else 2)
        operands = [arithmetic.operand(sketch, name, shape, dtype) for shape in shapes]
        if name == "POW":
            sketch.values[0] = np.maximum(sketch.values[0], operands[0].zero_point)
        output = arithmetic.apply(sketch, name, *operands)
        reals = [sketch.add("DEQUANTIZE", x, dtype=F32) for x in operands]
        options = sketch.graph().nodes[0].options.fields if name == "DIV" else {}
        real = sketch.add(name, *reals, **options)
        wanted = sketch.add("QUANTIZE", real, dtype=dtype, quantization=output.quantization)
        ours, theirs = interpret(*sketch.case(output, wanted))
        assert len(np.unique(theirs)) > 5, name
        assert np.abs(ours.astype(int) - theirs).max() <= 1, name


def test_prelu_with_the_slopes_in_the_scales_as_one_writes_them():
    slopes = Quantization.of([0.5, 0.25, 0], [0, 1, 0], axis=0)
    x = np.array([[20, 20, 20], [140, 140, 140]], np.uint8), Quantization.of(1, 100)
    stored = _both_ways("PRELU", x, (np.array([1, 0, 1], np.uint8), slopes))
    assert stored.tolist() == [[60, 120, 100], [140, 140, 140]]


def test_a_rescaling_by_any_factor_saturates():
    x = np.array([-30000, -1, 0, 1, 30000], np.int16), Quantization.of(1)
    stored = _both_ways("QUANTIZE", x, dtype=I8, quantization=Quantization.of(1e-12, 3))
    assert stored.tolist() == [-128, -128, 3, 127, 127]


def test_select_takes_rows_where_select_v2_takes_columns():
    operands = np.array([True, False]), np.ones((2, 2), np.int32), np.zeros((2, 2), np.int32)
    assert _both_ways("SELECT", *operands, dtype=I32).tolist() == [[1, 1], [0, 0]]
    assert _both_ways("SELECT_V2", *operands, dtype=I32).tolist() == [[1, 0], [1, 0]]


def test_select_v2_broadcasts_to_rank_six(rng):
    condition = rng.random((2, 1, 3, 1, 2, 1)) < 0.5
    a, b = rng.random((4, 1, 2, 1, 19), np.float32), rng.random((3, 2, 2, 1), np.float32)
    chosen = _both_ways("SELECT_V2", condition, a, b, dtype=F32)
    np.testing.assert_array_equal(chosen, np.where(condition, a, b), strict=True)


def test_strings_join_and_compare():
    sketch = Sketch()
    a, b = sketch.input(DType.STRING, [2]), sketch.input(DType.STRING, [])
    sketch.values = [np.array([b"ab", b"c"], object), np.array(b"c", object)]
    outputs = [sketch.add("ADD", b, b), sketch.add("ADD", a, b)]
    outputs += [sketch.add(op, a, b, dtype=DType.BOOL) for op in ("EQUAL", "NOT_EQUAL")]
    results = [result.tolist() for result in interpret(*sketch.case(*outputs))]
    assert results == [b"cc", [b"abc", b"cc"], [False, True], [True, False]]


def test_a_dynamic_length_needs_one_compile(compiles, rng):
    sketch = Sketch(dtype=I32)
    a, b = (sketch.input(I32, [Symbol("rows").dim, 3]) for _ in range(2))
    model = sketch.model(sketch.add("FLOOR_MOD", sketch.add("DIV", a, b), b))
    session = Session(model)
    for rows in (2, 0, 9):
        inputs = list(rng.integers(1, 99, (2, rows, 3), np.int32))
        assert_agree(session.run(*inputs), interpret(model, inputs))
    assert len(compiles) == 1


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("op", "constant", "problem"),
    [
        ("DIV", False, "divides by tensor 'input1', which holds 0"),
        ("FLOOR_MOD", True, "divides by tensor 'b', which holds 0"),
        ("POW", False, "raises integers to tensor 'input1', which holds -4"),
    ],
)
def test_integers_without_an_answer_name_the_node(engine, op, constant, problem):
    sketch, values = Sketch(), np.array([3, 0, -4, -5])
    a = sketch.given(np.arange(4))
    b = Tensor.constant("b", values) if constant else sketch.given(values)
    model, inputs = sketch.case(sketch.add(op, a, b, name="ratio"))
    with pytest.raises(InputError, match=f"{op} 'ratio'.*{problem}"):
        Session(model, engine=engine).run(*inputs)


def _bytes(*shape, quantization=None):
    return Tensor.constant("x", np.zeros(shape, np.int8), quantization)


_UNIT = Quantization.of(1)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "problem"),
    [
        ("ADD", [_bytes(2, quantization=_UNIT), _bytes(2)], {}, "has no scale and zero point"),
        ("TANH", [_bytes(2)], {}, "has no scale and zero point"),
        ("POW", [_bytes(2), _bytes(3)], {}, r"shapes \[2\] and \[3\] do not broadcast"),
        (
            "SELECT",
            [np.ones(3, bool), _bytes(2, 3), _bytes(2, 3)],
            {"dtype": I8},
            "first dimension",
        ),
        ("FAKE_QUANT", [SPECIAL], {"min": 1.0, "max": 1.0}, "no usable range"),
        ("FAKE_QUANT", [SPECIAL], {"max": 1.0, "num_bits": 99}, "must be from 2 to 16"),
        (
            "DEQUANTIZE",
            [_bytes(2, 3, quantization=Quantization.of([1, 2], axis=1))],
            {"dtype": F32},
            "has 2 scales, but must have one, or one for each entry of axis 1",
        ),
    ],
)
def test_wrong_nodes_are_refused(op, inputs, options, problem):
    with pytest.raises(ModelError, match=problem):
        Sketch().add(op, *inputs, **options)
