"""No command takes a dynamic axis as 1, unless it is a batch."""

import shlex

import numpy as np
import pytest

import roundel
from roundel.compiler.program import Port
from roundel.errors import InputError, OptionError
from roundel.evaluation.page.content import page_content
from roundel.evaluation.verified_optimization import _random_samples
from roundel.ir import DType, Symbol
from roundel.ops.core.builder import GraphBuilder
from roundel.runtime.input_shapes import input_shapes_flag, with_default_sizes, with_given_shapes
from tests.support.models.onnx_models import write_onnx

GRAPH = """
g (float[batch, length, 4] x, float[batch, length, 3] mask) => (float[batch, length, 3] y) {
    product = MatMul(x, w)
    y = Mul(product, mask)
}"""
SHAPES = "--input-shapes x=[2,5,4]"


@pytest.fixture
def text_model(cli, tmp_path):
    write_onnx(tmp_path / "text.onnx", GRAPH, w=np.arange(12, dtype=np.float32).reshape(4, 3))
    return tmp_path / "text.onnx"


def sample(length):
    return {"x": np.ones((1, length, 4), "f4"), "mask": np.ones((1, length, 3), "f4")}


def port(*dims, name="x"):
    return Port(
        name, DType.FLOAT32, tuple(Symbol(d).dim if isinstance(d, str) else d for d in dims)
    )


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (("n", 3, "h", "w"), "[1, 3, h, w]"),
        (("seq", "batch_size", 8), "[seq, 1, 8]"),
        (("sequence_length", 8), "[sequence_length, 8]"),
        (("n", "n"), "[n, n]"),
        (("n",), "[n]"),
        (("batch",), "[1]"),
        ((1, "n", 3), "[1, n, 3]"),
        ((1, Symbol("stated", 40).dim), "[1, 40]"),
    ],
)
def test_only_batches_and_stated_sizes_have_defaults(dims, expected):
    assert str(with_default_sizes([port(*dims)])[0]).endswith(expected)


def test_a_given_size_carries_over_unless_the_other_input_has_its_own():
    ports = [port("b", "n"), port("b", "n", name="y")]
    assert [p.shape for p in with_given_shapes(ports, "x=[2,5]")] == [(2, 5), (2, 5)]
    assert [p.shape for p in with_given_shapes(ports, "[2,5],[-1,7]")] == [(2, 5), (2, 7)]


def test_the_suggested_flag_keeps_a_name_as_text():
    flag = input_shapes_flag([port(1, "n", name='a"$(b)')])
    assert flag.endswith("'")
    assert shlex.split(flag) == ["--input-shapes", 'a"$(b)=[1,?]']


@pytest.mark.parametrize(
    "line",
    [
        "bench text.onnx",
        "export text.onnx -o out",
        "export text.onnx -o out --train --loss mse",
        "inspect text.onnx --dump memory",
        "run text.onnx --random 1",
        "diff text.onnx text.onnx --random 1",
        "quantize text.onnx -o out.tflite --to int8 --random 1",
    ],
)
def test_a_length_must_be_given(cli, text_model, line):
    refused = cli(line)
    assert refused.status != 0
    assert "input 'x' float32[1, length, 4] needs a size for its dynamic axis 1" in refused.err
    assert '--input-shapes "x=[1,?,4]"' in refused.err
    assert not list(text_model.parent.glob("out*"))
    accepted = cli(f"{line} --input-shapes x=[1,5,4]")
    assert accepted.status == 0, accepted.err


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("x=[1,5,3]", "cannot have the shape [1, 5, 3]"),
        ("x=[5,4]", "cannot have the shape [5, 4]"),
        ("z=[1,5,4]", "no input named 'z'"),
        ("x=[1,?,4]", "cannot read the shapes"),
        ("x=[99999999,99999999,4]", "too large"),
        ("[1,5,4],[1,6,3]", "shape"),
    ],
)
@pytest.mark.parametrize("command", ["bench", "inspect", "export -o out"])
def test_wrong_shapes_are_refused(cli, text_model, command, shapes, message):
    outcome = cli(f"{command} text.onnx --input-shapes {shapes}")
    assert outcome.status != 0
    assert message in outcome.err


def test_bench_shows_the_shapes_that_it_used(cli, text_model):
    bench = "bench text.onnx --seconds 0.01"
    assert "'x' float32[2, 5, 4], 'mask' float32[2, 5, 3]" in cli(f"{bench} {SHAPES}").out
    np.savez("real.npz", **sample(6))
    assert cli(f"{bench} -i real.npz --json").json["inputs"] == [
        {"name": "x", "shape": [1, 6, 4]},
        {"name": "mask", "shape": [1, 6, 3]},
    ]


def test_bench_shows_a_size_that_the_file_states(cli):
    builder = GraphBuilder()
    x = builder.input(DType.FLOAT32, [Symbol("b").dim, Symbol("n", 9).dim], name="x")
    roundel.Model(builder.model(builder.add("RELU", x))).save("stated.tflite")
    assert "'x' float32[1, 9]" in cli("bench stated.tflite --seconds 0.01").out


def test_inspect_counts_in_symbols_until_it_has_sizes(cli, text_model):
    report = cli("inspect text.onnx --json").json
    assert (report["macs"], report["macs_formula"]) == (None, "length*12")
    assert report["input_shapes"] == [[1, "length", 4], [1, "length", 3]]
    assert '--input-shapes "x=[1,?,4]"' in cli("inspect text.onnx").out
    assert page_content(roundel.load(text_model)._ir, "text")["macs"] is None
    report = cli(f"inspect text.onnx {SHAPES} --tensors --json").json
    assert report["macs"] == 2 * 5 * 12
    assert report["outputs"][0]["shape"] == [2, 5, 3]
    assert all(isinstance(dim, int) for tensor in report["tensors"] for dim in tensor["shape"])


def test_export_takes_shapes_from_the_option_or_the_data(text_model, tmp_path):
    with pytest.raises(OptionError, match="dynamic axis 1"):
        roundel.export(text_model, tmp_path / "out")
    report = roundel.export(
        text_model, tmp_path / "out", input_shapes={"x": [2, 5, 4]}, verify=True
    )
    assert report["exact"]
    assert report["outputs"][0]["shape"] == [2, 5, 3]
    assert "is fixed at [2, 5, 4]" in report["notes"][0]
    report = roundel.export(text_model, tmp_path / "out", data=[sample(6)])
    assert report["exact"]
    assert report["outputs"][0]["shape"] == [1, 6, 3]
    with pytest.raises(InputError, match="an export is for one shape"):
        roundel.export(text_model, tmp_path / "out", data=[sample(6), sample(7)])


def test_optimizations_are_verified_at_lengths_above_one(text_model):
    samples = _random_samples(roundel.load(text_model)._ir, None)
    assert [x.shape[1] for x, _ in samples] == [32, 7, 64]
