"""Relocatable images, and their loader on QEMU's boards."""

import re
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.firmware.relocatable.image import TYPES, loader_files
from roundel.firmware.verify.boards import BOARDS
from roundel.ir import Graph, Model, Node, Tensor
from tests.support.engines import interpret
from tests.support.firmware import (
    WARNINGS,
    assert_exports_agree,
    dense,
    look_up,
    rig_for,
    whole_matrix,
)
from tests.support.images import Firmware, Load, Method, keyword_spotter, u_net
from tests.support.models.control_flow import accumulator
from tests.support.sketch import F32, Sketch
from tests.support.tools import program


def exported(model, folder, target="cortex-m4", **options):
    report = roundel.export(roundel.Model(model), folder, target, relocatable=True, **options)
    return (folder / "model.image").read_bytes(), report


def square_roots():
    sketch = Sketch(dtype=F32)
    x = sketch.add("SQRT", sketch.add("ABS", sketch.operand([9])))
    return sketch.case(sketch.add("FLOOR", sketch.add("DIV", x, sketch.operand([9]))))


@pytest.mark.parametrize(
    ("target", "compiler"),
    [("cortex-m55", "gcc"), *(pytest.param(t, "zig", marks=whole_matrix) for t in BOARDS)],
)
def test_one_firmware_runs_a_keyword_spotter_and_then_a_u_net(tmp_path, target, compiler):
    firmware = Firmware(rig_for(target, compiler), tmp_path)
    cases = keyword_spotter(), u_net()
    images, reports = zip(
        *(exported(c.model, tmp_path / "out", target, compiler=compiler) for c in cases),
        strict=True,
    )
    results = firmware.run(
        [
            Load(images[0], cases[0].inputs, Method.IN_ITS_OWN_MEMORY, offset=0x1233),
            Load(images[1], cases[1].inputs, Method.INTO_A_BUFFER, offset=0x77),
        ]
    )
    linked = assert_exports_agree(cases, target, compiler, runs=1)
    for case, result, report, twin in zip(cases, results, reports, linked, strict=True):
        assert result.status == "OK"
        (expected,) = interpret(*case)
        assert len(np.unique(expected)) > 2
        np.testing.assert_array_equal(result.arrays[0], expected, strict=True)
        assert abs(result.instructions / twin.instructions - 1) < 0.03
        for side in ("inputs", "outputs"):
            (told,), (port,) = getattr(result, side), report[side]
            assert told.items() < port.items()
        assert (result.arena_bytes, result.state_bytes) == (report["arena_bytes"], 0)
        assert (result.release, result.model_hash) == (roundel.__version__, report["model_hash"])


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Cortex-M4 firmware without the FPU, built by GCC, that has a model with state built in."""
    folder = tmp_path_factory.mktemp("board")
    rig = rig_for("cortex-m4", "gcc", "-Os", ["-mfloat-abi=soft"])
    image, _ = exported(accumulator(), folder / "out", compiler="gcc", cflags="-mfloat-abi=soft")
    return Firmware(rig, folder, folder / "out"), image


def test_an_image_runs_from_flash_and_from_every_address_in_ram(board):
    firmware, image = board
    load = Load(image, [np.float32([1, 2])], runs=2)
    loads = [load._replace(method=Method.BUILT_IN), *(load._replace(offset=n) for n in range(9))]
    loads.append(load._replace(method=Method.WHERE_IT_LIES, offset=0x1238))
    # A tool that writes to an odd address in flash can move the zeros to the front.
    loads.append(loads[-1]._replace(file=bytes(3) + image[:-3], offset=5))
    assert [result.arrays[1].tolist() for result in firmware.run(loads)] == [[12, 24]] * len(loads)


def test_what_cannot_run_gives_a_status(board, tmp_path):
    firmware, image = board
    good = Load(image, [np.float32([1, 2])])
    newer = image[8:12] + struct.pack("<I", 2) + image[16:-8]
    case = look_up()
    gather, _ = exported(case.model, tmp_path, compiler="gcc")
    expected = {
        "OK": [good, Load(gather, case.inputs)],
        "FAULT": [Load(gather, [case.inputs[0], np.int64([1, 5])])],
        "DAMAGED": [
            *(good._replace(file=image[:size]) for size in (0, 63, 200, len(image) - 1)),
            *(good._replace(file=bytes([fill]) * 300) for fill in (0, 255)),
            *(
                good._replace(file=image[:at] + bytes([image[at] ^ 16]) + image[at + 1 :])
                for at in (*range(60), *range(60, len(image), 97), len(image) - 1)
            ),
        ],
        "OTHER_VERSION": [
            good._replace(file=b"RNDI" + struct.pack("<I", zlib.crc32(newer)) + newer + bytes(8))
        ],
        "OTHER_CORE": [
            Load(exported(case.model, tmp_path, "rv32imc")[0]),
            Load(exported(case.model, tmp_path, "cortex-m55", compiler="gcc")[0]),
            Load(exported(accumulator(), tmp_path, compiler="gcc")[0]),
        ],
        "MISALIGNED": [good._replace(method=Method.WHERE_IT_LIES, offset=n) for n in (1, 2, 4)],
        "SMALL_BUFFER": [good._replace(method=Method.INTO_A_BUFFER, buffer_lacks=1)],
        "SMALL_ARENA": [good._replace(arena_lacks=1)],
        "SMALL_STATE": [good._replace(state_lacks=1)],
    }
    results = firmware.run([load for loads in expected.values() for load in loads])
    assert not list(tmp_path.glob("*.edited"))
    assert [r.status for r in results] == [s for s, loads in expected.items() for _ in loads]


def test_the_loader_takes_under_a_kilobyte_and_has_no_variables(board):
    sizes = subprocess.check_output(["arm-none-eabi-size", board[0].folder / "roundel_image.o"])
    text, data, bss = map(int, sizes.split()[6:9])
    assert (text < 1024, data, bss) == (True, 0, 0)


def test_the_header_numbers_the_types_as_images_do():
    enum = loader_files()["roundel_image.h"].decode().split("enum {")[2].split("}")[0]
    assert re.findall(r"IMAGE_(\w+)", enum) == [name.upper() for name in TYPES]


CONVERT = """
#include <stdio.h>
#include "roundel_image.h"
int main(int, char **) {
  roundel_image_port port = {};
  int16_t data[4];
  float real;
  for (port.type = 1; port.type <= ROUNDEL_IMAGE_FLOAT32; port.type++) {
    port.scale = port.type <= ROUNDEL_IMAGE_INT16 ? 0.5f : 0;
    port.zero_point = 3;
    for (float x : (float[]){-1.25f, 300}) {
      if (roundel_image_set(&port, data, 1, x) && roundel_image_get(&port, data, 1, &real)) {
        printf("%g ", real);
      }
    }
  }
}
"""


def test_real_numbers_go_in_and_out_of_any_port_from_cpp(tmp_path):
    (tmp_path / "roundel_image.h").write_bytes(loader_files()["roundel_image.h"])
    (tmp_path / "a.cpp").write_text(CONVERT)
    subprocess.run(
        [program("clang++"), *WARNINGS[:2], "-Werror", "a.cpp"], cwd=tmp_path, check=True
    )
    printed = subprocess.check_output(tmp_path / "a.out", text=True)
    assert printed == "-1.5 62 -1.5 126 -1.5 300 -1.25 300 "


def test_the_command_verifies_an_image(dense_cli):
    rig_for("cortex-m0", "gcc")
    line = "export model.tflite -o out --target cortex-m0 --relocatable --compiler gcc"
    report = dense_cli(f"{line} --verify --json").json
    assert (report["exact"], report["runs"]) == (True, 4)
    assert report["flash_bytes"] == Path("out/model.image").stat().st_size


@whole_matrix
@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4", "cortex-m55", "rv32imc"])
def test_an_image_brings_its_own_library_functions(tmp_path, target):
    """Zig first builds its runtime library, which is slow."""
    rig_for(target, "zig")
    assert exported(square_roots().model, tmp_path, target, verify=True)[1]["exact"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("", "choose the target from cortex-m0"),
        ("--target cortex-m4 --blob", "either --relocatable or --blob"),
        ("--target cortex-m4 --cflags=-mcpu=cortex-m7", "cannot be built with -mcpu=cortex-m7"),
        ("--target cortex-m4 --max-shapes [4,9,7,3]", "an image has fixed shapes"),
        ("--target cortex-m4 --name roundel_image", "cannot name the C files"),
    ],
)
def test_an_impossible_image_is_refused(cli, options, said):
    assert said in cli(f"export model.tflite -o out --relocatable {options}").err
    assert not Path("out").exists()


def test_a_call_of_the_firmware_is_refused(tmp_path):
    x, y = (Tensor(name, F32, (2,)) for name in "xy")
    model = Model((Graph((x,), (y,), (Node("CUSTOM", (x,), (y,), custom_code="mine"),)),))
    with pytest.raises(roundel.RoundelError, match="your function for a custom operator"):
        exported(model, tmp_path)


def test_code_that_is_not_position_independent_is_refused(tmp_path, monkeypatch):
    rig_for("cortex-m0", "gcc")
    with pytest.raises(roundel.RoundelError, match="built code with variables"):
        exported(square_roots().model, tmp_path, "cortex-m0", compiler="gcc")
    monkeypatch.setattr("roundel.firmware.relocatable.linking._FLAGS", ())
    with pytest.raises(roundel.RoundelError, match="built code with absolute addresses"):
        exported(dense().model, tmp_path, compiler="gcc")
    assert not list(tmp_path.iterdir())
