"""The cheaper forms of int16 arithmetic in a recurrent cell give the reference's bits."""

import numpy as np

from roundel.firmware.code import generate
from roundel.ir import DType, Quantization
from roundel.lang.targets import TARGETS
from tests.support.engines import assert_native_agrees
from tests.support.sketch import Sketch

I16 = DType.INT16
EVERY = np.arange(-(2**15), 2**15, dtype=np.int16)


def test_sigmoids_interpolate_a_small_table_at_any_scale():
    s, outputs = Sketch(dtype=I16), []
    for scale in (2.0**-14, 2.0**-11, 0.00037, 4.0):
        x = s.given(EVERY, Quantization.of(scale))
        unit = Quantization.of(2.0**-15)
        outputs += [s.add(op, x, quantization=unit) for op in ("LOGISTIC", "TANH")]
    model, inputs = s.case(*outputs)
    assert_native_agrees(model, inputs, ["host", "portable"])
    assert len(generate(model, TARGETS["portable"]).files["model.c"]) < 64 << 10


def test_sums_and_products_on_powers_of_two():
    s, outputs = Sketch(dtype=I16), []
    ends = np.int16([-32768, -1, 0, 32767])
    first = np.append(EVERY, ends.repeat(4))
    second = np.append(s.rng.permutation(EVERY), np.tile(ends, 4))
    for bits in ((11, 11, 11), (14, 15, 14), (15, 9, 15), (9, 21, 15), (15, 15, 11), (8, 8, 14)):
        *scales, result = (Quantization.of(2.0**-n) for n in bits)
        a, b = map(s.given, (first, second), scales)
        outputs += [s.add(op, a, b, quantization=result) for op in ("ADD", "SUB", "MUL")]
    assert_native_agrees(*s.case(*outputs), ["host", "portable"])
