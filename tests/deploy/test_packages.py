"""Writing and describing packages, refusing damaged ones, and never executing a model's file."""

import pickle
import re
import shutil

import pytest

import roundel
from roundel.api.model import compiled_package
from roundel.deploy.platforms import PLATFORMS
from roundel.deploy.sdk import SOURCES
from roundel.ir import DType
from roundel.runtime import image
from tests.deploy.library import ERROR, OK
from tests.support.cli import command_runner
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch

MODEL, INPUTS = small_classifier()


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    return command_runner(tmp_path, monkeypatch, capfd)


@pytest.fixture
def copy(package, tmp_path):
    return shutil.copytree(package, tmp_path / "copy")


def test_the_commands(cli, monkeypatch):
    assert "Wrote model.tflite.nnpkg" in cli("compile model.tflite --target host --threads 1").out
    expected = cli("run model.tflite -i x.npy --json").json
    assert cli("run model.tflite.nnpkg -i x.npy --json").json == expected
    assert "holds machine code and no graph" in cli("optimize model.tflite.nnpkg -o o.circle").err
    monkeypatch.delattr(image.LoadedImage, "__init__")
    report = cli("inspect model.tflite.nnpkg --json").json
    assert (report["format"], report["version"]) == ("compiled package", 1)
    assert [target["threads"] for target in report["targets"]] == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--platform arm64-linux", "there is no platform 'arm64-linux'"),
        ("--platform aarch64-android --target avx2", "choose from neon-i8mm, neon-dot, neon"),
        ("--threads 65", "the limit is 64"),
        ("-o out.tflite", "cannot end in .tflite"),
        ("-o .", "holds more than a manifest"),
        ("-o plain", "it holds models"),
    ],
)
def test_mistakes_write_nothing(cli, tmp_path, options, message):
    cli("pack model.tflite -o plain")
    before = set(tmp_path.rglob("*"))
    assert message in cli(f"compile model.tflite {options}").err
    assert set(tmp_path.rglob("*")) == before


def test_a_failure_leaves_the_earlier_package(compiled):
    s = Sketch(dtype=F32)
    path = compiled(s.model(s.add("NEG", s.operand([2]))))
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    s = Sketch()
    with pytest.raises(roundel.UnsupportedError, match="cannot take or give strings"):
        compiled(s.model(s.add("GATHER", s.input(DType.STRING, [3]), s.input(DType.INT32, [1]))))
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == before


def test_weights_that_are_packed_alike_are_stored_once(compiled):
    s = Sketch(dtype=F32)
    model = s.model(s.weighted("FULLY_CONNECTED", s.operand([1, 256]), [256, 256]))
    path = compiled(model, platform="aarch64-android", target=(), threads=2)
    assert len(compiled_package(path).index.instruction_sets) == 3
    assert (path / "model.roundel").stat().st_size < 1.25 * 4 * 256 * 256


@pytest.mark.parametrize("platform", ["x86_64-linux", "aarch64-linux"])
def test_the_library_has_the_functions_that_the_plainest_code_calls(compiled, platform):
    s = Sketch(dtype=F32)
    x, y = s.operand([40]), s.operand([40])
    unary = (s.add(name, x) for name in ("FLOOR", "CEIL", "ROUND", "SQRT", "SIN", "EXP"))
    half = s.add("CAST", x, dtype=DType.FLOAT16)
    model = s.model(*unary, s.add("FLOOR_MOD", x, y), half, s.add("CAST", half, dtype=F32))
    plainest = PLATFORMS[platform].targets[-1].isa.name
    file = compiled_package(compiled(model, platform=platform, target=plainest))
    (one,) = file.index.instruction_sets
    code = one.support, file.program(one.programs[0]).code
    called = {name for blob in code for name in image.decode(bytes(file.read(blob)))[1]}
    source = (SOURCES / "src/imports.c").read_text()
    listed = {*re.findall(r'(?:IMPORT\(|MATH\(|\{")(\w+)', source)}
    assert called <= listed | {f"{name}f" for name in re.findall(r"MATH\((\w+)", source)}


def test_a_session_of_a_package_pickles_and_refuses_what_needs_the_model(package):
    session = pickle.loads(pickle.dumps(roundel.Session(package)))
    assert_agree(session.run(*INPUTS), interpret(MODEL, INPUTS))
    assert list(map(str, session.outputs)) == ["'scores' int8[input0_axis0, 10]"]
    with pytest.raises(roundel.OptionError, match="the reference engine needs a model"):
        roundel.Session(package, engine="reference")


def _refusal(api, path):
    """Returns the message of whichever of loading and preparing fails."""
    api.ok("close_session")
    api.ok("create_session")
    if api.call("load_model_from_file", path).status == OK:
        assert api.call("prepare").status == ERROR
    return api.message


def test_damage_to_any_part_is_found(api, copy):
    file, path = compiled_package(copy), copy / "model.roundel"
    whole, (one,) = path.read_bytes(), file.index.instruction_sets
    program = file.program(one.programs[0])
    blobs = one.programs[0].program, program.code, *program.constants
    places = [0, *(blob.offset + blob.size - 1 for blob in blobs), -4200, -32, -24, -16, -1]
    damaged = [whole[:size] for size in (0, 9, len(whole) // 2, len(whole) - 1)]
    for place in places:
        damaged.append(bytearray(whole))
        damaged[-1][place] ^= 0x10
    for content in damaged:
        path.unlink()
        path.write_bytes(content)
        assert "the package is damaged" in _refusal(api, copy)
        with pytest.raises(roundel.FileError, match="the package is damaged"):
            roundel.Session(copy)


def test_a_later_version_is_named(api, copy):
    with (copy / "model.roundel").open("r+b") as file:
        file.seek(8)
        file.write(b"\2")
    assert "format has version 2" in _refusal(api, copy)
    with pytest.raises(roundel.UnsupportedError, match="format has version 2"):
        roundel.Session(copy)


@pytest.mark.parametrize("disguise", ["file", "folder", "member"])
def test_nothing_that_claims_to_be_a_model_is_executed(api, copy, classifier, tmp_path, disguise):
    path = tmp_path / "model.tflite"
    if disguise == "member":
        roundel.pack(classifier, path := tmp_path / "plain")
        for name in ("classifier.circle", "model.roundel"):
            shutil.copy(copy / "model.roundel", path / name)
    else:
        (copy if disguise == "folder" else copy / "model.roundel").rename(path)
    api.ok("create_session")
    assert api.call("load_model_from_file", path).status == ERROR
    with pytest.raises(roundel.RoundelError):
        roundel.Session(path)
