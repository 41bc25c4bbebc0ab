"""Small ONNX models from text, and onnxruntime to judge them by."""

import numpy as np

import roundel
from tests.support.engines import assert_agree
from tests.support.tools import package

SCALING = "g (float[4] x) => (float[4] y) { y = Mul(x, w) }"


def write_onnx(path, text, opset=20, **weights):
    """`text` is a graph in ONNX's own syntax, with any functions after it."""
    onnx = package("onnx")
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    model = package("onnx.parser").parse_model(header + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    path.write_bytes(model.SerializeToString())
    return path


def onnxruntime_session(path):
    onnxruntime = package("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def run_litert(path, inputs):
    interpreter = package("ai_edge_litert.interpreter").Interpreter(str(path), num_threads=1)
    ports = [port["index"] for port in interpreter.get_input_details()]
    for port, array in zip(ports, inputs, strict=True):
        interpreter.resize_tensor_input(port, array.shape)
    interpreter.allocate_tensors()
    for port, array in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port, array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def assert_imports(path, *input_sets):
    """The file gives onnxruntime's outputs as it stands, and once saved, in LiteRT too."""
    model, saved = roundel.load(path), path.with_suffix(".tflite")
    model.save(saved)
    judge = onnxruntime_session(path)
    sessions = [roundel.Session(model), roundel.Session(saved, engine="reference")]
    for inputs in input_sets:
        expected = judge(*inputs)
        for session in sessions:
            assert_agree(session.run(*inputs), expected, session.engine)
        assert_agree(run_litert(saved, inputs), expected, "LiteRT")
    return model


def operators(model):
    return [node.op for graph in model._ir.graphs for node in graph.nodes]


def with_external_data(folder, location):
    onnx, path = package("onnx"), write_onnx(folder / "m.onnx", SCALING, w=np.zeros(4, np.float32))
    model = onnx.load(path)
    (weights,) = model.graph.initializer
    weights.ClearField("raw_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": "4", "length": "16"}.items():
        weights.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    return path
