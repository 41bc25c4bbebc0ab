"""The C library's functions that ONE's wheel lacks or gets wrong, and its messages."""

import json
import os
import resource
import shlex
import shutil

import numpy as np
import pytest

import roundel
from roundel.ir import Symbol
from tests.deploy.library import (
    ALLOCATE_OUTPUTS,
    CHANNELS_FIRST,
    ERROR,
    INVALID_STATE,
    OK,
    OUT_OF_MEMORY,
    SHORT_OUTPUT,
    TRACE,
    TYPES,
)
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch

MODEL, (X,) = small_classifier()


def test_floats_and_channels_first_show_in_the_descriptions(api, package, classifier, rng):
    api.load(package)
    api.ok("set_prepare_config", ALLOCATE_OUTPUTS)
    api.ok("set_input_type", 0, TYPES["float32"])
    api.ok("set_output_type", 0, TYPES["float32"])
    api.ok("set_input_layout", 0, CHANNELS_FIRST)
    assert api.call("set_input_type", 0, TYPES["int32"]).status == ERROR
    api.ok("prepare")
    assert api.ok("input_tensorinfo", 0).numbers == [TYPES["float32"], -1, 3, 9, 7]
    x = rng.normal(0, 4, (2, 9, 7, 3)).astype(np.float32)
    x.flat[:3] = np.nan, np.inf, -np.inf
    expected = roundel.Session(classifier, engine="reference", float_io=True).run(x)
    assert_agree(api.run(x.transpose(0, 3, 1, 2)), expected, tolerance=0)
    assert_agree(roundel.Session(package, float_io=True).run(x), expected, tolerance=0)
    scale, zero_point = api.ok("input_quantization", 0).text.split()
    tensor = MODEL.main.inputs[0]
    assert (np.float32(scale), int(zero_point)) == (tensor.scale, tensor.zero_point)


def test_layouts_that_are_set_after_prepare(api, compiled):
    """onert's wheel has this order of calls, but leaves part of its output unwritten."""
    s = Sketch(dtype=F32)
    model, (x,) = s.case(s.weighted("CONV_2D", s.operand([2, 4, 5, 3]), [6, 3, 3, 3]))
    api.open(compiled(model))
    api.give(0, x.transpose(0, 3, 1, 2))
    api.ok("set_output", 0, TYPES["float32"], 4 * 2 * 6 * 4 * 5)
    api.ok("set_input_layout", 0, CHANNELS_FIRST)
    api.ok("set_output_layout", 0, CHANNELS_FIRST)
    api.ok("run")
    output = api.buffer(0, np.float32).reshape(2, 6, 4, 5)
    assert_agree([output.transpose(0, 2, 3, 1)], interpret(model, [x]))


def test_a_short_output_is_refused_before_anything_is_written(api, package):
    api.open(package)
    api.set_inputs(X)
    assert api.ok("output_tensorinfo", 0).numbers == [TYPES["int8"], 1, 10]
    api.ok("set_output", 0, TYPES["int8"], 9)
    expected = "output 'scores' needs 10 bytes of int8, but its buffer has 9"
    assert api.failure("run") == api.failure("run_async") == (SHORT_OUTPUT, expected)
    assert not api.buffer(0, np.int8).any()
    assert api.call("get_last_error_message", 7) == (SHORT_OUTPUT, "output")


def test_an_output_may_lie_over_an_input(api, compiled):
    s = Sketch(dtype=F32)
    model, (x,) = s.case(s.add("REVERSE_V2", s.operand([500]), np.int32([0])))
    api.open(compiled(model))
    api.set_inputs(x)
    api.ok("write_over_input", TYPES["float32"])
    api.ok("run")
    assert_agree(api.outputs(), [x[::-1]])


def test_an_asynchronous_run(api, package):
    api.open(package, threads=2)
    api.set_inputs(X)
    api.ok("run_async")
    expected = INVALID_STATE, "nnfw_set_input_tensorinfo can be called only after nnfw_await"
    assert api.failure("set_input_tensorinfo", 0, 2, 9, 7, 3) == expected
    api.ok("await")
    assert_agree(api.outputs(), interpret(MODEL, [X]))
    api.ok("run_async")
    api.ok("close_session")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (None, "has a dynamic axis; give its size with nnfw_set_input_tensorinfo"),
        ((1, 8, 7, 3), "shape [1, 8, 7, 3]: it takes "),
        ((2**31 - 1, 9, 7, 3), "to stay within 4 GiB"),
        ((2**31 - 1,) * 4, "they are too large"),
    ],
)
def test_shapes_that_are_refused_leave_the_session_usable(api, package, shape, message):
    api.open(package)
    if shape:
        api.ok("set_input_tensorinfo", 0, *shape)
    status, text = api.failure("run")
    assert status == ERROR
    assert message in text
    assert_agree(api.run(X), interpret(MODEL, [X]))


