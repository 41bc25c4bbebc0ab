"""A newcomer's mistake gets an error with the cause and the remedy, and damages no file."""

import errno
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import roundel
from tests.support.models.llama import tiny_llama
from tests.support.onecc import SAMPLES


@pytest.fixture
def newcomer(desk):
    np.savez("samples.npz", x=SAMPLES[:2])
    np.save("nchw.npy", SAMPLES[0].transpose(0, 3, 1, 2))
    np.save("chw.npy", SAMPLES[0, 0].transpose(2, 0, 1))
    Path("model.pt").write_bytes(Path("samples.npz").read_bytes())
    Path("model.cfg").write_text("[onecc]\n")
    Path("checkpoint").mkdir()
    Path("checkpoint/config.json").write_text("{}")
    return desk


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("line", "status", "cure"),
    [
        ("inspect model.pt", 1, "torch.onnx.export"),
        ("inspect model.pb", 1, "roundel onecc import tf"),
        ("inspect model.cfg", 1, "roundel onecc -C"),
        ("quantize samples.npz -o q.circle -d model.circle", 1, "arrays go after -i or --data"),
        ("generate Owner/Model-0.5B hello", 1, "roundel convert Owner/Model-0.5B model.circle"),
        ("inspect https://huggingface.co/Owner/Model", 1, "roundel convert Owner/Model model"),
        ("generate checkpoint hello", 1, "roundel convert checkpoint model.circle"),
        ("generate hello model.circle", 2, "give the model before the prompt"),
        ("generate model.circle why is it", 2, "put quotes round text"),
        ("run model.circle -i nchw.npy", 1, "NHWC, as x.transpose(0, 2, 3, 1)"),
        ("run model.circle -i chw.npy", 1, "NHWC, as x[None].transpose(0, 2, 3, 1)"),
        ("run model.circle nchw.npy", 2, "put -i before an input"),
        ("run model.circle --random 1 --target Cortex_M4", 1, "export --target cortex-m4"),
        ("run model.circle -d samples.npz -o samples.npz", 1, "would destroy an input"),
        ("quantize model.circle -o bin/../model.circle --random 1", 1, "would destroy an input"),
        ("bench model.circle --trace model.circle", 1, "would destroy an input"),
        ("quantize model.circle -o q.circle --to 4-bit", 1, "choose w4, or for a language"),
        ("convert Owner/Model smol.gguf", 1, "end its name in .circle"),
        ("optimize model.circle -o absent/out.circle", 1, "there is no folder absent"),
        ("export model.circle -o model.c", 1, "an export is a folder"),
        ("export model.circle -o c --traget m4", 2, "--target, --train); see roundel export"),
        ("quantise model.circle", 2, "Did you mean 'quantize'?\n"),
        ("onecc model.cfg", 2, "put -C before it"),
    ],
)
def test_a_mistake_gets_its_remedy_in_one_line(newcomer, line, status, cure):
    before = contents()
    outcome = newcomer.roundel(line)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1)
    assert cure in outcome.err
    assert contents() == before


def test_a_mistyped_path_is_not_taken_for_a_name_on_the_hub(newcomer):
    assert not any("hub" in newcomer.roundel(f"inspect {p}").err for p in ("a/b.onnx", "bin/kws"))


def test_pytorchs_own_mean_and_deviation_are_noticed(desk):
    np.save("pixels.npy", np.full((4, 4, 3), 200, np.uint8))
    line = "run model.circle --engine reference -d pixels.npy"
    refused = desk.roundel(f"{line} --mean 0.4 --std 0.2")
    assert refused.status == 1
    assert "give --mean 102 --std 51" in refused.err
    assert desk.roundel(f"{line} --mean 102 --std 51").err == ""


def test_a_float_model_for_a_microcontroller_gets_advice(desk):
    report = desk.roundel("export model.circle -o c --target cortex-m3 --json").json
    assert report["target"] == "cortex-m0"
    assert "`roundel quantize` makes an int8 model" in report["notes"][-1]
    assert roundel.export("model.circle", "c")["notes"] == []


def test_a_language_model_needs_its_format_named(tmp_path):
    model = roundel.convert(tiny_llama(tmp_path, num_hidden_layers=1).folder)
    with pytest.raises(roundel.OptionError, match="--to: q4_0"):
        roundel.quantize(model)


def test_the_size_before_quantizing_counts_a_packages_models(desk):
    roundel.pack("model.circle", "package")
    before, _ = desk.roundel("quantize package -o w8.circle --to w8 --json").json["bytes"]
    assert before > Path("model.circle").stat().st_size


@pytest.mark.parametrize(
    "line",
    [
        "convert model.tflite -o out.circle",
        "edit model.circle -o out.circle --by-id 0",
        "optimize model.circle -o out.circle",
        "quantize model.circle -o out.circle --to w8",
    ],
)
def test_commands_that_write_a_model_name_it_alike(desk, line):
    assert desk.roundel(f"{line} --json").json["output"] == "out.circle"
    assert roundel.load("out.circle").inputs


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (OSError(errno.ENOSPC, "No space left"), 1, "error: cannot write: No space left\n"),
        (OSError(errno.EPIPE, "Broken pipe"), 1, ""),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_full_disk_a_closed_pipe_and_ctrl_c_end_quietly(desk, monkeypatch, error, status, said):
    class Refusing(io.StringIO):
        def write(self, _):
            raise error

    monkeypatch.setattr(sys, "stdout", Refusing())
    monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
    assert desk.roundel("inspect model.circle --json").status == status
    assert errors.getvalue() == said


def test_a_command_works_with_no_standard_output(desk, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert desk.roundel("convert model.tflite copy.circle").status == 0
    assert roundel.load("copy.circle").inputs
