"""A ScatterND whose constant indices list a block becomes one DYNAMIC_UPDATE_SLICE."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import roundel

BLOCK = np.moveaxis(np.mgrid[1:3, 2:5], 0, -1)


@pytest.mark.parametrize(
    ("indices", "is_block"),
    [(BLOCK, True), (BLOCK - [4, 6], True), (BLOCK[:, ::2], False), (BLOCK[::-1], False)],
)
def test_a_block_is_written_in_one_step(indices, is_block, tmp_path):
    random = np.random.default_rng(0)
    x, updates = (random.random(s, np.float32) for s in ((4, 6, 2), (*indices.shape[:-1], 2)))
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)
        for name, array in (("x", x), ("updates", updates), ("y", x))
    ]
    node = helper.make_node("ScatterND", ["x", "indices", "updates"], ["y"])
    constants = [numpy_helper.from_array(indices, "indices")]
    graph = helper.make_graph([node], "main", ports[:2], ports[2:], constants)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "m.onnx"
    )
    model, expected = roundel.load(tmp_path / "m.onnx"), x.copy()
    expected[indices[..., 0], indices[..., 1]] = updates
    np.testing.assert_array_equal(roundel.Session(model).run(x, updates)[0], expected)
    assert ("DYNAMIC_UPDATE_SLICE" in {node.op for node in model._ir.main.nodes}) == is_block
