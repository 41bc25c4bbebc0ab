"""Builds a full-size MobileNetV2 with seeded random weights, as PyTorch would export it to ONNX."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

#: Each stage's expansion, channels, blocks and first stride (Sandler et al., 2018).
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class _MobileNet:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def constant(self, value: object) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def layer(self, *shape: int) -> tuple[str, str]:
        weights = self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        return self.constant(weights), self.constant(self.random.normal(size=shape[0]) / 4)

    def convolve(
        self, x: str, shape: tuple[int, int, int], stride: int = 1, *, clipped: bool = True
    ) -> str:
        """Adds a convolution. `shape` is (output channels, inputs per group, kernel size)."""
        channels, depth, side = shape
        layer, groups = self.layer(channels, depth, side, side), channels if depth == 1 else 1
        x = self.add("Conv", x, *layer, strides=[stride] * 2, pads=[side // 2] * 4, group=groups)
        return self.add("Clip", x, self.constant(0), self.constant(6)) if clipped else x

    def graph(self) -> onnx.GraphProto:
        x, depth = self.convolve("image", (32, 3, 3), 2), 32
        for expansion, channels, blocks, first_stride in _STAGES:
            for block in range(blocks):
                wide = depth * expansion
                y = self.convolve(x, (wide, depth, 1)) if expansion > 1 else x
                y = self.convolve(y, (wide, 1, 3), 1 if block else first_stride)
                y = self.convolve(y, (channels, wide, 1), clipped=False)
                x, depth = self.add("Add", x, y) if block else y, channels
        x = self.add("GlobalAveragePool", self.convolve(x, (1280, depth, 1)))
        logits = self.add("Gemm", self.add("Flatten", x), *self.layer(1000, 1280), transB=1)
        return helper.make_graph(
            self.nodes,
            "mobilenet_v2",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info(logits, TensorProto.FLOAT, [1, 1000])],
            self.constants,
        )


def write_mobilenet(path: Path) -> None:
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(_MobileNet().graph(), opset_imports=opsets, ir_version=8), path)
