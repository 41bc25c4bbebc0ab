"""An application defines a package's custom operators in C."""

from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.api.model import compiled_package
from roundel.deploy.summary import describe
from roundel.ir import DType, Graph, Model, Node, Symbol, Tensor
from roundel.ops import make_node
from tests.deploy.library import ALLOCATE_OUTPUTS, ERROR, NULL
from tests.support.engines import assert_agree, interpret
from tests.support.sketch import Sketch

F32, ROWS = DType.FLOAT32, Symbol("rows").dim


def _custom(code, inputs, outputs, options):
    extras = {"custom_options": options}
    return Node("CUSTOM", tuple(inputs), tuple(outputs), custom_code=code, extras=extras)


def _model():
    """Has built-in operators on both sides of a custom one, and one of constants alone."""
    x, negated, same, result = (Tensor(name, F32, (ROWS, 3)) for name in ("x", "n", "s", "y"))
    wide, scaled = Tensor("wide", F32, (ROWS, 6)), Tensor("scaled", F32, (3,))
    table, ones = Tensor.constant("t", np.int8([1, 2])), Tensor.constant("o", np.ones(3, "f"))
    nodes = (
        make_node("NEG", [x], negated),
        _custom("Scale", [negated, None, table], [same, wide], b"abc"),
        _custom("Other", [ones], [scaled], b"12"),
        make_node("ADD", [same, scaled], result),
    )
    return Model((Graph((x,), (result, wide), nodes),))


@pytest.fixture(scope="module")
def custom(built_once):
    def fill(folder):
        roundel.compile(roundel.Model(_model()), folder / "package", target="host", threads=1)

    return built_once("custom", fill) / "package"


def _register_and_run(api, path, rng):
    api.ok("create_session")
    api.ok("register_custom_op_info", "Other", "scale")
    api.ok("load_model_from_file", path)
    api.ok("set_prepare_config", ALLOCATE_OUTPUTS)
    status, message = api.failure("prepare")
    assert (status, "the custom operator 'Scale' has no function" in message) == (ERROR, True)
    api.ok("register_custom_op_info", "Scale", "scale")
    api.ok("prepare")
    for rows in (5, 1, 40):
        x = rng.integers(-9, 9, (rows, 3)).astype(np.float32)
        result, wide = api.run(x)
        np.testing.assert_array_equal(result, -3 * x + 2)
        np.testing.assert_array_equal(wide, np.resize(-3 * x + 1, (rows, 6)))


def test_functions_get_their_operands_in_each_runs_shapes(sanitized, custom, rng):
    _register_and_run(sanitized, custom, rng)
    noted = {"abc; 0 40 3; none; 6 2; 0 40 3; 0 40 6", "12; 0 3; 0 3"}
    assert sanitized.ok("last_operands").text in noted


def test_operands_where_pointers_have_32_bits(start, compiled, rng):
    with start("cortex-a15") as api:
        _register_and_run(api, compiled(_model(), platform="armv7-linux", target=()), rng)


def test_a_function_between_int8_layers_sees_plain_tensors(sanitized, compiled):
    """Such layers would otherwise pass each other unsigned values, inside a border."""
    s = Sketch()
    before = s.weighted("CONV_2D", s.operand([1, 6, 6, 4]), [8, 3, 3, 4])
    halved = replace(before, name="halved")
    s.nodes.append(_custom("Halve", [before], [halved], b""))
    model, inputs = s.case(s.weighted("CONV_2D", halved, [8, 3, 3, 8]))
    first, _, last = model.main.nodes
    (values,) = interpret(Model((Graph(model.main.inputs, (before,), (first,)),)), inputs)
    expected = interpret(Model((Graph((halved,), last.outputs, (last,)),)), [np.int8(values / 2)])
    sanitized.load(compiled(model))
    sanitized.ok("register_custom_op_info", "Halve", "scale")
    sanitized.ok("set_prepare_config", ALLOCATE_OUTPUTS)
    sanitized.ok("prepare")
    assert_agree(sanitized.run(*inputs), expected)


def test_a_registration_needs_a_code_and_a_function(sanitized):
    sanitized.ok("create_session")
    for words, name in (((None, "scale"), "id"), (("A",), "info"), (("A", None), "eval_function")):
        status, message = sanitized.failure("register_custom_op_info", *words)
        assert (status, message.endswith(f"{name} is null")) == (NULL, True)


def test_python_names_the_operators_and_does_not_run_them(custom):
    assert describe(compiled_package(custom))["custom_operators"] == ["Other", "Scale"]
    with pytest.raises(roundel.UnsupportedError, match="in C can define: 'Other', 'Scale'"):
        roundel.Session(custom)


def test_shapes_that_the_model_does_not_give_are_refused(compiled):
    x, y = Tensor("x", F32, (2,)), Tensor("y", F32, (ROWS,))
    with pytest.raises(roundel.UnsupportedError, match="no input gives the size of axis 0"):
        compiled(Model((Graph((x,), (y,), (_custom("Count", [x], [y], b""),)),)))
    with pytest.raises(roundel.OptionError, match="for other inputs are not known"):
        compiled(_model(), also_shapes="[2,3]")
    with pytest.raises(roundel.UnsupportedError, match="CUSTOM 'Scale'"):
        compiled(_model(), platform="wasm32", target=())
