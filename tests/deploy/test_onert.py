"""One binary gets the same answers from ONE's library as from Roundel's."""

import re
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.deploy.sdk import SHARED
from roundel.ir import DType, Symbol
from tests.deploy.library import ALLOCATE_OUTPUTS, TYPES, checked
from tests.support.engines import assert_agree
from tests.support.sketch import F32, Sketch
from tests.support.tools import package, program

#: These are tried in every state. Calls that crash onert in some state are in `_session`.
_ANYWHERE = [
    *(["input_size"], ["output_size"], ["input_size", None], ["output_size", None]),
    *(["input_tensorinfo", 0], ["input_tensorinfo", 1], ["input_tensorinfo", 0, None]),
    *(["output_tensorinfo", 0], ["output_tensorinfo", 7], ["output_tensorinfo", 0, None]),
    *(["set_input_tensorinfo", 0, None], ["set_input_tensorinfo", 0, 1, -4, 5, 3]),
    *(["set_input_tensorinfo", 0, 1, 0, 5, 3], ["set_input_tensorinfo", 0, *[1] * 7]),
    *(["set_input", 0, 0, 4, None], ["set_output", 0, 0, 4, None]),
    *(["set_input", 5, 0, 4], ["set_output", 5, 0, 4], ["await"]),
    *(["set_workspace", "."], ["set_workspace", None], ["load_model_from_file", None]),
    *(["load_model_from_file", "missing.circle"], ["load_model_from_file", "."]),
    *(["set_available_backends", None], ["set_available_backends", "x" * 40]),
    *(["set_available_backends", "cpu"], ["get_config", "BACKENDS", 16]),
    *(["set_backends_per_operation", None], ["set_backends_per_operation", "0=cpu"]),
    *(["set_config", "EXECUTOR", "Linear"], ["set_config", "COLOUR", "1"]),
    *(["set_config", None, "1"], ["get_config", "COLOUR", 16]),
    *(["set_prepare_config", 9], ["reset_prepare_config"]),
    *(["set_execute_config", 9], ["reset_execute_config"], ["get_output", 0, 1, "output"]),
    *(["query_info_u32", 0], ["query_info_u32", 5], ["query_info_u32", 0, None]),
    *(["apply_tensorinfo"], ["set_op_backend", "CONV_2D", "cpu"]),
]


@pytest.fixture
def onert_folder():
    return Path(package("onert").__file__).with_name("native")


@pytest.fixture
def both(start, onert_folder, tmp_path):
    """Returns a function that gives what a scenario returns with each library."""
    (tmp_path / SHARED).symlink_to(onert_folder / "libonert.so")

    def run(scenario):
        with start(libraries=f"{tmp_path}:{onert_folder}:{onert_folder / 'nnfw'}") as theirs:
            expected = scenario(theirs)
        with start() as ours:
            return scenario(ours), expected

    return run


def _convolution(folder, dtype=F32, batch=1):
    s = Sketch(dtype=dtype)
    x = s.input(dtype, [batch, 4, 5, 3], s.quantization(), name="image")
    y = s.weighted("CONV_2D", x, [2, 3, 3, 3], per_channel=False, name="features")
    roundel.Model(s.model(y)).save(folder / "model.circle")
    roundel.compile(folder / "model.circle", target="host", threads=1)
    return s


def _session(x):
    """Yields the calls of a session's life, with wrong ones in each of its states."""
    too_early = [["run"], ["run_async"], ["set_input", 0, 0, 4], ["set_output", 0, 0, 4]]
    yield from [["prepare"], *too_early, *_ANYWHERE, ["create_session", None], ["close_session"]]
    yield from [["create_session"], ["prepare"], *too_early, *_ANYWHERE]
    yield from [["load_model_from_file", "model.circle"]] * 2
    yield from [*too_early, *_ANYWHERE, ["get_config", "BACKENDS", 2]]
    for side, name in (("input", "image"), ("output", "features")):
        yield from ([f"{side}_tensorindex", wanted] for wanted in (name, "other", None))
    yield from [["prepare"], ["prepare"], *_ANYWHERE, ["run"]]
    yield from [["set_input", 0, 0, x.nbytes - 1], ["run"], ["set_input", 0, 0, x.nbytes, "x"]]
    yield from [["run"], ["set_output", 0, 0, 160], ["run"], *_ANYWHERE]
    yield from [["set_input_layout", 3, 1], ["set_input_layout", 0, 7], ["set_output_layout", 0, 1]]
    yield from [["set_output", 0, 0, 160], ["run_async"], *too_early, ["prepare"], ["input_size"]]
    yield from [["await"], ["await"], ["run"], ["close_session"]]


def test_right_and_wrong_orders_of_calls(both, tmp_path):
    x = _convolution(tmp_path).random(F32, [1, 4, 5, 3])
    x.tofile(tmp_path / "x")

    def scenario(api):
        return [(call, api.call(*call)) for call in _session(x)], api.buffer(0, np.float32)

    (ours, our_output), (theirs, their_output) = both(scenario)
    assert [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]] == []
    assert {answer.status for _, answer in ours} == {0, 1, 2, 3, 6}
    assert their_output.any()
    assert_agree([our_output], [their_output])


def test_resizing_after_prepare(both, tmp_path):
    s = _convolution(tmp_path, batch=Symbol("batch").dim)
    x = s.random(F32, [3, 4, 5, 3])

    def scenario(api):
        api.load("model.circle")
        answers = [api.call("prepare"), api.call("input_tensorinfo", 0), api.give(0, x)]
        answers += [api.call("set_output", 0, 0, 160), api.call("run")]
        answers += [api.call("set_input_tensorinfo", 0, *x.shape), api.call("run")]
        answers += [api.call("set_output", 0, 0, 480), api.call("run")]
        return [*answers, api.call("output_tensorinfo", 0)], api.buffer(0, np.float32)

    (ours, our_output), (theirs, their_output) = both(scenario)
    assert ours == theirs
    assert [answer.status for answer in ours] == [0, 0, 0, 0, 1, 0, 5, 0, 0, 0]
    assert_agree([our_output], [their_output])


def test_a_quantized_model_on_integers_and_on_floats(both, tmp_path):
    s = _convolution(tmp_path, DType.UINT8)
    stored, real = s.random(DType.UINT8, [1, 4, 5, 3]), s.random(F32, [1, 4, 5, 3])

    def scenario(api):
        api.load("model.circle")
        api.ok("set_prepare_config", ALLOCATE_OUTPUTS)
        api.ok("prepare")
        integers = api.run(stored)
        api.load("model.circle")
        api.ok("prepare")
        api.give(0, real)
        api.ok("set_output", 0, TYPES["float32"], 160)
        api.ok("run")
        return [*integers, api.buffer(0, np.float32)]

    assert_agree(*both(scenario))


def test_a_backend_that_is_missing_fails_at_prepare(both, tmp_path):
    _convolution(tmp_path)

    def scenario(api):
        api.load("model.circle")
        return [api.call("set_available_backends", "acl_cl").status, api.call("prepare").status]

    assert both(scenario) == ([0, 1], [0, 1])


def test_every_function_of_onert_is_exported_and_nothing_private(host_library, onert_folder):
    def exported(path):
        return set(re.findall(r" T (\S+)", checked([program("nm"), "-D", path])))

    ours, public = exported(host_library / SHARED), re.compile(r"(_Z\d+)?nnfw_")
    theirs = set(filter(public.match, exported(onert_folder / "libonert.so")))
    assert len(theirs) > 50
    assert theirs <= ours
    assert all(map(public.match, ours))
