"""`roundel.trace` yields each operator with its inputs and outputs."""

import numpy as np
import pytest

import roundel
from roundel.api.trace import trace
from tests.support.engines import assert_agree, interpret
from tests.support.onecc import MODEL, SAMPLES


def test_each_operator_comes_with_its_operands_and_results():
    conv, relu, pool, dense = trace(roundel.Model(MODEL), SAMPLES[0])
    assert (conv.op, relu.name, pool.options["filter_width"]) == ("CONV_2D", "relu", 2)
    assert_agree(conv.inputs[:2], [SAMPLES[0], MODEL.main.nodes[0].inputs[1].value])
    np.testing.assert_array_equal(relu.outputs[0], np.maximum(relu.inputs[0], 0))
    assert_agree(dense.outputs, interpret(MODEL, SAMPLES[:1]))
    assert (conv.inputs[0].flags.writeable, SAMPLES.flags.writeable) == (False, True)


def test_a_wrong_input_is_refused_at_the_call():
    with pytest.raises(roundel.InputError, match="shape"):
        trace(roundel.Model(MODEL), SAMPLES[0, 0])
