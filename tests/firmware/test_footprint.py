"""What keeps flash and RAM small: tables for int16 functions, and concatenation in place."""

import numpy as np

from roundel.firmware.code import generate, target_named
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.ir import DType, Quantization, Tensor
from tests.support.firmware import jobs_for, rig_for
from tests.support.sketch import F32, I8, Sketch

I16 = DType.INT16
#: For each operator, the ranges of its input and its output, and the most bytes of tables.
FUNCTIONS = {
    "EXP": (4, 50, 1_100),
    "FLOOR": (8, 8, 2_000),
    "POW": (3, 27, 6_000),
    "COS": (40, 1, 14_000),
}


def of_every_int16(op):
    s = Sketch(dtype=I16)
    x_range, output_range, _ = FUNCTIONS[op]
    x = s.given(np.arange(-(2**15), 2**15).astype(np.int16), Quantization.of(x_range / 32767))
    exponent = [Tensor.constant("3", np.int16(3), Quantization.of(1.0))] if op == "POW" else []
    return s.case(s.add(op, x, *exponent, quantization=Quantization.of(output_range / 32767)))


def test_int16_functions_have_small_tables_with_the_same_bits():
    jobs = jobs_for(list(map(of_every_int16, FUNCTIONS)), "cortex-m55", runs=1)
    for op, job, result in zip(FUNCTIONS, jobs, verify(rig_for("cortex-m55"), jobs), strict=True):
        assert (result.exact, bool(result.compared)) == (True, True), op
        assert job.code.plan.constant_bytes <= FUNCTIONS[op][2], op


def joined(shapes, axis, dtype=I8):
    s = Sketch(dtype=dtype)
    quantization = s.quantization()
    parts = [s.given(s.random(dtype, shape), quantization) for shape in shapes]
    return s.case(s.add("CONCATENATION", *parts, axis=axis, quantization=quantization))


def decoder(side):
    """A U-Net's way up: a resize, a concatenation with the skip connection, and a convolution."""
    s = Sketch()
    small = s.operand([1, side // 2, side // 2, 16])
    same = small.quantization
    skip = s.given(s.random(I8, [1, side, side, 3]), same)
    large = s.add("RESIZE_BILINEAR", small, np.int32([side, side]), quantization=same)
    both = s.add("CONCATENATION", large, skip, axis=3, quantization=same)
    return s.case(s.weighted("CONV_2D", both, [4, 3, 3, 19]))


JOINS = [
    joined([[1, 16, 8, 16], [1, 16, 8, 8]], 3),
    joined([[2, 9, 5, 3], [2, 9, 5, 14], [2, 9, 5, 1]], -1, I16),
    joined([[1, 301], [1, 2002]], 1),
    joined([[1, 40, 6], [1, 7, 6]], 1, F32),
]


def test_concatenations_in_place_are_right():
    jobs = jobs_for([decoder(32)], "cortex-m4", runs=1)
    for number, case in enumerate(JOINS):
        # Without room for the output beside its inputs, the export fails unless they overlap.
        sizes = [tensor.size_in_bytes for tensor in case.model.main.inputs]
        ram = 2 * sum(sizes) - max(sizes) * 3 // 4
        code = generate(case.model, target_named("cortex-m4"), f"join{number}", ram=ram)
        jobs.append(VerificationJob(code, [case.inputs]))
    assert all(result.compared and result.exact for result in verify(rig_for("cortex-m4"), jobs))
    # The resized image and the concatenation never exist whole.
    assert jobs[0].code.plan.arena_bytes < 32 * 32 * 19
