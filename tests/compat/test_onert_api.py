"""A program written for onert gives the same on `roundel.compat.onert`."""

import warnings
from importlib import import_module

import numpy as np
import pytest

import roundel
from roundel.compat import onert
from tests.support.tools import package

RECIPE = """
operand { name: "a" type: FLOAT32 shape { dim: 1 dim: 2 dim: 2 dim: 3 }
          shape_signature { dim: -1 dim: 2 dim: 2 dim: 3 } }
operand { name: "b" type: FLOAT32 shape { dim: 3 } }
operand { name: "c" type: FLOAT32 shape { dim: 1 dim: 2 dim: 2 dim: 3 }
          shape_signature { dim: -1 dim: 2 dim: 2 dim: 3 } }
operation { type: "Sub" input: "a" input: "b" output: "c" sub_options { activation: NONE } }
input: "a" input: "b" output: "c"
"""
A = np.arange(48, dtype=np.float32).reshape(4, 2, 2, 3)
B = np.float32([1, 2, 4])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "sub.recipe").write_text(RECIPE)
    roundel.load(tmp_path / "sub.recipe").save(tmp_path / "sub.circle")
    return str(tmp_path / "sub.circle")


def program(onert, path):
    """Yields all that it sees."""
    native = import_module(f"{onert.__name__}.native.libnnfw_api_pybind")

    def described(infos):
        return [(info.dtype, info.rank, info.dims) for info in infos]

    def failure(call, *arguments):
        with pytest.raises((native.exception.OnertError, ValueError)) as caught:
            call(*arguments)
        return caught.type.__name__

    def shown(arrays):
        return [(array.dtype, array.flags.writeable, array.tolist()) for array in arrays]

    yield failure(onert.infer.session, f"{path}.missing.circle")
    yield failure(onert.infer.session(path, "nothing").prepare)

    session = onert.infer.session(path, backends="cpu;ruy")
    yield described(session.get_inputs_tensorinfo()), described(session.get_outputs_tensorinfo())
    yield failure(session.infer, [A])
    for inputs in [A[:2], B], [A.astype(np.int64), B.tolist()], [A[:1], B[:1]]:
        outputs, times = session.infer(inputs, measure=True)
        yield shown(outputs), sorted(times), shown(session.inputs), session.outputs is outputs
        yield described(session.get_inputs_tensorinfo())

    session = onert.infer.session(path)
    yield session.input_size(), session.output_size(), hasattr(session, "nothing")
    yield failure(session.run), failure(session.set_input, 0, A)
    yield failure(session.input_tensorinfo, 2)
    info = session.input_tensorinfo(0)
    info.dims = [4, 2, 2, 3]
    session.set_input_tensorinfo(0, info)
    session.set_prepare_config(native.prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()
    yield described([session.output_tensorinfo(0)])
    yield failure(session.prepare), failure(session.get_output, 0)
    refilled = A.ravel().copy()
    session.set_input(0, refilled)
    session.set_input(1, B)
    session.run()
    yield shown([session.get_output(0)])
    refilled += 1
    session.run_async()
    session.wait()
    yield shown([session.get_output(0)])
    yield failure(session.set_input_layout, 0, "sideways")


def test_one_program_sees_the_same_in_both(path):
    assert list(program(onert, path)) == list(program(package("onert"), path))


def test_a_static_axis_takes_another_size_with_a_warning(path):
    session = onert.infer.session(path)
    with pytest.warns(UserWarning, match="input 1 has the shape"):
        np.testing.assert_array_equal(session.infer([A, B[:1]])[0], A - 1)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(session.infer([A, B])[0], A - B)
    assert session.get_outputs_tensorinfo()[0].dims == [4, 2, 2, 3]


def test_channels_may_come_first(path):
    session = onert.infer.session(path)
    session.prepare()
    session.set_inputs(2, [A])
    session.set_input_layout(0, "NCHW")
    session.set_input(0, A.transpose(0, 3, 1, 2))
    session.run()
    np.testing.assert_array_equal(session.get_output(0), A)


def test_an_error_gives_its_cause(path):
    session = onert.infer.session(path)
    session.prepare()
    with pytest.raises(onert.OnertError, match=r"'a'.* is not set"):
        session.run()
    session.set_inputs(2, [A, B])
    session.set_input(1, B[:2])
    with pytest.raises(roundel.RoundelError, match="needs 3 values, not 2"):
        session.run()
