"""Schemes from options, and from ONE's JSON file of layers."""

import json

import pytest

from roundel.errors import RoundelError
from roundel.ir import DType
from roundel.quantization.mixed_precision.configuration import configuration_of
from roundel.quantization.mixed_precision.precisions import Precision, named_layers
from roundel.quantization.scheme import LayerOverride, Scheme
from tests.support.sketch import F32, Sketch

TEXT = """{
  "default_quantization_dtype": "uint8", "default_granularity": "channel",
  "layers": [
    {"name": "First", "dtype": "int16", "granularity": "channel"},
    {"names": ["a", "b"], "dtype": "float32", "alternate": {"v2": ["second"], "v3": ["c"]}}
  ]
}"""


@pytest.fixture(scope="module")
def model():
    s = Sketch(dtype=F32)
    return s.model(s.add("ABS", s.add("RELU", s.operand([2]), name="First"), name="second"))


def from_file(tmp_path, content, **options):
    (tmp_path / "layers.json").write_bytes(content)
    return Scheme.of(config=tmp_path / "layers.json", **options)


def test_the_file_gives_the_defaults_and_options_overrule_it(tmp_path, model):
    scheme = from_file(tmp_path, TEXT.encode())
    assert (scheme.to, scheme.granularity) == ("uint8", "channel")
    assert list(named_layers(model, scheme).values()) == [Precision(DType.INT16), Precision(F32)]
    assert from_file(tmp_path, TEXT.encode(), to=" INT8").to == "int8"
    assert Scheme.of("uint8").granularity == "layer"
    again = Scheme.of(config=json.loads(json.dumps(configuration_of(scheme))))
    assert named_layers(model, again) == named_layers(model, scheme)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace("dtype", "DType")
        .replace("int16", "INT16")
        .replace("layers", "Layers")
        .encode(),
    ],
)
def test_the_file_as_users_save_it(tmp_path, content):
    assert from_file(tmp_path, content) == from_file(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"layers"', '"layer"', "no key 'layer'; did you mean 'layers'"),
        ('"granularity"', '"granulariy"', "entry 1 of `layers`: .*did you mean 'granularity'"),
        ("int16", "int61", "did you mean 'int16'"),
        ('"dtype": "int16",', "", "has no `dtype`"),
        ('"name": "First",', "", "neither `name` nor `names`"),
        ('"First"', "7", "names in quotes"),
        ('"int16", "granularity": "channel"', '"int16", "granularity": "layer"', "use `channel`"),
        ('"name": "First"', '"name": "First", "Name": "other"', "gives 'name' twice"),
        ("]\n}", ",]}", "not valid JSON: .* line 6"),
        (TEXT, "[" * 100_000, "not valid JSON"),
        (TEXT, "[]", "should be an object"),
        ("First", "first", "layer 'first', which the model lacks; did you mean 'First'"),
        ("First", "input0", "not an input or a constant"),
        ('["c"]', '["First"]', "2 of its alternates fit"),
        ("First", "second", "two different settings"),
    ],
    ids=range(15),
)
def test_a_fault_in_the_file_is_named(tmp_path, model, old, new, message):
    with pytest.raises(RoundelError, match=message):
        named_layers(model, from_file(tmp_path, TEXT.replace(old, new).encode()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scheme.of("int4"), "none of int8, uint8, int16, w4a8, w8a16, w8, w4"),
        (lambda: Scheme.of(granularity="chanel"), "did you mean 'channel'"),
        (lambda: Scheme.of("int16", granularity="layer"), "use `channel`"),
        (lambda: Scheme.of(input_type="float"), "did you mean 'float32'"),
        (lambda: Scheme.of("w8", output_type="int8"), "stay float"),
        (lambda: Scheme("w8", layers=(LayerOverride(("a",), DType.UINT8),)), "signed weights"),
        (lambda: Scheme.of(config=3), "path of a configuration"),
        (lambda: Scheme.of(config="no such file.json"), "cannot read"),
    ],
)
def test_a_wrong_option_is_named(make, message):
    with pytest.raises(RoundelError, match=message):
        make()
