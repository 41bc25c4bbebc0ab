"""Converts a module or an `ExportedProgram` to a Model, by way of a temporary ONNX file."""

import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from roundel.errors import OptionError, RoundelError, UnsupportedError
from roundel.extras import require
from roundel.files import failing_as
from roundel.formats.content import read_content
from roundel.formats.onnx.document import Document
from roundel.formats.onnx.reader import read_onnx
from roundel.ir import Model
from roundel.ir.locks import COMPILE_WAIT_SECONDS, ForkSafeLock
from roundel.ops.core.inference import check_model

#: PyTorch traces and deserializes with global state.
_lock = ForkSafeLock(COMPILE_WAIT_SECONDS)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_EXPORT_IN_EVAL_MODE = "call eval() on the module before torch.export.export"


@dataclass(frozen=True)
class Example:
    """The arguments that a module is traced with."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any = None

    @classmethod
    def of(cls, args: object, kwargs: object, dynamic_shapes: object) -> Self:
        """Takes one tensor, or a mapping of keyword arguments, in place of the tuple."""
        if isinstance(args, Mapping) and kwargs is None:
            args, kwargs = (), args
        if args is None and kwargs is None:
            raise OptionError("dynamic_shapes is given, but no example")
        if not isinstance(kwargs, Mapping | None):
            raise OptionError(f"example_kwargs is {kwargs!r:.60}, but must be a mapping")
        listed = args if isinstance(args, tuple | list) else () if args is None else (args,)
        return cls(tuple(listed), kwargs or {}, dynamic_shapes)


@contextmanager
def using_torch(failure: str, error_type: type[RoundelError] = UnsupportedError) -> Iterator[None]:
    """Silences PyTorch's notes to its developers, and turns its exceptions into `error_type`."""
    require("importing a PyTorch model", "torch", "onnxscript")
    with _lock.held(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        except RoundelError:
            raise
        except Exception as error:
            raise error_type(f"{failure}: {_root_cause(error)}") from error
        finally:
            logging.disable(level)


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    paragraph = _COLOUR_CODE.sub("", str(error)).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(paragraph.split()):.400}"


def convert_torch(
    source: Any,
    example: Example | None = None,
    *,
    unrolled: Collection[str] = (),
    keep_onnx: Path | None = None,
) -> Model:
    """Converts an `ExportedProgram`, or a module with its example.

    `unrolled` is as for `read_onnx`. The ONNX file is copied to `keep_onnx`, if that is given.
    """
    with failing_as("cannot write a temporary ONNX file"), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, keep_onnx.name if keep_onnx else "model.onnx")
        with using_torch("PyTorch cannot export the model"):
            import torch

            # With gradients, PyTorch fails to decompose attention that has a learned bias.
            with torch.no_grad():
                input_names, output_names = _write_onnx(source, example, path)
        if keep_onnx:
            shutil.copytree(folder, keep_onnx.parent, dirs_exist_ok=True)
        model = read_onnx(Document(read_content(path), str(path)), unrolled)
    for ports, names in ((model.main.inputs, input_names), (model.main.outputs, output_names)):
        if len(names) == len(ports):
            pairs = zip(ports, names, strict=True)
            model = model.rewired({port: replace(port, name=name) for port, name in pairs})
    check_model(model)
    return model


def _write_onnx(source: Any, example: Example | None, path: Path) -> tuple[list[str], list[str]]:
    """Exports the model, and returns the names that its inputs and outputs have in Python."""
    import torch

    if isinstance(source, torch.export.ExportedProgram):
        if example is not None:
            raise OptionError("an ExportedProgram has its inputs and their shapes already")
        _expect_no_dropout(source)
        exported = torch.onnx.export(source, dynamo=True, verbose=False)
    elif example is None:
        raise OptionError(
            "a PyTorch module needs example inputs",
            remedy="pass it through roundel.convert(module, example=(x,))",
        )
    else:
        args, kwargs = torch.utils._pytree.tree_map_only(
            np.ndarray, torch.tensor, (example.args, dict(example.kwargs))
        )
        is_scripted = isinstance(source, torch.jit.ScriptModule)
        if is_scripted and example.dynamic_shapes is not None:
            raise OptionError(
                "a TorchScript module takes no dynamic_shapes", remedy="pass the original module"
            )
        with _eval_mode(source):
            # Only the older exporter takes TorchScript, and it writes the file itself.
            exported = torch.onnx.export(
                source,
                args,
                str(path) if is_scripted else None,
                kwargs=kwargs,
                dynamic_shapes=example.dynamic_shapes,
                dynamo=not is_scripted,
                verbose=False,
            )
        if is_scripted:
            return [], []
    program = exported.exported_program
    for buffer in program.graph_signature.buffers_to_mutate.values():
        raise UnsupportedError(
            f"the model changes its buffer {buffer!r} as it runs",
            remedy=f"{_EXPORT_IN_EVAL_MODE}, and pass any state as inputs and outputs",
        )
    exported.save(path)
    signature = getattr(source, "graph_signature", program.graph_signature)
    arguments = (spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT")
    # A number or a string has become a constant of the graph.
    input_names = [argument.name for argument in arguments if not hasattr(argument, "value")]
    leaves = zip(_paths(program.call_spec.out_spec), signature.user_outputs, strict=True)
    return input_names, [_output_name(keys) for keys, value in leaves if value is not None]


@contextmanager
def _eval_mode(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules() if hasattr(part, "training")}
    if any(modes.values()):
        module.eval()
    try:
        yield
    finally:
        # A module may override `train` to undo what `eval` did, such as merging an adapter.
        for part, mode in modes.items():
            if part.training != mode:
                part.train(mode)


def _expect_no_dropout(program: Any) -> None:
    for node in program.graph.nodes:
        is_dropout = node.op == "call_function" and "dropout" in str(node.target)
        if is_dropout and len(node.args) == 3 and all(node.args[1:]):
            raise UnsupportedError(
                "the program was exported in training mode, with dropout",
                remedy=_EXPORT_IN_EVAL_MODE,
            )


def _paths(tree: Any) -> Iterator[tuple[object, ...]]:
    """Yields the keys and indices that lead to each leaf of a `TreeSpec`."""
    if tree.is_leaf():
        yield ()
    children = tree.children()
    keys = child_keys(getattr(tree.context, "_fields", tree.context), len(children))
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from ((key, *rest) for rest in _paths(child))


def child_keys(context: object, count: int) -> list[object]:
    """Returns the keys in a `TreeSpec`'s context, which a sequence does not have."""
    if not isinstance(context, list | tuple):
        return []
    # A dataclass lists its fields that are set, and then those that are None.
    keys = context[0] if context and isinstance(context[0], list) else context
    return list(keys) if len(keys) == count else []


def _output_name(keys: tuple[object, ...]) -> str:
    is_named = keys and isinstance(keys[0], str)
    return "_".join(map(str, keys if is_named else ("output", *keys)))
