"""Lists the optional dependencies, and words the command that installs a missing one."""

import sys
from importlib.util import find_spec

from roundel.errors import UnsupportedError

#: As in pyproject.toml: each extra's requirements, by the module that they bring.
EXTRAS = {
    "bench": {
        "ai_edge_litert": "ai-edge-litert>=2.4",
        "onert": "onert>=0.1",
        "onnxruntime": "onnxruntime>=1.20",
        "openvino": "openvino>=2025",
    },
    "data": {
        "h5py": "h5py>=3.11",
        "imagecodecs": "imagecodecs>=2024.6",
        "PIL": "pillow>=10.3",
        "soundfile": "soundfile>=0.12",
        "tifffile": "tifffile>=2024.8",
    },
    "llm": {
        "gguf": "gguf>=0.19,<0.20",
        "huggingface_hub": "huggingface_hub>=0.30",
        "jinja2": "jinja2>=3.1.6",
        "llguidance": "llguidance>=1.9",
        "ml_dtypes": "ml_dtypes>=0.5",
        "safetensors": "safetensors>=0.5",
        "tokenizers": "tokenizers>=0.22",
        "tqdm": "tqdm>=4.60",
    },
    "onnx": {"onnx": "onnx>=1.18"},
    "torch": {"onnxscript": "onnxscript>=0.6", "torch": "torch>=2.10"},
    "verify": {"ziglang": "ziglang>=0.14"},
}


def require(purpose: str, *modules: str) -> None:
    """Raises an error with an install command if one of the modules is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise UnsupportedError(
                f"{purpose} needs {module}, which is not installed", remedy=install_hint(module)
            )


def install_hint(module: str) -> str:
    """Returns how to install a module.

    It names the packages, since the folder or wheel that Roundel came from may be gone.
    """
    extra = next(name for name, modules in EXTRAS.items() if module in modules)
    # Two extras are needed whole. Other packages come alone, as not all have wheels everywhere.
    is_whole = extra in ("llm", "torch")
    requirements = list(EXTRAS[extra].values()) if is_whole else [EXTRAS[extra][module]]
    return f"it is in the [{extra}] extra, or add it with: {install_command(*requirements)}"


def install_command(*requirements: str) -> str:
    """Returns the pip command for this environment. Double quotes work on Windows too."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    # The environments that uv makes have no pip.
    pip = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return " ".join([pip, *(f'"{requirement}"' for requirement in requirements)])
