"""Trains with PyTorch for training.py, taking as many steps as each line of input asks for."""

import json
import sys
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.nn import functional

RELU, SAME = 1, 0


def convolution(x: Any, weights: Any, bias: Any, options: dict[str, Any]) -> Any:
    stride, kernel = options["stride_h"], weights.shape[2]
    pads = max(kernel - 1 - (x.shape[2] - 1) % stride, 0) if options["padding"] == SAME else 0
    if pads % 2:
        x, pads = functional.pad(x, [pads // 2, pads - pads // 2] * 2), 0
    return functional.conv2d(x, weights, bias, stride, pads // 2)


def logits(nodes: list[Any], weights: dict[str, Any], x: Any) -> Any:
    """Runs the graph without its last SOFTMAX, which the loss includes."""
    values = {nodes[0][1][0]: x, **weights}
    for op, names, output, options in nodes[:-1]:
        x, *others = map(values.get, names)
        if op == "CONV_2D":
            x = convolution(x, others[0], others[1], options)
        elif op == "FULLY_CONNECTED":
            x = functional.linear(x, *others)
        elif op == "AVERAGE_POOL_2D":
            x = functional.avg_pool2d(x, options["filter_height"])
        elif op == "RESHAPE":
            x = x.flatten(1)
        else:
            assert op == "ADD", op
            x = x + others[0]
        values[output] = x = x.relu_() if options.get("fused_activation_function") == RELU else x
    return x


def main() -> None:
    path, name, rate, layout = sys.argv[1:]
    torch.set_num_threads(1)
    form = torch.channels_last if layout == "channels_last" else torch.contiguous_format

    def tensor(array: Any) -> Any:
        plain = torch.from_numpy(array.copy())
        return (
            plain.permute(0, 3, 1, 2).contiguous(memory_format=form) if array.ndim == 4 else plain
        )

    job = dict(np.load(path))
    nodes = json.loads(str(job.pop("nodes")))
    batches = [
        (tensor(x), tensor(y).argmax(1)) for x, y in zip(job.pop("x"), job.pop("y"), strict=True)
    ]
    weights = {key: tensor(a).requires_grad_() for key, a in job.items() if a.dtype == np.float32}
    kind, more = (torch.optim.SGD, {}) if name == "sgd" else (torch.optim.Adam, {"eps": 1e-7})
    optimizer = kind(weights.values(), float(rate), fused=True, **more)
    for count in map(int, sys.stdin):
        losses, start = [], perf_counter()
        for number in range(count):
            x, y = batches[number % len(batches)]
            optimizer.zero_grad()
            loss = functional.cross_entropy(logits(nodes, weights, x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(json.dumps([losses, (perf_counter() - start) / count]), flush=True)


if __name__ == "__main__":
    main()
