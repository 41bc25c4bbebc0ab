"""Checks that the cheap forms of requantization are exact wherever chosen, and usually chosen."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.ir import DType, Quantization, Tensor
from roundel.kernels.arithmetic.quantized_add import fixed_point_add
from roundel.kernels.arithmetic.requantize import Requantizer, add_zero_point, float_requant
from roundel.kernels.arithmetic.single_fma import fma_requant, from_low_bits
from roundel.lang.libm.float_bits import ROUNDER
from roundel.lang.targets import TARGETS
from roundel.ops import bind
from roundel.ops.core.fused_activation import Activation
from roundel.ops.numerics.fixed_point import Multiplier
from tests.support.cases.common import activations, seeds
from tests.support.engines import HOST_TARGETS, assert_native_agrees
from tests.support.sketch import Sketch

BYTES = np.arange(-128, 128, dtype=np.int8)


@settings(max_examples=settings().max_examples // 2)
@given(seed=seeds, activation=activations, ties=st.booleans())
def test_every_accumulator_in_a_wide_range_is_requantized_exactly(seed, activation, ties):
    """Three inputs, weighted 1, 127 and 127, make each sum from -32,000 to 32,000."""
    sketch = Sketch(seed, regime="ties" if ties else "typical")
    sums = np.arange(-32000, 32000)
    coarse = np.round(sums / 127).astype(int)
    x = np.stack([sums - 127 * coarse, coarse // 2, coarse - coarse // 2], axis=1).astype(np.int8)
    scales = sketch.scale_near(2.0 ** -sketch.rng.uniform(2, 20, 32) / 20)
    output = sketch.add(
        "FULLY_CONNECTED",
        sketch.given(x, Quantization.of(1)),
        Tensor.constant("w", np.tile(np.int8([1, 127, 127]), (32, 1)), Quantization.of(scales)),
        (sketch.rng.uniform(-3, 3, 32) / scales * sketch.rng.integers(0, 2)).astype(np.int32) // 8,
        quantization=sketch.quantization(),
        fused_activation_function=activation,
    )
    assert_native_agrees(*sketch.case(output), ["host"])


def level_by_fma(expression, x):
    """Follows either form in float64, which holds its product exactly."""
    form = expression.arguments[0]
    if form.formula is from_low_bits:
        slope, addend = (view.value for view in form.arguments[0].arguments[1:])
        product = x.astype(np.int32).view(np.float32) * slope.astype(float)
        return np.floor(product) + (addend - ROUNDER)
    line, zero_point, _ = form.arguments
    _, is_signed, slope, offset = line.arguments
    signs = np.where(is_signed & (x < 0), -1, 1)
    total = x.astype(np.float32) * slope.value.astype(float) + offset.value * signs
    return np.trunc(total) + getattr(zero_point, "value", zero_point) + 128


@pytest.mark.parametrize(
    ("zero_point", "bounds", "form"),
    [
        (-128, (-128, 127), from_low_bits),
        (-20, (-20, 90), from_low_bits),
        (5, (-128, 127), add_zero_point),
        (127, (-128, 127), add_zero_point),
    ],
)
def test_one_multiply_add_is_right_on_both_sides_of_every_step(zero_point, bounds, form, rng):
    forms = Counter()
    for exponent in range(-2, 23):
        factors = 2.0 ** -(exponent + np.append(rng.random(5), exponent % 4 / 4))
        multiplier, reach = Multiplier.of(factors), 2 ** rng.integers(4, 24, 6)
        middle = (rng.uniform(-2, 2, 6) * reach).astype(int)
        ends, rescaling = (
            (middle - reach, middle + reach),
            Requantizer(multiplier, zero_point, bounds),
        )
        proved = fma_requant(TARGETS["avx512-vnni"].isa, rescaling, *ends, 128)
        forms[chosen := proved and proved[1].arguments[0].formula] += 1
        if chosen in (from_low_bits, add_zero_point):
            steps = (np.arange(-257.5, 258)[:, None, None] / factors).astype(int)
            x = np.clip(steps + np.arange(-3, 4)[:, None], *ends)
            got = np.clip(level_by_fma(proved[1], x + proved[0]) - 128, *bounds)
            assert (got == np.clip(multiplier.apply(x) + zero_point, *bounds)).all()
    assert forms[form] >= 15


@pytest.mark.parametrize("zero_point", [-128, 5])
def test_float_requant_is_proved_for_ordinary_layers(zero_point, rng):
    rescaling = Requantizer(
        Multiplier.of(2.0 ** -rng.uniform(4, 14, 2000)), zero_point, (-128, 127)
    )
    reach = np.full(2000, 10**7)
    assert float_requant(rescaling, -reach, reach) is not None


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.RELU])
def test_factors_above_a_half_take_float_requant_and_are_exact(activation, rng):
    """A channel that training has nearly switched off gives its layer such a factor."""
    factors = np.concatenate([2.0 ** rng.uniform(-3, 8, 58), [0.5, 1, 1.5, 2, 0.75, 64]])
    sketch, output = Sketch(), Quantization.of(1, -9)
    y = sketch.add(
        "FULLY_CONNECTED",
        sketch.given(np.stack([BYTES] * 2, axis=1), Quantization.of(1)),
        Tensor.constant("w", np.int8([[1, 0], [1, 1]] * 32), Quantization.of(factors)),
        rng.integers(-3, 4, 64, np.int32),
        quantization=output,
        fused_activation_function=activation,
    )
    reach = np.full(64, 10**5)
    assert (
        float_requant(Requantizer(Multiplier.of(factors), -9, (-128, 127)), -reach, reach)
        is not None
    )
    assert_native_agrees(*sketch.case(y), ["host"])


@pytest.mark.parametrize(
    ("factor", "reach"), [(1.5, 2**30), (700, 1000), (2.0**-20, 2**29), (0.01, 2**31 - 1)]
)
def test_float_requant_is_declined_where_floats_could_err(factor, reach):
    rescaling = Requantizer(Multiplier.of(factor), 0, (-128, 127))
    assert float_requant(rescaling, np.array([-reach]), np.array([reach])) is None


def _addition(seed, op="ADD", regime="typical", **options):
    sketch = Sketch(seed, regime=regime)
    a = sketch.given(BYTES[:, None], sketch.quantization(0.05))
    b = sketch.given(BYTES, sketch.quantization(0.03))
    return sketch.case(sketch.binary(op, a, b, **options))


@given(seed=seeds, op=st.sampled_from(["ADD", "SUB"]), activation=activations, ties=st.booleans())
def test_every_pair_of_bytes_adds_exactly(seed, op, activation, ties):
    regime = "ties" if ties else "typical"
    assert_native_agrees(*_addition(seed, op, regime, fused_activation_function=activation))


@settings(max_examples=settings().max_examples // 2)
@given(seed=seeds, activation=activations, ties=st.booleans(), unsigned=st.booleans())
def test_every_pair_of_bytes_multiplies_exactly(seed, activation, ties, unsigned):
    dtype = DType.UINT8 if unsigned else DType.INT8
    sketch = Sketch(seed, dtype, regime="ties" if ties else "typical")
    every = BYTES.view(dtype.numpy)
    a = sketch.given(every[:, None], sketch.quantization(0.05))
    b = sketch.given(every, sketch.quantization(0.03))
    y = sketch.binary("MUL", a, b, fused_activation_function=activation)
    assert_native_agrees(*sketch.case(y), HOST_TARGETS[:-1])


def test_fixed_point_add_is_found_for_a_true_table_and_not_for_one_wrong_entry():
    add = bind(_addition(1).model.main.nodes[0])
    slopes = add.a.scale / add.output.scale, add.b.scale / add.output.scale
    intercept = add.output.zero_point - slopes[0] * add.a.zero_point - slopes[1] * add.b.zero_point
    table = add.evaluate(BYTES[:, None], BYTES)
    assert fixed_point_add(0, 0, table, slopes, intercept, add.bounds) is not None
    table[tuple(np.argwhere(table == 0)[7])] += 2
    assert fixed_point_add(0, 0, table, slopes, intercept, add.bounds) is None