def test_running_out_of_memory_is_a_status(api, compiled):
    s = Sketch(dtype=F32)
    x = s.operand([Symbol("rows").dim, 1])
    wide = s.add("SOFTMAX", s.add("MUL", x, np.arange(1024, dtype=np.float32)), beta=1.0)
    api.open(compiled(s.model(s.add("REDUCE_MAX", wide, np.int32([0])))))
    resource.prlimit(api.process_id, resource.RLIMIT_AS, (200 << 20, 200 << 20))
    api.set_inputs(np.ones((100_000, 1), np.float32))
    assert api.failure("run") == (OUT_OF_MEMORY, "the model needs more memory than is free")
    assert api.run(np.zeros((2, 1), np.float32))[0].tolist() == [1 / 1024] * 1024


def test_a_trace_is_whole_after_each_run(api, compiled, tmp_path):
    s = Sketch(dtype=F32)
    name = 'say "\\é'
    model, inputs = s.case(s.add("NEG", s.operand([3]), name=name))
    api.open(compiled(model))
    api.run(*inputs)
    assert not (tmp_path / "trace.chrome.json").exists()
    api.ok("set_execute_config", TRACE)
    for runs in (1, 2):
        api.run(*inputs)
        _, *events = json.loads((tmp_path / "trace.chrome.json").read_text())["traceEvents"]
        assert [event["name"].endswith(repr(name)) for event in events] == [True] * runs
        assert all(event["ts"] > 0 and event["dur"] >= 0 for event in events)


def test_the_environment_configures_a_session(start, package, tmp_path):
    with start(NUM_THREADS="3", TRACING_MODE="1", WORKSPACE_DIR="missing") as api:
        api.load(package)
        assert api.ok("get_config", "NUM_THREADS", 8).text == "3"
        api.ok("prepare")
        api.set_inputs(X)
        api.ok("set_output", 0, TYPES["int8"], 10)
        assert "cannot write missing/trace.chrome.json" in api.failure("run").text


def test_what_needs_a_compiler_or_a_gpu_says_so(api, package):
    api.load(package)
    assert "needs a compiler on the device" in api.failure("quantize").text
    assert "no GPU" in api.failure("set_backends_per_operation", "0=cpu;1=acl_cl").text
    api.ok("set_available_backends", "acl_cl")
    assert "no GPU" in api.failure("prepare").text
    api.ok("set_available_backends", "acl_cl;cpu")
    api.ok("prepare")


@pytest.fixture
def copy(classifier, package, tmp_path):
    """A copy of the model with a name that a shell would misread, and its package."""
    path = tmp_path / "it's $m.circle"
    shutil.copy(classifier, path)
    shutil.copytree(package, f"{path}.nnpkg")
    return path


def test_a_model_loads_only_the_package_that_came_from_it(api, copy):
    api.open(copy)
    assert_agree(api.run(X), interpret(MODEL, [X]))
    content = bytearray(copy.read_bytes())
    content[len(content) // 2] ^= 0x80
    copy.write_bytes(content)
    api.ok("close_session")
    api.ok("create_session")
    for problem in ("is not the file that the package beside it came from", "is not compiled"):
        status, text = api.failure("load_model_from_file", copy)
        assert (status, problem in text) == (ERROR, True)
        assert shlex.split(text.partition("; run: ")[2])[:3] == ["roundel", "compile", str(copy)]
        shutil.rmtree(f"{copy}.nnpkg", ignore_errors=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_package_that_another_user_put_beside_a_model_is_not_trusted(api, copy):
    os.chown(f"{copy}.nnpkg/model.roundel", 12345, 12345)
    api.ok("create_session")
    assert "belongs to another user" in api.failure("load_model_from_file", copy).text
    assert api.call("load_model_from_file", f"{copy}.nnpkg/").status == OK
