"""Exports each architecture to ONNX by both of PyTorch's exporters, beside PyTorch's results."""

import contextlib
import io
import logging
import time
import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from architectures.catalog import ARCHITECTURES, VOCABULARY, Architecture, Input

EXPORTERS = ("torchscript", "dynamo")
# Recent enough for every operator, and the newest that the TorchScript exporter writes.
OPSET = 20


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """Calls an architecture with a tuple of tensors, and returns a tuple of tensors."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.model = architecture.build()
        self.keywords = [spec.keyword or "" for spec in architecture.inputs]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.keywords == [""]:
            result = self.model(*inputs)
        else:
            result = self.model(**dict(zip(self.keywords, inputs, strict=True)))
        return tuple(leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf))


def sample(spec: Input, trial: int) -> Any:
    shape = [size if isinstance(size, int) else size[trial] for size in spec.shape]
    if spec.values == "tokens":
        return torch.randint(3, VOCABULARY, shape)
    if spec.values == "mask":
        mask = torch.ones(shape, dtype=torch.int64)
        mask[0, -3:] = 0
        return mask
    return torch.rand(shape) if spec.values == "uniform" else torch.randn(shape)


def randomize(module: Any, inputs: tuple[Any, ...]) -> None:
    """Draws weights that keep activations near 1, since many layers start as zero or near it."""
    for name, parameter in module.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.squeeze().dim() > 1:
            parameter.copy_(noise / prod(parameter.shape[1:]) ** 0.5)
        else:
            parameter.copy_(0.2 * noise + (0 if name.endswith("bias") else 1))
    for codebook in module.buffers():
        if codebook.is_floating_point() and codebook.dim() == 2 and not codebook.any():
            codebook.normal_()
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.register_forward_pre_hook(_take_statistics)
    module(inputs)


def _take_statistics(norm: Any, inputs: tuple[Any, ...]) -> None:
    norm.running_mean.copy_(inputs[0].transpose(0, 1).flatten(1).mean(1))
    norm.running_var.copy_(inputs[0].var() * (0.5 + torch.rand_like(norm.running_var)))
    norm._forward_pre_hooks.clear()


def write_onnx(
    module: Any, specs: tuple[Input, ...], inputs: tuple[Any, ...], exporter: str
) -> bytes:
    names = [spec.keyword or "x" for spec in specs]
    axes = [
        {axis: size for axis, size in enumerate(spec.shape) if not isinstance(size, int)}
        for spec in specs
    ]
    common = {"input_names": names, "opset_version": OPSET}
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for dynamic in axes)
        program = torch.onnx.export(
            module, (inputs,), dynamic_shapes=(shapes,), verbose=False, **common
        )
        return bytes(program.model_proto.SerializeToString())
    symbols = {
        name: {axis: f"from_{first}_to_{second}" for axis, (first, second) in dynamic.items()}
        for name, dynamic in zip(names, axes, strict=True)
    }
    file = io.BytesIO()
    torch.onnx.export(module, (inputs,), file, dynamo=False, dynamic_axes=symbols, **common)
    return file.getvalue()


def export(name: str, folder: Path) -> None:
    """Writes NAME.npz, and NAME.EXPORTER.onnx or, where PyTorch cannot, NAME.EXPORTER.txt."""
    missing = [kind for kind in EXPORTERS if not any(folder.glob(f"{name}.{kind}.*"))]
    if not missing:
        return
    architecture = ARCHITECTURES[name]
    torch.manual_seed(0)
    module = Flattened(architecture).eval()
    trials = [tuple(sample(spec, trial) for spec in architecture.inputs) for trial in (0, 1)]
    arrays = {}
    with torch.no_grad():
        randomize(module, trials[0])
        for trial, inputs in enumerate(trials):
            for spec, tensor in zip(architecture.inputs, inputs, strict=True):
                arrays[f"{trial}/input/{spec.keyword or 'x'}"] = tensor.numpy()
            for index, tensor in enumerate(module(inputs)):
                arrays[f"{trial}/output/{index}"] = tensor.numpy()
    np.savez(folder / f"{name}.npz", **arrays)
    for exporter in missing:
        try:
            with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
                content = write_onnx(module, architecture.inputs, trials[0], exporter)
            suffix = "onnx"
        except Exception as error:
            content, suffix = str(error.__cause__ or error).encode(), "txt"
        # An interrupted run must leave no partial file that the next would take as done.
        (folder / "partial").write_bytes(content)
        (folder / "partial").replace(folder / f"{name}.{exporter}.{suffix}")


def export_all(folder: Path, patterns: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    # The TorchScript exporter would print a whole graph for each failure.
    torch._C._jit_onnx_log = lambda *_: None
    folder.mkdir(parents=True, exist_ok=True)
    for name in ARCHITECTURES:
        if any(pattern in name for pattern in patterns):
            start = time.process_time()
            export(name, folder)
            print(f"{name}: {time.process_time() - start:.1f} s", flush=True)
