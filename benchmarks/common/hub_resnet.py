"""Builds timm's ResNet-18 from the model hub, as the ONNX graph that PyTorch would export."""

from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

REPOSITORY = "timm/resnet18.a1_in1k"
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class _ResNet:
    def __init__(self) -> None:
        self.stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str, name: str = "", **attributes: object) -> str:
        name = name or f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def convolve(self, x: str, layer: str, norm: str, stride: int = 1) -> str:
        pad = self.stored[f"{layer}.weight"].shape[-1] // 2
        x = self.add("Conv", x, f"{layer}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return self.add("BatchNormalization", x, *parts, name=layer)

    def block(self, x: str, name: str) -> str:
        downsamples = f"{name}.downsample.0.weight" in self.stored
        y = self.add(
            "Relu", self.convolve(x, f"{name}.conv1", f"{name}.bn1", 2 if downsamples else 1)
        )
        y = self.convolve(y, f"{name}.conv2", f"{name}.bn2")
        if downsamples:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        return self.add("Relu", self.add("Add", y, x))

    def graph(self) -> onnx.GraphProto:
        x = self.add("Relu", self.convolve("image", "conv1", "bn1", 2))
        x = self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, number in np.ndindex(4, 2):
            x = self.block(x, f"layer{stage + 1}.{number}")
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", x, "fc.weight", "fc.bias", name="logits", transB=1)
        used = {name for node in self.nodes for name in node.input}
        return helper.make_graph(
            self.nodes,
            "resnet18",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])],
            [numpy_helper.from_array(v, name) for name, v in self.stored.items() if name in used],
        )


def write_resnet(path: Path) -> None:
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(_ResNet().graph(), opset_imports=opsets, ir_version=8), path)
