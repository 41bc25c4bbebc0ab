"""Runs ONE's own cases for its passes, and real models through the default pipeline."""

import json
import re
import warnings

import numpy as np
import pytest

import roundel
from roundel.formats.source import ModelFile
from roundel.passes.pipeline import NHWC_INTERFACE, choose
from roundel.runtime.session import Session
from tests.support.engines import assert_agree, interpret, litert_reference
from tests.support.optimizing import operators, optimized
from tests.support.recipes import CANNOT_RUN, inputs_for
from tests.support.rules import assert_rules_hold
from tests.support.stored_outputs import EXPORTED, stored_sets

SHARES = 4


@pytest.fixture(scope="module")
def effects(corpus):
    """ONE's marks for each of its passes: N changes results, and I the interface."""
    table = (corpus.parent / "reference" / "passes.md").read_text()
    rows = re.findall(r"^\| ([a-z0-9_]+) \|.*\| ([rNI ]*)\|$", table, re.M)
    assert len(rows) == 87
    return {name: set(marks.split()) for name, marks in rows}


def test_every_pass_of_ones_is_known(effects):
    for name in effects:
        assert choose([name])


def check_case(path, check, passes, effects):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = ModelFile(path).model
        result = optimized(model, passes)
    if check == "rule" and path.stem.startswith("MaxPoolWithArgmax"):
        # Its rule counts the operators of ONE's own decomposition.
        assert "MaxPoolWithArgmax" not in operators(result)
    elif check == "rule":
        assert_rules_hold(path.with_suffix(".rule"), result)
    if path.stem not in CANNOT_RUN and not any(effects[name] & {"N", "I"} for name in passes):
        inputs = inputs_for(model, Session(model, engine="reference").inputs)
        assert_agree(interpret(result, inputs), interpret(model, inputs))


@pytest.mark.parametrize("share", range(SHARES))
def test_ones_cases(corpus, effects, share):
    cases = json.loads((corpus / "recipes" / "optimize.json").read_text())
    failures = []
    for name in sorted(cases)[share::SHARES]:
        (path,) = corpus.glob(f"recipes/*/{name}.recipe")
        for case in cases[name]:
            try:
                check_case(path, case["check"], case["passes"], effects)
            except (AssertionError, roundel.RoundelError) as error:
                failures.append(f"{name} {case['passes']}: {' '.join(str(error).split()):.200}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("share", range(SHARES))
def test_the_default_pipeline_keeps_every_recipes_results(corpus, share):
    cases = json.loads((corpus / "recipes" / "optimize.json").read_text())
    for name in sorted(cases.keys() - CANNOT_RUN)[share::SHARES]:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = roundel.load(*corpus.glob(f"recipes/*/{name}.recipe"))
        roundel.optimize(model, verify=[inputs_for(model._ir, model.inputs)])


@pytest.mark.parametrize("suffix", [".circle", ".onnx"])
@pytest.mark.parametrize("name", EXPORTED.split())
def test_exported_models_match_after(corpus, name, suffix, tmp_path):
    path = corpus / "exported" / f"{name}{suffix}"
    model = roundel.load(path)
    better = roundel.optimize(model)
    assert [(p.name, p.dtype) for p in (*better.inputs, *better.outputs)] == [
        (p.name, p.dtype) for p in (*model.inputs, *model.outputs)
    ]
    better.save(tmp_path / "better.tflite")
    sessions = [roundel.Session(better), roundel.Session(better, engine="reference")]
    for inputs, outputs in stored_sets(path):
        for session in sessions:
            assert_agree(session.run(*inputs), outputs)
        assert_agree(litert_reference((tmp_path / "better.tflite").read_bytes(), inputs), outputs)


@pytest.mark.parametrize("suffix", [".circle", ".onnx"])
@pytest.mark.parametrize("name", ["resnet_like", "mobilenet_like"])
def test_convolutional_networks_lose_their_transposes_and_batch_norms(corpus, name, suffix):
    path = corpus / "exported" / f"{name}{suffix}"
    model = ModelFile(path).model
    kept, nhwc = optimized(model), optimized(model, ["default", *NHWC_INTERFACE])
    assert (operators(kept)["TRANSPOSE"] <= 1, operators(nhwc)["TRANSPOSE"]) == (True, 0)
    for node in (*kept.main.nodes, *nhwc.main.nodes):
        assert node.op not in ("MUL", "ADD") or all(t.data is None for t in node.operands), node
    ((x,), outputs), *_ = stored_sets(path)
    assert_agree(interpret(nhwc, [np.ascontiguousarray(x.transpose(0, 2, 3, 1))]), outputs)
