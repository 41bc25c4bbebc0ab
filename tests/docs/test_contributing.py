"""CONTRIBUTING.md is true: its samples run, and a new declaration reaches every tool."""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import roundel
from roundel.formats.flatbuffer import schema
from roundel.kernels.lowering import RULES
from roundel.lang.targets import TARGETS
from roundel.ops import OPERATORS
from roundel.ops.control.custom_call import CallCustom
from roundel.ops.control.dimensions import ReadDims
from roundel.ops.core.registry import operator
from roundel.ops.math.unary import UnaryFunction
from roundel.passes.engine.registry import REWRITES
from roundel.runtime.host import available_targets
from tests.support import engines
from tests.support.sketch import F32, Sketch

ROOT = Path(__file__).parents[2]
_SAMPLE = re.compile(r"```python\n# (\S+)\n(.*?)```", re.S)
SAMPLES = dict(_SAMPLE.findall((ROOT / "CONTRIBUTING.md").read_text("utf-8")))
THE_OPERATOR = (
    "src/roundel/ops/tensor/dilate.py",
    "src/roundel/kernels/lowering/tensor/dilate.py",
    "tests/ops/test_dilate.py",
)
THE_PASS = "src/roundel/passes/rules/negations.py", "tests/test_negations.py"
THE_TARGET = "src/roundel/lang/targets/sse.py", "tests/test_sse.py"


def executed(path):
    names = {}
    exec(compile(SAMPLES[path], path, "exec"), names)
    return names


def run_tests_of(path, **fixtures):
    tests = [value for name, value in executed(path).items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test(**{name: fixtures[name] for name in inspect.signature(test).parameters})


def test_the_other_samples_are_excerpts():
    excerpts = SAMPLES.keys() - {*THE_OPERATOR, *THE_PASS, *THE_TARGET}
    assert excerpts
    for path in excerpts:
        assert SAMPLES[path] in (ROOT / path).read_text("utf-8"), path


def test_the_operator(monkeypatch, tmp_path):
    declaration, lowering, tests = THE_OPERATOR
    module = ModuleType("roundel.ops.tensor.dilate")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        vars(module).update(executed(declaration))
        executed(lowering)
        run_tests_of(tests, tmp_path=tmp_path)
    finally:
        OPERATORS.pop("DILATE", None)
        RULES.pop("DILATE", None)


def test_the_pass():
    before = list(REWRITES)
    try:
        executed(THE_PASS[0])
        run_tests_of(THE_PASS[1])
    finally:
        REWRITES[:] = before


def test_the_target(monkeypatch):
    # This makes monkeypatch remove the entry that the sample registers.
    monkeypatch.setitem(TARGETS, "sse4", TARGETS["portable"])
    executed(THE_TARGET[0])
    monkeypatch.setattr(
        engines, "HOST_TARGETS", [target.isa.name for target in available_targets()]
    )
    run_tests_of(THE_TARGET[1])


@pytest.fixture
def cube_roots():
    """A model with an operator that has only a declaration."""

    @operator("STABLEHLO_CBRT")
    class CubeRoot(UnaryFunction):
        exact = np.cbrt

    s = Sketch(dtype=F32)
    x = s.weighted("FULLY_CONNECTED", s.operand([1, 4]), [3, 4])
    yield s.case(s.add(CubeRoot.name, x))
    del OPERATORS[CubeRoot.name]


def test_a_declaration_alone_is_saved_loaded_and_run(cube_roots, tmp_path):
    model, inputs = cube_roots
    for suffix in ("circle", "recipe"):
        roundel.Model(model).save(path := tmp_path / f"model.{suffix}")
        outputs = roundel.Session(roundel.optimize(roundel.load(path))).run(*inputs)
        engines.assert_agree(outputs, engines.interpret(model, inputs))


def test_a_declaration_alone_is_left_or_refused_by_name(cube_roots, tmp_path):
    with pytest.raises(roundel.RoundelError, match="LiteRT lacks STABLEHLO_CBRT"):
        roundel.Model(cube_roots.model).save(tmp_path / "model.tflite")
    model, (x,) = roundel.Model(cube_roots.model), cube_roots.inputs
    quantized = roundel.quantize(model, [[x], [-x]], to="int8")
    (root,) = (node for node in quantized._ir.main.nodes if node.op == "STABLEHLO_CBRT")
    assert root.outputs[0].dtype is F32
    with pytest.raises(roundel.RoundelError, match="STABLEHLO_CBRT"):
        roundel.export(model, tmp_path)
    with pytest.raises(roundel.RoundelError, match="STABLEHLO_CBRT"):
        roundel.train(model, x, np.zeros((1, 3), np.float32), loss="mse")


def test_each_builtin_declaration_has_the_schemas_names():
    """A misspelt option would silently keep its default."""
    for name, declaration in OPERATORS.items():
        if not name.startswith("CUSTOM ") and declaration not in (ReadDims, CallCustom):
            assert name in schema.enum_codes("BuiltinOperator")
            table = declaration.options_table
            fields = set(schema.field_names(table)) if table else set()
            assert declaration.declared_options.keys() <= fields, name
