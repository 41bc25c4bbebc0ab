"""Each misuse of the C library gives a status and a message, and upsets no sanitizer."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import roundel
from roundel.api.model import compiled_package
from roundel.formats.package import compiled as package_format
from tests.deploy import library
from tests.deploy.library import CHANNELS_FIRST, ERROR, NULL, OK, SHORT_OUTPUT, TYPES
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch

MODEL, (X,) = small_classifier()
INT8 = TYPES["int8"]
#: For each state, the calls that it allows, each with a null pointer.
WITH_NULL = {
    "created": ["load_model_from_file", "set_workspace"],
    "loaded": [
        *("input_size", "output_size", "input_tensorinfo 0", "output_tensorinfo 0"),
        *("input_tensorindex x", "output_tensorindex", "set_input_tensorinfo 0"),
        *("set_available_backends", "set_config NUM_THREADS", "configure_signature"),
        *("train_get_traininfo", "train_set_traininfo"),
    ],
    "training": [
        *("train_input_tensorinfo 0", "train_expected_tensorinfo 0", "train_get_loss 0"),
        *("train_set_input 0 0", "train_set_expected 0 0", "train_export_circle"),
        *("train_export_circleplus", "train_export_checkpoint", "train_import_checkpoint"),
    ],
}


def test_null_pointers(sanitized, trainable):
    api = sanitized
    calls = [call.split() for calls in WITH_NULL.values() for call in calls]
    plain = "prepare", "run", "run_async", "await", "reset_variables", "train_prepare", "quantize"
    for words in (*([*call, "0"] for call in calls if "train_set" not in call[0]), *zip(plain)):
        assert api.call(*words).status == NULL, words
    assert api.call("create_session", None).status == NULL
    steps = ["create_session"], ["load_model_from_file", trainable], ["train_prepare"]
    for step, allowed in zip(steps, WITH_NULL.values(), strict=True):
        api.ok(*step)
        for name, *words in map(str.split, allowed):
            status, message = api.failure(name, *words, None)
            assert status == NULL
            assert re.fullmatch(rf"nnfw_{name}: \w+ is null", message)
    assert "is null, but its length" in api.failure("train_set_output", 0, 0, 8, None).text


def test_short_buffers_and_bad_indices_and_shapes(sanitized, package):
    api = sanitized
    api.open(package, threads=2)
    for index in (1, 2**31, 2**32 - 1):
        for name, *words in map(
            str.split,
            (
                *("input_tensorinfo", "output_tensorinfo", "input_quantization"),
                *("set_input 6 8", "set_output 6 8", "set_input_tensorinfo 1 9 7 3"),
                *("set_input_layout 1", "set_output_layout 1"),
            ),
        ):
            status, message = api.failure(name, index, *words)
            assert (status, f"put {index}, since the model has 1" in message) == (ERROR, True)
    for shape in ((), (9, 7, 3), (1,) * 9, (-1, 9, 7, 3), (1, 0, 7, 3), (-(2**31), 9, 7, 3)):
        assert api.call("set_input_tensorinfo", 0, *shape).status == ERROR
        assert " cannot " in api.message
    for shape in ((1, 8, 7, 3), (2**31 - 1, 9, 7, 3), (2**31 - 1,) * 4):
        api.ok("set_input_tensorinfo", 0, *shape)
        assert "cannot take inputs of shape" in api.failure("run").text
    assert "no layout 7" in api.failure("set_input_layout", 0, 7).text
    assert "is null, but its length" in api.failure("set_input", 0, INT8, 8, None).text
    api.ok("set_input_tensorinfo", 0, *X.shape)
    for layout in (CHANNELS_FIRST, 0):
        api.ok("set_input_layout", 0, layout)
        for dtype, item_bytes in ((TYPES["float32"], 4), (INT8, 1)):
            for short_input, short_output, status in (
                (1, 0, ERROR),
                (0, 1, SHORT_OUTPUT),
                (0, 0, OK),
            ):
                api.ok("set_input", 0, dtype, item_bytes * X.size - short_input)
                api.ok("set_output", 0, dtype, item_bytes * 10 - short_output)
                assert api.call("run").status == status
                assert "but its buffer has" in api.message
    assert_agree(api.run(X), interpret(MODEL, [X]))


def _refusal(api, path):
    """Returns the message of the first call that fails, of all that read parts of a package."""
    api.ok("close_session")
    api.ok("create_session")
    calls = ["load_model_from_file", path], ["train_prepare"], ["train_export_circleplus", "out"]
    for words in calls:
        if status := api.call(*words).status:
            assert status == ERROR
            return api.message
    return ""


@pytest.fixture
def copy(trainable, tmp_path):
    return shutil.copytree(f"{trainable}.nnpkg", tmp_path / "copy") / "model.roundel"


def test_a_truncated_or_damaged_package(start, copy):
    good, file = copy.read_bytes(), compiled_package(copy)
    (one,) = file.index.instruction_sets
    training = file.record(file.index.training, package_format.StoredTraining)
    link = one.programs[-1]
    blobs = file.index.training, one.support, link.program, file.program(link).code
    blobs += training.variables[-1].initial, training.circle_plus[0].content
    places = [0, *(blob.offset + blob.size // 2 for blob in blobs if blob.size)]
    with start("sanitized", ROUNDEL_QUIET="1") as api:
        assert not _refusal(api, copy)
        for size in (*range(50), *range(50, len(good), len(good) // 20), len(good) - 1):
            copy.write_bytes(good[:size])
            assert "the package is damaged" in _refusal(api, copy)
        for at in (*places, *range(len(good) - 32, len(good))):
            copy.write_bytes(good[:at] + bytes([good[at] ^ 0x41]) + good[at + 1 :])
            assert "the package is damaged" in _refusal(api, copy)


def test_records_that_end_early_under_a_right_checksum(start, copy):
    """A package is trusted code, but a writer with a fault must not make the parser overrun."""
    good, file = copy.read_bytes(), compiled_package(copy)
    index, training = file.index, bytes(file.read(file.index.training))

    def with_index(record):
        blob = package_format.Blob(len(good), len(record), package_format.checksum(record))
        copy.write_bytes(good + record + package_format.encode(blob) + good[-8:])
        return _refusal(api, copy)

    with start("sanitized", ROUNDEL_QUIET="1") as api:
        whole = package_format.encode(index)
        assert not with_index(whole)
        for size in range(0, len(whole), 7):
            assert "a record is malformed" in with_index(whole[:size])
        for size in range(1, len(training), 61):
            cut = index.training._replace(
                size=size, checksum=package_format.checksum(training[:size])
            )
            assert "malformed" in with_index(package_format.encode(index._replace(training=cut)))


def test_a_package_for_another_platform(sanitized, compiled):
    s = Sketch(dtype=F32)
    path = compiled(s.model(s.add("NEG", s.operand([2]))), platform="armv7-linux", target=())
    assert "is compiled for armv7-linux, and this is" in _refusal(sanitized, path)


def test_sessions_on_several_threads_do_not_race(package, classifier, trainable, tmp_path):
    main = library.DRIVER.with_name("threads.c")
    library.build_static(tmp_path, "gcc", None, "-fsanitize=thread", "-pthread", main=main)
    command = [tmp_path / "driver", package, trainable]
    # Some kernels spread their mappings too widely for ThreadSanitizer, unless told not to.
    fixed = ["setarch", "--addr-no-randomize"]
    if not subprocess.run([*fixed, "true"], capture_output=True, check=False).returncode:
        command = [*fixed, *command]
    library.checked(command, tmp_path)
    images = (np.arange(600 * X.size) * 37 % 251).astype(np.int8).reshape(-1, 9, 7, 3)
    (expected,) = roundel.Session(classifier, engine="reference").run(images)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "scores", np.int8), expected.ravel())
