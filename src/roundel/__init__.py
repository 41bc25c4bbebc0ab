"""Roundel compiles and runs neural networks, with the same bits on the desk and on the device."""

from importlib import import_module
from typing import TYPE_CHECKING

from roundel.errors import (
    DivergenceError,
    FileError,
    InputError,
    ModelError,
    OptionError,
    RoundelError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from roundel.api.convert import convert
    from roundel.api.deploy import compile
    from roundel.api.diff import Comparison, Data, Difference, diff
    from roundel.api.export import export
    from roundel.api.language import (
        Generation,
        LanguageModel,
        TextComparison,
        diff_text,
        generate,
    )
    from roundel.api.model import Model, load
    from roundel.api.optimize import optimize
    from roundel.api.package import pack, partition
    from roundel.api.quantize import calibrate, quantize
    from roundel.api.requantize import (
        copy_quantization,
        fake_quantize,
        force_quantization,
        requantize,
    )
    from roundel.api.session import Session, register_operator
    from roundel.api.trace import trace
    from roundel.api.train import Training, train

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Data",
    "Difference",
    "DivergenceError",
    "FileError",
    "Generation",
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "OptionError",
    "RoundelError",
    "Session",
    "TextComparison",
    "Training",
    "UnsupportedError",
    "VerificationError",
    "calibrate",
    "compile",
    "convert",
    "copy_quantization",
    "diff",
    "diff_text",
    "export",
    "fake_quantize",
    "force_quantization",
    "generate",
    "load",
    "optimize",
    "pack",
    "partition",
    "quantize",
    "register_operator",
    "requantize",
    "trace",
    "train",
]
#: The names that are imported on first use, by their module in `roundel.api`.
_LAZY_NAMES = {
    "model": ("Model", "load"),
    "session": ("Session", "register_operator"),
    "convert": ("convert",),
    "diff": ("Comparison", "Data", "Difference", "diff"),
    "deploy": ("compile",),
    "export": ("export",),
    "language": ("Generation", "LanguageModel", "TextComparison", "diff_text", "generate"),
    "optimize": ("optimize",),
    "package": ("pack", "partition"),
    "quantize": ("calibrate", "quantize"),
    "requantize": ("copy_quantization", "fake_quantize", "force_quantization", "requantize"),
    "trace": ("trace",),
    "train": ("Training", "train"),
}


def __getattr__(name: str) -> object:
    # NumPy and LLVM load on first use, so that `roundel --help` does not wait for them.
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return getattr(import_module(f"roundel.api.{module}"), name)
    raise AttributeError(f"module 'roundel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
