"""Loads a module from a state dict and its class, a pickle, TorchScript or a TorchServe archive."""

import json
import pickle
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from roundel.errors import FileError, OptionError
from roundel.formats.content import Content, as_stream, read_content
from roundel.formats.pytorch.exporter import using_torch

_IF_TRUSTED = "if you trust the file, give --trust_code"


@contextmanager
def saved_module(
    content: Content, python_path: Path | None, *, is_mar: bool, trust_code: bool
) -> Iterator[Any]:
    """Yields the module in a file. `python_path`, which defines its class, is run in any case."""
    with tempfile.TemporaryDirectory() as folder:
        if is_mar:
            if not trust_code:
                raise FileError("a TorchServe archive holds code", remedy=_IF_TRUSTED)
            path, python_path = _unpack_mar(content, Path(folder))
            content = read_content(path)
        if python_path is None:
            yield _torchscript(content, trust_code)
        else:
            with _imported(python_path) as definitions:
                yield _with_definitions(content, definitions, trust_code)


def _unpack_mar(content: Content, folder: Path) -> tuple[Path, Path | None]:
    with using_torch("the TorchServe archive is damaged", FileError):
        with zipfile.ZipFile(as_stream(content)) as archive:
            archive.extractall(folder)
        model = json.loads((folder / "MAR-INF" / "MANIFEST.json").read_bytes())["model"]
        python_path = folder / model["modelFile"] if "modelFile" in model else None
        return folder / model["serializedFile"], python_path


def _torchscript(content: Content, trust_code: bool) -> Any:
    if not trust_code:
        raise FileError(
            "without python_path it must be TorchScript, which is code",
            remedy=f"give python_path for a state dict or, {_IF_TRUSTED}",
        )
    with using_torch("it is not TorchScript, and other files need python_path", FileError):
        import torch

        return torch.jit.load(as_stream(content), map_location="cpu")


@contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """Runs a Python file, which may import its neighbours until the block ends."""
    module = ModuleType(f"roundel_imported_{path.stem}")
    module.__file__, folder = str(path), str(path.absolute().parent)
    sys.path.append(folder)
    sys.modules[module.__name__] = module
    try:
        with using_torch(f"cannot run {path}", FileError):
            SourceFileLoader(module.__name__, str(path)).exec_module(module)
        yield module
    finally:
        sys.path.remove(folder)
        del sys.modules[module.__name__]


def _with_definitions(content: Content, definitions: ModuleType, trust_code: bool) -> Any:
    with using_torch("it is damaged, or was not written by torch.save", FileError):
        import torch

        saved = _unpickle(content, definitions, trust_code)
    if isinstance(saved, torch.nn.Module):
        return saved
    if not isinstance(saved, Mapping):
        raise FileError(f"it holds a {type(saved).__name__}, and not a state dict or a module")
    classes = {
        item
        for item in vars(definitions).values()
        if isinstance(item, type)
        and issubclass(item, torch.nn.Module)
        and item.__module__ == definitions.__name__
    }
    if len(classes) != 1:
        raise OptionError(
            f"{definitions.__file__} defines {len(classes)} classes of module",
            remedy="give a file that defines the model's class and imports any others",
        )
    (kind,) = classes
    with using_torch(f"cannot load it into {kind.__name__}()", FileError):
        module = kind()
        module.load_state_dict(saved)
    return module


def _unpickle(content: Content, definitions: ModuleType, trust_code: bool) -> object:
    import torch

    class Unpickler(pickle.Unpickler):
        """Finds the classes of the script that saved the model in the user's file."""

        def find_class(self, module: str, name: str) -> Any:
            is_own = module == "__main__" and name in vars(definitions)
            return vars(definitions)[name] if is_own else super().find_class(module, name)

    stream = as_stream(content)
    if trust_code:
        reader = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        return torch.load(stream, "cpu", reader, weights_only=False)
    try:
        return torch.load(stream, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FileError(
            "it is damaged or holds more than tensors, and unpickling it could run code",
            remedy=f"save the module's state_dict() or, {_IF_TRUSTED}",
        ) from error
