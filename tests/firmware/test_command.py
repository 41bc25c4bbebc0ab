"""`roundel export` and `roundel.export`: their reports, their files and their refusals."""

import re
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.firmware.text import name_from
from roundel.firmware.verify import boards, compare, toolchains
from tests.support.firmware import rig_for, whole_matrix
from tests.support.sketch import F32, Sketch
from tests.support.tools import program

FILES = ["CMakeLists.txt", "main.c", "model.c", "model.h"]


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_verifying_reports_every_measure(cli):
    rig_for("cortex-m4", "zig")
    report = cli("export model.tflite -o a/b --target Cortex_M4 --verify --data x.npy --json").json
    assert listing("a/b") == FILES
    assert (report["exact"], report["runs"], report["board"]) == (True, 1, "mps2-an386")
    assert f"MODEL_ARENA_BYTES {report['arena_bytes']}\n" in Path("a/b/model.h").read_text()
    assert report["constant_bytes"] < report["flash_bytes"] < report["constant_bytes"] + 8000
    assert 0 < report["stack_bytes"] < 1024
    assert abs(sum(step["instructions"] for step in report["steps"]) - report["instructions"]) < 50
    assert sum(step["estimated_cycles"] for step in report["steps"]) == report["estimated_cycles"]
    assert 1.1 < report["estimated_cycles"] / report["instructions"] < 2
    assert max(b["offset"] + b["bytes"] for b in report["buffers"]) > report["arena_bytes"] - 8
    assert "is fixed at [1, 9, 7, 3]" in report["notes"][0]


def test_a_difference_is_reported_and_fails(cli, monkeypatch):
    rig_for("portable")
    true = compare.reference.run
    monkeypatch.setattr(compare.reference, "run", lambda *given: [a ^ 1 for a in true(*given)])
    status, out, err = cli("export model.tflite -o out --verify --json")
    assert (status, listing("out")) == (1, FILES)
    assert '"exact": false' in out
    assert "differs from the reference: in run 0, output 'scores' differs in 10 of 10" in err


def test_the_report_shows_ram_over_time_and_keeps_to_a_limit(cli):
    status, out, _ = cli("export model.tflite -o out --ram 64K")
    assert status == 0
    assert re.search(r"0 +CONV_2D .* [\d,]+ +#+", out)
    refusal = cli("export model.tflite -o none --ram 100").err
    least = re.search(r"the least is ([\d,]+\d)", refusal)[1]
    report = roundel.export("model.tflite", "out", ram=least)
    assert report["exact"] is None
    assert report["arena_bytes"] <= int(least.replace(",", ""))
    assert not Path("none").exists()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--target cortex-m44", "did you mean 'cortex-m4'"),
        ("--ram lots", "write 65536 or 64K"),
        ("--ram 1.5", "write 65536 or 64K"),
        ("--name ../up", "as in 'up'"),
        ("--name main", "as in 'main_model'"),
        ("--target cortex-m4 --shared", "use the target host"),
        ("--verify --compiler no-such-cc", "there is no compiler 'no-such-cc'"),
        ("--verify --compiler cc'", "No closing quotation"),
        ("--signature other", "has no signature 'other'"),
        ("--data missing.npy", "missing.npy"),
    ],
)
def test_a_bad_option_writes_nothing(cli, options, said):
    status, _, err = cli(f"export model.tflite -o out {options}")
    assert status == 1
    assert said in err
    assert listing(".") == ["model.tflite", "x.npy"]


def test_missing_tools_are_named(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    line = "export model.tflite -o out --verify --target"
    assert "apt install qemu-system-misc" in cli(f"{line} rv32imc").err
    (tmp_path / "qemu-system-arm").touch(0o755)
    monkeypatch.setattr(toolchains, "find_spec", lambda _: None)
    assert re.search("arm-none.* or zig.*pip install.*ziglang", cli(f"{line} cortex-m4").err)


def test_a_compiler_for_another_cpu_is_refused(cli):
    rig_for("cortex-m4", "zig")
    line = f"export model.tflite -o out --verify --target cortex-m4 --compiler {program('cc')}"
    assert "does not build for this target" in cli(line).err


@whole_matrix
def test_zig_also_builds_for_this_machine(cli):
    """Zig first builds its C library, which is slow."""
    report = cli("export model.tflite -o out --target host --compiler zig --verify --shared --json")
    assert (report.json["exact"], report.json["compiler"]) == (True, "zig")


def test_a_model_too_large_for_the_board(cli, monkeypatch):
    rig_for("cortex-m4", "zig")
    monkeypatch.setitem(
        boards.BOARDS, "cortex-m4", boards.BOARDS["cortex-m4"]._replace(size=770 << 10)
    )
    assert (
        "has room for 2,048 in all"
        in cli("export model.tflite -o out --verify --target cortex-m4").err
    )


def test_a_users_own_files_stay(dense_cli):
    Path("main.c").write_text("mine")
    for _ in range(2):
        assert "main.c was there already" in dense_cli("export model.tflite -o .").out
    Path("model.weights").write_text("mine")
    assert "model.weights exists, and" in dense_cli("export model.tflite -o . --blob").err
    Path("model.h").write_text("mine")
    assert "roundel export did not write it" in dense_cli("export model.tflite -o .").err
    assert Path("main.c").read_text() == Path("model.h").read_text() == "mine"
    assert "it is not a folder" in dense_cli("export model.tflite -o x.npy").err


def test_an_example_is_replaced_until_it_is_edited(dense_cli):
    dense_cli("export model.tflite -o out")
    example, project = Path("out/main.c"), Path("out/CMakeLists.txt")
    project.write_bytes(b"\xef\xbb\xbf" + project.read_bytes().replace(b"\n", b"\r\n"))
    example.write_text(edited := example.read_text().replace("return 0", "return 2"))
    notes = roundel.export("model.tflite", "out", name="other")["notes"]
    assert notes == ["main.c was there already, and is left as it is."]
    assert example.read_text() == edited
    assert "other.c" in project.read_text()


def test_a_blob_that_the_earlier_code_will_refuse_is_pointed_out(dense_cli):
    targets = "portable", "portable", "cortex-m4"
    first, same, other = (roundel.export("model.tflite", "out", t, blob=True) for t in targets)
    assert first["weights_identity"] == same["weights_identity"] != other["weights_identity"]
    assert first["notes"] == same["notes"] == other["notes"][:-1]
    assert "will refuse this blob" in other["notes"][-1]


def test_a_model_past_32_bit_offsets_is_refused(tmp_path):
    sketch = Sketch(dtype=F32)
    tiled = sketch.add("TILE", sketch.operand([1, 4]), np.int32([1 << 14, 1 << 13]))
    with pytest.raises(roundel.UnsupportedError, match="the limit for each is 1 GiB"):
        roundel.export(roundel.Model(sketch.model(tiled)), tmp_path / "out")


def test_a_failure_leaves_the_old_export_whole(dense_cli):
    dense_cli("export model.tflite -o out")
    before = Path("out/model.h").read_bytes()
    Path("out/model.weights").mkdir()
    assert "not a regular file" in dense_cli("export model.tflite -o out --blob").err
    assert Path("out/model.h").read_bytes() == before
    assert listing("out") == [*FILES, "model.weights"]


def test_any_file_name_makes_a_c_name():
    names = {
        "3d Net-v2": "model_3d_net_v2",
        "语音": "model",
        "stdint": "stdint_model",
        "_a__b": "a_b",
        "AUX": "aux_model",
    }
    assert {text: name_from(text) for text in names} == names
