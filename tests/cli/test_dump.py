"""`roundel inspect --dump` shows each stage of compiling a model."""

import json
from itertools import combinations

import numpy as np
import pytest
from llvmlite import binding as llvm
from typer.testing import CliRunner

import roundel
from roundel.cli.main import app
from roundel.errors import OptionError
from roundel.ir import DType, Symbol, Tensor
from tests.support.sketch import F32, Sketch

STAGES = ["graph", "groups", "memory", "llvm", "asm"]
CONVOLUTION = {"stride_h": 1, "stride_w": 1, "padding": 0}


def convolutions():
    sketch = Sketch()
    x = sketch.operand((1, 8, 8, 16))
    for _ in range(4):
        x = sketch.weighted("CONV_2D", x, (16, 3, 3, 16), **CONVOLUTION)
    return sketch.model(sketch.binary("ADD", x, sketch.operand((1, 8, 8, 16))))


@pytest.fixture
def dump(tmp_path):
    def run(model, *arguments):
        path = str(tmp_path / "model.circle")
        roundel.Model(model).save(path)
        result = CliRunner().invoke(app, ["inspect", path, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def test_groups_name_the_fused_operators_and_the_functions_in_the_ir(dump):
    (part,) = dump(convolutions(), "--dump", "groups", "--target", "avx2", "--json")["parts"]
    assert [group["operators"] for group in part["groups"]][2:] == [["CONV_2D"], ["CONV_2D", "ADD"]]
    kernel = part["groups"][3]["kernels"][0]
    assert any(use.endswith("Microkernel") for use in kernel["uses"])
    text = dump(convolutions(), "--dump", "llvm", "--target", "avx2")
    assert llvm.parse_assembly(text).get_function(kernel["function"])
    assert "; Called by step 3 (CONV_2D + ADD)\ndefine" in text


def test_buffers_that_are_live_together_do_not_overlap(dump):
    memory = dump(convolutions(), "--dump", "memory", "--json")["parts"][0]["memory"]
    buffers = memory["buffers"]
    activations = [buffer for buffer in buffers if buffer["tensors"][0]["name"]]
    assert [(b["first_step"], b["last_step"]) for b in activations] == [(0, 1), (1, 2), (2, 3)]
    assert memory["arena_bytes"] < sum(buffer["bytes"] for buffer in buffers)
    for low, high in combinations(sorted(buffers, key=lambda buffer: buffer["offset"]), 2):
        if low["first_step"] <= high["last_step"] and high["first_step"] <= low["last_step"]:
            assert low["offset"] + low["bytes"] <= high["offset"]


@pytest.mark.parametrize(
    ("target", "instruction"), [("avx512-vnni", "vpdpbusd"), ("neon-dot", "sdot")]
)
def test_assembly_is_shown_for_any_cpu(dump, target, instruction):
    text = dump(convolutions(), "--dump", "asm", "--target", target)
    assert instruction in text
    assert "# Called by step 3 (CONV_2D + ADD)\nConvGemm" in text


def test_a_dynamic_dimension_keeps_its_name_from_the_model(dump):
    sketch = Sketch(dtype=F32)
    model = sketch.model(sketch.add("TANH", sketch.operand((Symbol("batch", 1).dim, 3))))
    (declared, _) = dump(model, "--json")["inputs"][0]["shape"]
    assert isinstance(declared, str)
    assert f"%1 = TANH(%0) -> float32[{declared}, 3]" in dump(model, "--dump", "graph")
    assert f"This plan is for {declared} = 1." in dump(model, "--dump", "memory")


@pytest.mark.parametrize("stage", STAGES)
def test_a_model_in_parts_is_shown_by_part_and_its_names_stay_text(dump, stage):
    sketch = Sketch(dtype=F32)
    x = sketch.add("TANH", sketch.operand((6,)))
    mask = sketch.add(
        "GREATER", x, Tensor.constant("zero", np.zeros((), np.float32)), dtype=DType.BOOL
    )
    found = sketch.add("WHERE", mask, dtype=DType.INT64)
    object.__setattr__(found, "name", "\x1b[2J\nfound")
    # Strings have no kernels, so this lookup is a part of its own.
    words = sketch.add("GATHER", Tensor.constant("words", np.full(6, b"word", object)), found)
    text = dump(sketch.model(words), "--dump", stage)
    assert "Part 3 of 3" in text
    assert r"'\x1b[2J\nfound'" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--target avx2", "only to --dump"),
        ("--dump graph --nodes", "cannot be combined"),
        ("--dump asm --target z80", "no target 'z80'.*neon-dot"),
        ("--dump asm --target cortex-m4", "microcontroller"),
    ],
)
def test_mistaken_options_are_refused(dump, arguments, message):
    with pytest.raises(OptionError, match=message):
        dump(convolutions(), *arguments.split())
