"""The header's conversions, section macros and provenance, and edits that an export must keep."""

import ctypes
import re
import subprocess
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.ir import DType
from tests.support.firmware import WARNINGS, dense
from tests.support.sketch import I8, Sketch
from tests.support.tools import program

CONVERT = """
#include "model.h"
void convert(const float *reals, float *results, int count, const void *blob) {
  SET_UP;
  for (int i = 0; i < count; i++) {
    results[i] = model_dequantize_output0(model_quantize_input0(reals[i] WEIGHTS) WEIGHTS);
  }
}
"""


@pytest.mark.parametrize(
    ("dtype", "blob", "flag"),
    [(I8, False, "-freciprocal-math"), (DType.UINT8, True, "-O2"), (DType.INT16, False, "-O0")],
)
def test_conversions_round_as_float_io_does(tmp_path, dtype, blob, flag):
    sketch = Sketch(dtype=dtype)
    x = sketch.operand([4096])
    model = roundel.Model(sketch.case(sketch.add("RESHAPE", x, np.int32([64, 64]))).model)
    roundel.export(model, tmp_path, blob=blob)
    halves = (np.arange(-680, 680, dtype=np.float32) / 2) * np.float32(x.scale)
    special = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, -0.0])
    near = (np.nextafter(halves, side) for side in np.float32([np.inf, -np.inf]))
    reals = np.resize(np.concatenate([halves, *near, special]), 4096)
    set_up = "model_weights w; model_load(&w, blob, MODEL_WEIGHTS_BYTES)" if blob else "(void)blob"
    (tmp_path / "convert.c").write_text(CONVERT)
    options = [f"-DSET_UP={set_up}", f"-DWEIGHTS={',&w' if blob else ''}", "-O2", flag, *WARNINGS]
    command = [program("cc"), *options, "-shared", "-fPIC", "convert.c", "model.c", "-o", "a.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    weights = np.fromfile(tmp_path / "model.weights", np.uint8) if blob else reals
    results = np.empty_like(reals)
    convert = ctypes.CDLL(str(tmp_path / "a.so")).convert
    convert(reals.ctypes, results.ctypes, reals.size, weights.ctypes)
    with np.errstate(all="ignore"):
        (expected,) = roundel.Session(model, float_io=True, engine="reference").run(reals)
    assert len(np.unique(expected)) > 255
    np.testing.assert_array_equal(results, expected.reshape(-1))


def test_macros_place_weights_kernels_and_arena(cli):
    cli("export model.tflite -o . --target cortex-m4")
    assert "NAKED static" in Path("model.c").read_text()
    Path("model-config.h").write_text('#define MODEL_KERNELS_SECTION ".itcm"\n')
    flags = ['-DMODEL_WEIGHTS_SECTION=".qspi"', '-DMODEL_ARENA_SECTION=".dtcm"', *WARNINGS]
    gcc = program("arm-none-eabi-gcc")
    subprocess.run([gcc, "-mcpu=cortex-m4", "-O1", *flags, "-c", "model.c", "main.c"], check=True)

    def sections(file):
        table = subprocess.check_output(["arm-none-eabi-objdump", "-t", file], text=True)
        return re.findall(r" ([FO]) (\S+)\t\w+ (\w+)", table)

    assert {found[:2] for found in sections("model.o")} == {("F", ".itcm"), ("O", ".qspi")}
    assert ("O", ".dtcm", "arena") in sections("main.o")


def test_the_files_name_the_release_and_the_model(dense_cli):
    dense_cli("export model.tflite -o .")
    digest = sha256(Path("model.tflite").read_bytes()).hexdigest()
    for file in ("model.c", "model.h"):
        opening = " ".join(Path(file).read_text()[:400].split())
        assert f"Roundel {roundel.__version__} and the model sha256:{digest}" in opening
    assert f'MODEL_MODEL_HASH "sha256:{digest}"' in Path("model.h").read_text()
    hashes = []
    for seed in (1, 1, 2):
        roundel.export(roundel.Model(dense(seed=seed).model), "built")
        hashes += re.findall('HASH "(graph:.*)"', Path("built/model.h").read_text())
    assert hashes[0] == hashes[1] != hashes[2]


def test_an_edited_source_is_kept_beside_the_new_one(dense_cli):
    dense_cli("export model.tflite -o out")
    source, header = Path("out/model.c"), Path("out/model.h")
    fresh = source.read_bytes()
    header.write_bytes(b"\xef\xbb\xbf" + header.read_bytes().replace(b"\n", b"\r\n"))
    edits = [fresh.replace(b"STEP(0);", b"mine();"), fresh + b"int mine;\n"]
    for edit, backup in zip(edits, ["model.c.edited", "model.c.edited2"], strict=True):
        source.write_bytes(edit)
        assert f"the old one is now {backup}." in dense_cli("export model.tflite -o out").out
    assert source.read_bytes() == fresh
    assert [path.read_bytes() for path in sorted(Path("out").glob("*.edited*"))] == edits


def test_a_blob_with_a_signature_appended_is_kept_too(dense_cli):
    blob = Path("out/model.weights")
    assert all("edited" not in dense_cli("export model.tflite -o out --blob").out for _ in range(2))
    blob.write_bytes(signed := blob.read_bytes() + b"signature")
    dense_cli("export model.tflite -o out --blob")
    assert Path("out/model.weights.edited").read_bytes() == signed != blob.read_bytes()
