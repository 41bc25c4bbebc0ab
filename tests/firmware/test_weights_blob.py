"""The weights as a blob that is replaced in the field."""

import ctypes
import itertools
import struct
import zlib
from functools import cache

import numpy as np
import pytest

import roundel
from roundel.firmware.blob import identity_of
from roundel.firmware.code import generate, target_named
from roundel.firmware.identity import canonical_tokens
from roundel.firmware.library import shared_library
from roundel.firmware.plan import Status
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.firmware.verify.toolchains import native_toolchain
from roundel.ir import Model
from roundel.lang import print_c
from roundel.lang.c.names import Namer
from tests.support.firmware import dense, rig_for, rounding
from tests.support.sketch import F32, Sketch
from tests.support.tools import program


@cache
def trained(seed):
    """The same layers with other weights, quantized on other data."""
    sketch = Sketch(seed, F32)
    x = sketch.operand([1, 8, 8, 3])
    first = sketch.weighted("CONV_2D", x, [8, 3, 3, 3], fused_activation_function=1)
    second = sketch.weighted("DEPTHWISE_CONV_2D", first, [1, 3, 3, 8], fused_activation_function=3)
    third = sketch.weighted("CONV_2D", second, [8, 1, 1, 8])
    mean = sketch.add("MEAN", sketch.add("ADD", first, third), np.int32([1, 2]))
    scores = sketch.weighted("FULLY_CONNECTED", mean, [4, 8], name=f"scores of run {seed}")
    model = roundel.Model(sketch.model(scores, sketch.add("SOFTMAX", scores)))
    data = [[sketch.random(F32, x.shape) * (seed + 1) + seed] for _ in range(4)]
    quantized = roundel.quantize(model, data, to="int8")._ir
    assert isinstance(quantized, Model)
    return quantized


@cache
def first_release(target):
    return generate(trained(0), target_named(target), "net", blob=True)


@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4", "cortex-m55"])
def test_old_code_runs_a_retrained_model(target):
    old = first_release(target)
    new = generate(trained(1), target_named(target), "net_v2", blob=True)
    assert old.blob != new.blob
    updated = old._replace(files=old.files | {"net.weights": new.blob}, graph=new.graph)
    (result,) = verify(
        rig_for(target, "zig", "-O1"), [VerificationJob(updated, new.random_samples())]
    )
    assert result.exact, result.difference
    assert len({run.outputs[0].tobytes() for run in result.runs}) > 1


def test_a_blob_is_refused_unless_it_is_whole_and_for_this_code(tmp_path):
    portable = target_named("portable")
    code, other = (generate(model, portable, blob=True) for model in (trained(0), dense().model))
    ((name, content),) = shared_library(code, native_toolchain(portable, program("cc"))).items()
    (tmp_path / name).write_bytes(content)
    library = ctypes.CDLL(tmp_path / name)
    weights, arena = (ctypes.c_int64 * 8)(), (ctypes.c_int64 * code.plan.arena_bytes)()

    def load(blob, shift=0):
        memory = (ctypes.c_int64 * (len(blob) // 8 + 2))()
        ctypes.memmove(ctypes.byref(memory, shift), blob, len(blob))
        status = library.model_load(
            weights, ctypes.byref(memory, shift), ctypes.c_size_t(len(blob))
        )
        assert library.model_run(arena, weights) == (Status.BAD_POINTER if status else Status.OK)
        return status

    def signed(blob):
        return blob[:12] + struct.pack("<I", zlib.crc32(blob[16:])) + blob[16:]

    blob = code.blob
    assert struct.unpack_from("<4sII", blob) == (b"RNDW", 1, len(blob))
    assert signed(blob) == blob
    assert load(blob) == load(blob + b"\xff" * 100) == Status.OK
    port = code.plan.inputs[0].port
    assert struct.unpack_from("<fi", weights, 8) == (port.scale, port.zero_point)
    for place in range(len(blob)):
        flipped = blob[:place] + bytes([blob[place] ^ 1 << place % 8]) + blob[place + 1 :]
        assert load(flipped) == (
            Status.FOREIGN_WEIGHTS if place // 4 == 1 else Status.DAMAGED_WEIGHTS
        )
    assert {load(blob[:size]) for size in (0, 3, 31, 32, len(blob) - 1)} == {Status.DAMAGED_WEIGHTS}
    assert load(other.blob) == Status.FOREIGN_WEIGHTS
    assert load(signed(blob[:16] + other.blob[16:32] + blob[32:])) == Status.FOREIGN_WEIGHTS
    assert load(blob, shift=4) == Status.BAD_POINTER


@pytest.mark.parametrize(
    ("case", "identity"),
    [(dense, "2c881945a4cc870dd5db2fda29ae005d"), (rounding, "de21fc36ac547823a59acd6c3260b06d")],
)
def test_identities_change_only_on_purpose(case, identity):
    """Pins today's identities, which differ from the first release's.

    Firmware refuses a blob of another identity, so a change here needs a row in CHANGELOG.md.
    """
    code = generate(case().model, target_named("portable"), blob=True)
    assert identity_of(code.blob).hex() == identity


@pytest.mark.parametrize("target", ["portable", "cortex-m4", "cortex-m55", "avx2"])
def test_renaming_kernels_and_locals_keeps_the_identity(target, monkeypatch):
    models = trained(0), rounding().model
    before = first_release(target), generate(models[1], target_named(target), blob=True)
    numbers = itertools.count()
    # Names this long also change which expressions are inlined.
    monkeypatch.setattr(Namer, "__call__", lambda *_: f"a_rather_long_local_name{next(numbers)}")
    monkeypatch.setattr(print_c, "snake_case", lambda name: f"renamed_{name}")
    for model, old in zip(models, before, strict=True):
        new = generate(model, target_named(target), blob=True)
        assert b"renamed_" in new.files["model.c"]
        assert b"a_rather_long_local_name" in new.files["model.c"]
        assert new.blob == old.blob


def test_another_operator_gives_another_identity():
    def identity(operator):
        sketch = Sketch(dtype=F32)
        model = sketch.model(sketch.add(operator, sketch.operand([4]), sketch.operand([4])))
        return identity_of(generate(model, target_named("portable"), blob=True).blob)

    operators = "ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM"
    assert len(set(map(identity, operators))) == len(operators)


SNIPPET = """
typedef float MAY_ALIAS float_m;
extern float hook(float);
#define offset 32
static void kernel(float_m *out, const float_m *left, int32_t size) {
  for (int row = 0; row < size; row++) { float x = left[row]; out[row] = x * expf(x - -1.5f); }
  for (int col = 0; col < size; col++) { out[col] = hook(left[offset]) + config->size; }
  __asm__("add r0, r1");
}
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("kernel", "other", True),
        ("offset", "start", True),
        ("left", "right", True),
        ("col", "row", True),
        ("(x - ", "(x /* a note */ - ", True),
        ("x * ", "x + ", False),
        ("expf", "logf", False),
        ("hook", "other", False),
        ("int32_t", "int16_t", False),
        ("1.5f", "2.5f", False),
        ("32\n", "40\n", False),
        ("- -1", "--1", False),
        ("left[row]", "out[row]", False),
        ("size", "count", False),  # A member's name belongs to its struct.
        ("r0, r1", "r1, r0", False),
    ],
)
def test_only_declared_names_and_comments_are_ignored(old, new, is_same):
    assert old in SNIPPET
    changed = SNIPPET.replace(old, new)
    assert (list(canonical_tokens(changed)) == list(canonical_tokens(SNIPPET))) == is_same
