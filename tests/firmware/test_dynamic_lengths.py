"""An export with `max_shapes` takes its lengths at each run."""

import subprocess

import numpy as np
import pytest

import roundel
from roundel.firmware.code import generate, target_named
from roundel.firmware.lengths import length_symbol
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.ir import DType, Symbol
from roundel.ops.core.shapes import Padding
from roundel.ops.core.value import concatenate, int32s
from tests.support.firmware import WARNINGS, rig_for
from tests.support.sketch import F32, Sketch
from tests.support.tools import program

TIME = Symbol("time", 20).dim


def _signal(s):
    x = s.weighted("CONV_2D", s.operand([1, 1, TIME, 3]), [8, 1, 5, 3], stride_w=2)
    x = s.weighted("DEPTHWISE_CONV_2D", x, [1, 1, 3, 8], padding=Padding.VALID)
    return s.weighted("FULLY_CONNECTED", x, [5, 8], keep_num_dims=True)


def _spectrogram(s):
    x = s.operand([1, TIME, 5, 2])
    x = s.add("PAD", x, int32s([[0, 0], [2, 0], [0, 1], [0, 0]]), quantization=x.quantization)
    return s.weighted("CONV_2D", x, [4, 3, 3, 2], stride_h=3)


def _attention(s):
    x = s.value(s.operand([1, TIME, 4]))
    return x.matmul(x, transpose_b=True).apply("SOFTMAX", beta=1.0).matmul(x).tensor


def _model(build, dtype=DType.INT8):
    s = Sketch(dtype=dtype)
    return s.model(build(s))


def _verified(models, target, most):
    length, jobs = length_symbol(0, most).dim, []
    for number, model in enumerate(models):
        shapes = [tuple(length if d == TIME else d for d in t.shape) for t in model.main.inputs]
        code = generate(model, target_named(target), f"case{number}", input_shapes=shapes)
        jobs.append(VerificationJob(code, code.random_samples()))
    results = verify(rig_for(target), jobs)
    assert [(result.difference, result.compared) for result in results] == [("", 8)] * len(jobs)
    return results


def test_each_length_equals_the_reference_under_the_sanitizers():
    _verified([_model(_attention, F32)], "portable", 23)


def test_tuned_kernels_run_in_blocks_and_work_follows_the_length():
    for result in _verified([_model(_signal), _model(_spectrogram)], "cortex-m4", 101):
        longest, shortest = (run.instructions for run in result.runs[:2])
        assert shortest < longest / 3


def test_the_header_gives_the_range_and_the_output_lengths(tmp_path):
    def pairs(s):
        x = s.value(s.operand([TIME]))
        return x.reshape([-1, 2]).narrow(0, 1, TIME // 2 - 1).apply("NEG").tensor

    model = roundel.Model(_model(pairs, F32))
    report = roundel.export(model, tmp_path, name="m", max_shapes="[10]")
    assert report["lengths"] == [{"name": "length", "min": 2, "max": 10}]
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "m.h"
        M_ALIGNED static unsigned char arena[M_ARENA_BYTES];
        int main(void) {
          for (int n = -1; n <= M_MAX_LENGTH + 2; n++) printf("%d", m_run(arena, n));
          printf(" %d %d", (int)m_output0_dim0(8), (int)m_output0_elements(8));
        }""")
    subprocess.run([program("cc"), *WARNINGS, "main.c", "m.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out") == b"44404040404044 3 6"


def test_axes_that_must_be_equal_share_a_length(tmp_path):
    s = Sketch(dtype=F32)
    a, b = s.operand([TIME, 2]), s.operand([Symbol("other", 20).dim, 3])
    model = roundel.Model(s.model(s.add("CONCATENATION", a, b, axis=1)))
    assert len(roundel.export(model, tmp_path, max_shapes="[9,2],[9,3]")["lengths"]) == 1
    with pytest.raises(roundel.InputError, match=r"maximum shape \[9, 2\], \[8, 3\]"):
        roundel.export(model, tmp_path, max_shapes="[9,2],[8,3]")


def test_a_write_to_a_tensor_list_keeps_the_lists_shape_and_checks_its_index():
    s = Sketch(dtype=F32)
    items, item, index = s.operand([TIME, 2]), s.operand([1, 2]), s.value(s.given(np.int32(0)))
    some = [Symbol("some").dim, 2]
    sizes = concatenate([index.reshape([1]), index.coerce(int32s([-1]))], 0)
    starts = concatenate([(index + 1).reshape([1]), index.coerce(int32s([0]))], 0)
    before = s.add("SLICE", items, int32s([0, 0]), sizes.tensor, shape=some)
    after = s.add("SLICE", items, starts.tensor, int32s([-1, -1]), shape=some)
    model = s.model(s.add("CONCATENATION", before, item, after, axis=0))
    shapes = [(length_symbol(0, 6).dim, 2), (1, 2), ()]
    code = generate(model, target_named("portable"), input_shapes=shapes)
    samples = [[s.random(F32, [4, 2]), s.random(F32, [1, 2]), np.array(n, "i4")] for n in (0, 3, 4)]
    (result,) = verify(rig_for("portable"), [VerificationJob(code, samples)])
    assert (result.difference, result.compared) == ("", 2)


def test_refusals_name_their_cause(tmp_path):
    model = roundel.Model(_model(_attention, F32))
    with pytest.raises(roundel.InputError, match=r"shape \[1, 9, 4\].*1 <= length <= 8"):
        roundel.export(model, tmp_path, max_shapes="[1,8,4]", data=[np.ones((1, 9, 4), "f")])
    with pytest.raises(roundel.OptionError, match="leaves no axis dynamic"):
        roundel.export(model, tmp_path, max_shapes="[1,8,4]", input_shapes="[1,8,4]")
    with pytest.raises(roundel.OptionError, match="no dynamic axis a maximum above 1"):
        roundel.export(model, tmp_path, max_shapes="[1,0,4]")
    with pytest.raises(roundel.OptionError, match="bytes of RAM are too few"):
        roundel.export(model, tmp_path, max_shapes="[1,8,4]", ram=100)
    where = _model(lambda s: s.add("WHERE", s.operand([TIME], DType.BOOL), dtype=DType.INT64))
    with pytest.raises(roundel.UnsupportedError, match="depends on the data"):
        roundel.export(roundel.Model(where), tmp_path, max_shapes="[8]")
    assert not list(tmp_path.iterdir())
