"""The commands, from arguments to exit status."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.cli.main import app
from roundel.ir import Model
from tests.support.cli import MODEL, X
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch
from tests.support.tools import package

COMMANDS = [command.callback.__name__ for command in app.registered_commands]


def save_difference():
    sketch = Sketch(dtype=F32)
    model, (a, b) = sketch.case(sketch.add("SUB", sketch.operand([2, 3]), sketch.operand([2, 3])))
    roundel.Model(model).save("difference.circle")
    return a, b


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(cli, command):
    status, out, _ = cli(f"{command} --help")
    assert status == 0
    assert f"Example: roundel {command}" in out
    assert command or "...\n" not in out.partition("Commands:")[2], "a summary is cut short"


def test_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "roundel", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(command in done.stdout for command in COMMANDS)
    loaded = set(re.findall(r"\| +([\w.]+)$", done.stderr, re.M))
    assert "typer" in loaded
    assert not loaded & {"numpy", "llvmlite", "rich", "google", "flatbuffers", "roundel.api"}


def test_demo(cli):
    report = cli("demo --json").json
    assert report["accuracy"] > 0.97
    assert report["equals_reference"]
    assert report["model_bytes"] < 100_000
    assert report["float_accuracy"] > 0.97
    shown = cli("demo -o kept").out
    assert all(word in shown for word in ("says", "Run", "Quantize", "Compare", "Export"))
    assert {"digits.c", "digits.h", "digits.tflite"} <= {p.name for p in Path("kept").iterdir()}


def test_inspect(cli):
    report = cli("inspect model.tflite --json").json
    assert report["inputs"][0]["shape"] == ["input0_axis0", 9, 7, 3]
    assert report["outputs"][0]["shape"] == ["input0_axis0", 10]
    assert report["macs"] == 63 * 16 * 27 + 63 * 16 * 9 + 1008 * 10
    assert report["engines"]["native"] == {"runs": True, "unsupported": []}
    assert "The native engine runs it." in cli("inspect model.tflite").out


def test_inspect_shows_unknown_operators_and_odd_names_as_text(cli):
    graph = MODEL.main.rewired(
        {MODEL.main.inputs[0]: replace(MODEL.main.inputs[0], name="[/b]:cat:\x1b[2J")}
    )
    nodes = (replace(graph.nodes[0], op="CUSTOM", custom_code="[red]"), *graph.nodes[1:])
    roundel.Model(Model((replace(graph, nodes=nodes),))).save("odd.circle")
    status, out, _ = cli("inspect odd.circle")
    assert status == 0
    assert r"[/b]:cat:\x1b[2J" in out
    assert "The native engine lacks CUSTOM '[red]' (node 0)." in out


@pytest.mark.parametrize("options", ["", "--engine Reference", "--target portable"])
def test_run(cli, options):
    report = cli(f"run model.tflite -i x.npy -o out.npz --json {options}").json
    (expected,) = interpret(MODEL, [X])
    assert_agree(list(np.load("out.npz").values()), [expected])
    assert report["outputs"][0]["first_values"] == expected[0].tolist()


@pytest.mark.parametrize(
    "inputs", ["-i a.npy b.npy", "-i a.npy -i b.npy", "-i ordered.npz", "-i named.npz"]
)
def test_run_takes_several_inputs(cli, inputs):
    a, b = save_difference()
    np.save("a.npy", a)
    np.save("b.npy", np.asfortranarray(b))
    np.savez("ordered.npz", a, b)
    np.savez("named.npz", input1=b, label=[3], input0=a)
    assert cli(f"run difference.circle {inputs} -o out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["output_0"], a - b)


def test_run_takes_a_folder_and_names_a_bad_sample_in_it(cli, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "notes.txt").touch()
    for name, array in (("a", X), ("b", ~X)):
        np.save(f"set/{name}.npy", array)
    assert cli("run model.tflite -i set -o out.npz").status == 0
    np.save("set/c.npy", X[0])
    status, _, err = cli("run model.tflite -i set -o out.npz")
    assert status == 1
    assert "set/c.npy: input 'input0'" in err
    saved = np.load("out.npz")
    assert list(saved) == ["a.output_0", "b.output_0"]
    assert_agree([saved["b.output_0"]], interpret(MODEL, [~X]))


def test_run_with_float_io(cli):
    np.save("real.npy", X.astype(np.float32) / 100)
    assert "--float-io" in cli("run model.tflite -i real.npy").err
    assert "float32[1, 10]" in cli("run model.tflite -i real.npy --float-io").out


def test_convert(cli):
    assert cli("convert model.tflite model.circle").status == 0
    assert cli("inspect model.circle --json").json["format"] == "circle"
    assert_agree(roundel.Session("model.circle").run(X), interpret(MODEL, [X]))


def test_convert_writes_recipes_with_weights_or_with_seeded_fillers(cli):
    assert cli("convert model.tflite full.recipe --weights").status == 0
    assert cli("inspect full.recipe --json").json["format"] == "recipe"
    assert_agree(roundel.Session("full.recipe").run(X), interpret(MODEL, [X]))
    roundel.Model(small_classifier(F32)[0]).save("bare.recipe", weights=False)
    built = []
    for flags in ("", "--seed 0", "--seed 1"):
        assert cli(f"convert bare.recipe bare.circle {flags}").status == 0
        built.append(Path("bare.circle").read_bytes())
    assert built[0] == built[1] != built[2]


@pytest.mark.parametrize("name", ["both", "both.zip"])
def test_pack_makes_what_the_other_commands_take(cli, name):
    a, b = save_difference()
    np.savez("inputs.npz", b, a, a)
    ends = "--connect 0:0:0=1:0:1 --pkg-input 0:1 --pkg-input 0:0 --pkg-input 1:0 --pkg-output 1:0"
    assert cli(f"pack difference.circle difference.circle {ends} -o {name}").status == 0
    assert cli(f"inspect {name} --json").json["format"] == "nnpackage"
    assert cli(f"run {name} -i inputs.npz -o out.npz").status == 0
    assert_agree([np.load("out.npz")["output_0"]], [a - (a - b)])
    package("onert")
    assert cli(f"bench {name} --against onert --against litert --seconds 0.01").status == 0
    assert cli(f"pack difference.circle --connect 0:0 -o {name}").status == 2


def test_bench_writes_a_chrome_trace(cli):
    report = cli("bench model.tflite --profile --trace trace.json --seconds 0.01 --json").json
    _, *spans = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [span["args"] for span in spans] == report["layers"]
    assert [span["ts"] for span in spans[1:]] == [span["ts"] + span["dur"] for span in spans[:-1]]
    assert "cannot write" in cli("bench model.tflite --trace no/trace.json --seconds 0.01").err


def test_bench_profiles_each_layer(cli):
    report = cli("bench model.tflite --profile --seconds 0.05 --json").json
    layers = report["layers"]
    assert [layer["operators"] for layer in layers] == [
        ["CONV_2D"],
        ["DEPTHWISE_CONV_2D"],
        ["ADD"],
        ["FULLY_CONNECTED"],
    ]
    assert sum(layer["share_of_time"] for layer in layers) == pytest.approx(1)
    assert [layer["share_of_peak"] is None for layer in layers] == [False, False, True, False]
    assert "Of peak" in cli("bench model.tflite -i x.npy --profile --seconds 0.05").out


@pytest.mark.parametrize(
    ("peer", "module"),
    [
        ("litert", "ai_edge_litert"),
        *((name, name) for name in ("onert", "onnxruntime", "openvino")),
    ],
)
def test_bench_runs_the_same_model_in_a_peer(cli, peer, module):
    package(module)
    save_difference()
    onnx = package("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[2,3] a, float[2,3] b) => (float[2,3] c) {c = Sub(a, b)}"""
    onnx.save(onnx.parser.parse_model(text), "difference.onnx")
    engines = cli(f"bench difference.circle --against {peer} --seconds 0.05 --json").json["engines"]
    assert list(engines) == ["roundel", peer]
    assert engines[peer]["max_difference"] == 0
    assert engines[peer]["ratio"] == engines[peer]["median_us"] / engines["roundel"]["median_us"]
    assert (
        f"as fast as {peer}" in cli(f"bench difference.circle --against {peer} --seconds 0.05").out
    )


