"""Mixed precision: by an error budget, by ONE's bisection and by ONE's patterns."""

import numpy as np
import pytest

import roundel
from roundel.api.model import ir_of
from roundel.errors import OptionError
from roundel.quantization.options import QuantizeOptions
from roundel.quantization.pipeline import quantize
from roundel.quantization.scheme import Scheme
from tests.support.quantizing import FRAGILE, fragile, normal, perceptron, random_layers
from tests.support.sketch import F32, Sketch

SAMPLES = normal(32, 8)


def outcome(model=FRAGILE, to="int8", config=None, ends=None, **options):
    scheme = Scheme.of(to, config=config, input_type=ends, output_type=ends)
    return quantize(ir_of(model), SAMPLES, scheme, QuantizeOptions(**options))


def error(found):
    return found.comparison.outputs[0].error


def widened(found):
    return {node.outputs[0].name: str(dtype) for node, dtype in found.layers.items()}


@pytest.mark.parametrize("to", ["int8", "uint8"])
def test_only_the_layers_at_the_weak_tensor_are_widened(to):
    assert error(outcome(to=to)) > 0.08
    found = outcome(to=to, budget=0.04)
    assert error(found) <= 0.04
    assert widened(found) == {"layer2": "int16", "layer3": "int16"}


@pytest.mark.parametrize("name", ["layer2", "layer3"])
def test_neither_of_them_would_do_alone(name):
    assert error(outcome(config={"layers": [{"name": name, "dtype": "int16"}]})) > 0.04


def test_a_budget_that_is_met_already_widens_nothing():
    assert not outcome(budget=0.25).layers


def test_float_serves_where_int16_does_not_or_on_request():
    wanted = {"layer2": "float32", "layer3": "float32"}
    assert widened(outcome(budget=0.04, widen_to="float32")) == wanted
    assert widened(outcome(fragile(4, 4, 2e4, 4), budget=0.04)) == wanted


def test_layers_that_the_configuration_names_keep_their_type():
    config = {"layers": [{"name": "layer0", "dtype": "float32"}]}
    found = widened(outcome(config=config, budget=0.04))
    assert found == {"layer0": "float32", "layer2": "int16", "layer3": "int16"}


def test_four_bit_weights_widen_to_eight():
    exact = np.eye(8), np.full(8, 4.0)
    found = outcome(
        perceptron(exact, *random_layers(8, 8), (np.eye(8), np.zeros(8))), "w4", budget=0.01
    )
    assert widened(found) == {"layer1": "int8"}
    assert error(found) <= 0.01


def test_a_budget_below_the_error_of_the_interface_says_so():
    with pytest.raises(OptionError, match=r"cannot be met.*inputs and outputs a wider type"):
        outcome(budget=1e-4)
    with pytest.warns(UserWarning, match="still float"):
        assert error(outcome(budget=1e-4, ends="float32")) <= 1e-4


@pytest.mark.parametrize(("side", "wide"), [("front", "0123"), ("back", "234"), ("auto", "234")])
def test_bisection_widens_one_end_as_far_as_it_must(side, wide):
    found = widened(outcome(to="uint8", error_ratio=0.5, side=side))
    assert "".join(name[-1] for name in sorted(found)) == wide


def test_patterns_widen_a_variance_and_an_exponent():
    s = Sketch(dtype=F32)
    x, last = s.input(F32, [1, 8]), np.int32([1])
    centred = s.add("SUB", x, s.add("MEAN", x, last, keep_dims=True))
    variance = s.add(
        "MEAN", s.add("MUL", centred, centred, name="v1"), last, keep_dims=True, name="v2"
    )
    root = s.add("RSQRT", s.add("ADD", variance, np.float32([1e-3]), name="v3"), name="v4")
    y = s.add("MUL", centred, root)
    shifted = s.add("SUB", y, s.add("REDUCE_MAX", y, last, keep_dims=True), name="e1")
    power = s.add("EXP", shifted, name="e2")
    model = roundel.Model(s.model(s.add("DIV", power, s.add("SUM", power, last, keep_dims=True))))
    for pattern, names in (("layer_norm", "v1 v2 v3 v4"), ("softmax", "e1 e2")):
        found = outcome(model, "uint8", patterns=(pattern,))
        assert widened(found) == dict.fromkeys(names.split(), "int16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "a number above 0"),
        ({"budget": float("nan")}, "a number above 0"),
        ({"widen_to": "int16"}, "no budget"),
        ({"budget": 0.1, "widen_to": "uint8"}, "none of int16, float32"),
        ({"budget": 0.1, "error_ratio": 0.5}, "not both"),
        ({"error_ratio": 2}, "from 0 to 1"),
        ({"error_ratio": 0.5, "to": "w8"}, "not into w8"),
        ({"side": "front"}, "no error ratio"),
        ({"patterns": "layernorm"}, "did you mean 'layer_norm'"),
        ({"budget": 0.1, "to": "w4", "data": None}, "needs data"),
        ({"compensate": True, "to": "w4", "data": None}, "need data"),
    ],
    ids=range(11),
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        roundel.quantize(FRAGILE, **{"data": SAMPLES} | options)
