"""WebAssembly multiplies by GGML's formats with two planes of bits, and with a table of levels."""

from roundel.ir import DType
from tests.kernels.test_ggml_formats import layer
from tests.support.standalone import side_by_side
from tests.support.web import assert_web_agrees


def test_kernels_equal_the_reference(js, tmp_path):
    model, inputs = side_by_side([layer(DType.GGML_Q6_K), layer(DType.GGML_IQ4_NL)])
    assert_web_agrees(js, tmp_path / "package", model, inputs)
