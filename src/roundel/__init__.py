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
    from roundel.api.comparing import Comparison, Data, Difference, diff
    from roundel.api.exporting import export
    from roundel.api.language import (
        Generation,
        LanguageModel,
        TextComparison,
        convert,
        diff_text,
        generate,
    )
    from roundel.api.model import Model, load
    from roundel.api.optimizing import optimize
    from roundel.api.packaging import pack, partition
    from roundel.api.quantizing import calibrate, quantize
    from roundel.api.requantizing import (
        copy_quantization,
        fake_quantize,
        force_quantization,
        requantize,
    )
    from roundel.api.session import Session, register_operator
    from roundel.api.tracing import trace
    from roundel.api.training import Training, train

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
#: The modules of `roundel.api` that have the other names.
_HOMES = {
    "model": ("Model", "load"),
    "session": ("Session", "register_operator"),
    "comparing": ("Comparison", "Data", "Difference", "diff"),
    "exporting": ("export",),
    "language": (
        *("Generation", "LanguageModel", "TextComparison"),
        *("convert", "diff_text", "generate"),
    ),
    "optimizing": ("optimize",),
    "packaging": ("pack", "partition"),
    "quantizing": ("calibrate", "quantize"),
    "requantizing": ("copy_quantization", "fake_quantize", "force_quantization", "requantize"),
    "tracing": ("trace",),
    "training": ("Training", "train"),
}


def __getattr__(name: str) -> object:
    # NumPy and LLVM load on first use, so that `roundel --help` does not wait for them.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"roundel.api.{module}"), name)
    raise AttributeError(f"module 'roundel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