def test_bench_keeps_openvino_from_loading_its_telemetry(cli):
    package("openvino")
    Path("openvino_telemetry.py").write_text("open('loaded', 'w')")
    save_difference()
    line = ["bench", "difference.circle", "--against", "openvino", "--seconds", "0.01"]
    subprocess.run([sys.executable, "-m", "roundel", *line], check=True, capture_output=True)
    assert not Path("loaded").exists()


def test_a_missing_peer_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onert", None)
    said = cli("bench model.tflite --against onert").err
    assert re.search(r'onert is not installed.*\[bench].*pip install.* "onert>=0.1"$', said)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.tflite", "cannot read absent.tflite"),
        ("inspect x.npy", "x.npy is not a TFLite or Circle model"),
        ("run cut.tflite -i x.npy", "cut.tflite: the file is truncated or damaged"),
        ("run model.tflite", "give arrays with -i, samples with --data"),
        ("run model.tflite -i model.tflite", "model.tflite is not a whole .npy or .npz file"),
        ("run model.tflite -i cut.npy", "cut.npy is not a whole .npy or .npz file"),
        ("run model.tflite -i empty", "the folder empty has no .npy or .npz files"),
        ("run model.tflite -i x.npy -o out.txt", "end its name in .npz"),
        ("run model.tflite -i x.npy -o absent/out.npz", "cannot write absent/out.npz"),
        ("bench model.tflite --target z80", "there is no target 'z80'"),
        ("bench model.tflite --against onnxruntime", "ONNX export at model.onnx"),
        ("convert model.tflite model.h5", "end its name in .circle, .tflite or .recipe"),
    ],
)
def test_a_mistake_gets_one_line_and_status_1(cli, tmp_path, line, message):
    for name, whole in (("cut.tflite", "model.tflite"), ("cut.npy", "x.npy")):
        (tmp_path / name).write_bytes((tmp_path / whole).read_bytes()[:200])
    (tmp_path / "empty").mkdir()
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    "line", ["fly", "run", "run model.tflite x.npy", "bench model.tflite --against caffe"]
)
def test_bad_usage_gets_status_2(cli, line):
    assert cli(line).status == 2
