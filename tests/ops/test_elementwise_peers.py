"""Checks elementwise operators against LiteRT and tflite-micro, which define them."""

from itertools import product

import numpy as np
import pytest

from roundel.ir import DType, Quantization
from tests.support.cases import arithmetic
from tests.support.cases.arithmetic import FUNCTIONS, PAIRINGS, types_taken
from tests.support.engines import assert_agree, interpret, litert_reference, tflite_micro
from tests.support.sketch import F32, I8, Sketch

I16, I32, I64, U8 = DType.INT16, DType.INT32, DType.INT64, DType.UINT8
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_RECTIFIERS = "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1"
_COMMON = "ADD SUB MUL LEAKY_RELU LOGISTIC TANH"
_IN_MICRO = {
    I8: f"{_COMMON} {_COMPARISONS} ABS RSQRT RELU ELU HARD_SWISH SQUARED_DIFFERENCE PRELU ADD_N",
    I16: f"{_COMMON} ABS RSQRT RELU SQUARED_DIFFERENCE PRELU",
}
_IN_LITERT = {
    F32: " ".join(
        n for n in (*FUNCTIONS, *PAIRINGS, "ADD_N") if n.isupper() and F32 in types_taken(n)
    ),
    I8: f"{_RECTIFIERS} SQRT EXP LOG GELU MAXIMUM MINIMUM",
    U8: f"{_COMMON} {_COMPARISONS} {_RECTIFIERS} GELU HARD_SWISH PRELU MAXIMUM",
    I16: f"{_COMPARISONS} RELU6 SQRT EXP LOG DIV MINIMUM",
    I32: f"{_COMPARISONS} ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW ABS NEG SIGN ADD_N MAXIMUM "
    "BITWISE_XOR RIGHT_SHIFT",
    I64: f"{_COMPARISONS} ADD SUB MUL FLOOR_MOD NEG MINIMUM",
    DType.BOOL: "EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR",
}


def _case(name, dtype, seed):
    """One node, on what the peers take and are right about."""
    sketch = Sketch(seed, dtype, "ties" if seed == 3 else "typical")
    count = 1 if name in FUNCTIONS else 3 if name == "ADD_N" else 2
    # They do not rescale these, and tflite-micro's ADD_N subtracts one zero point too many.
    shared = name in ("MAXIMUM", "MINIMUM", "ADD_N") or (dtype is I16 and name in _COMPARISONS)
    common = Quantization.of(sketch.scale_near(0.05), 0) if sketch.quantization() else None
    operands = []
    for number in range(count):
        kind = I8 if (name, dtype, number) == ("PRELU", I16, 1) else dtype
        drawn = Sketch(seed * 3 + number, kind, sketch.regime)
        tensor = arithmetic.operand(drawn, name, [2000], kind, second=number == 1)
        (value,) = drawn.values
        if name in ("SQRT", "RSQRT"):
            value = np.maximum(value, tensor.zero_point)
        elif name in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
            value = np.where(
                value == tensor.zero_point, value[value != tensor.zero_point][0], value
            )
        elif (name, dtype) == ("POW", I32):
            value = value % 7 - 3 * (number == 0)
        operands.append(sketch.given(value, common if shared else tensor.quantization))
    if name in ("MAXIMUM", "MINIMUM"):
        return sketch.case(sketch.add(name, *operands))
    return sketch.case(arithmetic.apply(sketch, name, *operands))


@pytest.mark.parametrize("dtype", _IN_MICRO)
def test_equals_tflite_micro(dtype):
    for name, seed in product(_IN_MICRO[dtype].split(), range(4)):
        model, inputs = _case(name, dtype, seed)
        assert_agree(interpret(model, inputs), tflite_micro(model)(inputs), name)


@pytest.mark.parametrize("dtype", _IN_LITERT)
def test_agrees_with_litert(dtype):
    for name, seed in product(_IN_LITERT[dtype].split(), range(3)):
        case = _case(name, dtype, seed)
        assert_agree(interpret(*case), litert_reference(*case), name)


def test_int16_gelu_is_within_a_step_of_litert():
    """Its table is made by the C library's erfcf and tanhf, which may be off in the last place."""
    for seed in range(4):
        case = _case("GELU", I16, seed)
        difference = np.abs(interpret(*case)[0].astype(int) - litert_reference(*case)[0])
        assert difference.max() <= 1
        assert difference.mean() < 0.01


@pytest.mark.parametrize("dtype", [I8, U8])
def test_division_of_bytes_equals_litert_where_that_is_defined(dtype):
    """LiteRT shifts by more than 31 bits if the quotient is 0, or less than a step."""
    for seed in range(4):
        model, (a, b) = _case("DIV", dtype, seed)
        first, second, output = *model.main.inputs, *model.main.outputs
        steps = (a.astype(int) - first.zero_point) / (b.astype(int) - second.zero_point)
        defined = np.abs(steps * first.scale / second.scale / output.scale) >= 1
        assert defined.mean() > 0.5
        ours, theirs = interpret(model, [a, b])[0], litert_reference(model, [a, b])[0]
        assert_agree([ours[defined]], [theirs[defined]])


@pytest.mark.parametrize("ends", [(I8, I16), (I16, I8), (I16, I16), (I16, I32), (I32, I16)])
def test_requantization_equals_tflite_micro(ends):
    sketch = Sketch()
    model, inputs = sketch.case(arithmetic.conversion(sketch, *ends, [2000]))
    inputs = [inputs[0] >> 16 if ends[0] is I32 else inputs[0]]
    assert_agree(interpret(model, inputs), tflite_micro(model)(inputs))


def test_conversions_and_choices_agree_with_litert():
    sketch = Sketch(dtype=F32)
    x, rows = sketch.operand([3, 50]), sketch.given(np.array([True, False, True]))
    z = sketch.operand([50], DType.COMPLEX64)
    outputs = [sketch.add(op, z, dtype=F32) for op in ("REAL", "IMAG", "COMPLEX_ABS")]
    outputs += [
        sketch.add("FAKE_QUANT", x, min=-0.7, max=1.9, num_bits=4),
        sketch.add("SELECT", rows, x, sketch.operand([3, 50]), dtype=F32),
        arithmetic.conversion(sketch, I8, F32, [3, 50], axis=0),
        arithmetic.conversion(sketch, F32, I8, [3, 50], axis=1),
    ]
    for source, wanted in product([F32, I8, I16, I64, DType.BOOL, DType.FLOAT16], [I8, I32, F32]):
        outputs.append(sketch.add("CAST", sketch.operand([50], source), dtype=wanted))
    case = sketch.case(*outputs)
    assert_agree(interpret(*case), litert_reference(*case))
