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
    from roundel.api import Model, Session, load, optimize, pack, partition, register_operator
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
    from roundel.api.quantizing import calibrate, quantize
    from roundel.api.requantizing import (
        copy_quantization,
        fake_quantize,
        force_quantization,
        requantize,
    )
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
#: Where the other names are, those that running a model needs first.
_MODULES = (
    "api",
    "api.language",
    "api.requantizing",
    "api.comparing",
    "api.quantizing",
    "api.tracing",
    "api.training",
    "api.exporting",
)


def __getattr__(name: str) -> object:
    # NumPy and LLVM load on first use, so that `roundel --help` does not wait for them.
    if name not in __all__:
        raise AttributeError(f"module 'roundel' has no attribute {name!r}")
    modules = (import_module(f"roundel.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
