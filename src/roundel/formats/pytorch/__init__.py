"""Imports PyTorch's modules, exported programs and files, through PyTorch's ONNX exporter."""

import sys


def is_torch_model(value: object) -> bool:
    """Whether it is a module or an `ExportedProgram`. This never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module | torch.export.ExportedProgram)
