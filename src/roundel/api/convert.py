"""Implements `roundel.convert`, for files, language models' checkpoints and PyTorch modules."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from roundel.api.model import Model, as_path, load
from roundel.errors import OptionError, located
from roundel.files import PathLike
from roundel.formats.pytorch import is_torch_model
from roundel.formats.source import ModelFile
from roundel.ir.locks import importing
from roundel.llm.checkpoint import names_checkpoint
from roundel.options import boolean
from roundel.progress import Progress


def convert(
    model: object,
    output: PathLike | None = None,
    *,
    weights: bool = False,
    context: int | None = None,
    seed: int = 0,
    to: str | None = None,
    kv_cache: str | None = None,
    example: object = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: object = None,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Returns the model of a file, a checkpoint's folder, a name on the hub or a PyTorch module.

    The model is also saved to `output`, if that is given. `context` is a language model's context
    length in tokens. `weights` is as for `Model.save`, and `seed` as for `load`.

    With `to`, which is "q4_0" or "q8_0", a language model is quantized as it is read, so that its
    float weights are never in memory together. `kv_cache` is then as for `quantize`.

    A module is traced on `example`, its arguments, and on `example_kwargs`. `dynamic_shapes` is as
    for `torch.export.export`. With `trust_code`, a `.pt2` file may run any code that it holds.
    """
    boolean("trust_code", trust_code)
    destination = None if output is None else as_path(output, "a path")
    name = (
        None if is_torch_model(model) else as_path(model, "a path, a name on the hub or a module")
    )
    is_traced = not (example is None and example_kwargs is None and dynamic_shapes is None)
    if is_traced and name is not None:
        raise OptionError(f"only a PyTorch module takes an example, and {name} is none")
    if name is not None and names_checkpoint(name):
        from roundel.llm.conversion import convert_checkpoint

        converted = Model(
            convert_checkpoint(name, context, to=to, kv_cache=kv_cache, progress=progress)
        )
    elif name is None:
        _expect_no_checkpoint_options("a PyTorch module", context, to, kv_cache)
        with importing():
            from roundel.formats.pytorch.exporter import Example, convert_torch

        inputs = Example.of(example, example_kwargs, dynamic_shapes) if is_traced else None
        converted = Model(convert_torch(model, inputs))
    else:
        converted = _load_trusted(name, seed) if trust_code else load(name, seed=seed)
        _expect_no_checkpoint_options(name, context, to, kv_cache)
    if destination is not None:
        if name is not None and not weights:
            _expect_source_survives(name, destination)
        converted.save(destination, weights=weights)
    return converted


def _load_trusted(name: str, seed: int) -> Model:
    file = ModelFile(name, seed=seed)
    if file.format != "pt2":
        return Model(file)
    with importing():
        from roundel.formats.pytorch.pt2 import read_pt2

    with located(name):
        return Model(read_pt2(file.content, trust_code=True))


def _expect_no_checkpoint_options(
    source: str, context: int | None, to: str | None, kv_cache: str | None
) -> None:
    if context is not None:
        raise OptionError(f"a context is set when a checkpoint is converted, and {source} is none")
    if to is not None or kv_cache is not None:
        raise OptionError(
            "only a language model's checkpoint is quantized as it is converted, "
            f"and {source} is none",
            remedy="use roundel quantize",
        )


def _expect_source_survives(source: str, output: str) -> None:
    """Checks that a recipe without weights does not replace the only file that has them."""
    with suppress(OSError):
        if output.lower().endswith(".recipe") and Path(output).samefile(source):
            raise OptionError(
                f"writing a recipe without weights to {output} would destroy its source",
                remedy="choose another name, or give weights=True",
            )
