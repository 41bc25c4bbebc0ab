"""Implements `roundel.compile`, which makes a package of machine code for an application."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from roundel.api.model import AnyModel, as_path, inlined_ir_of, source_of
from roundel.deploy.package import write_compiled
from roundel.deploy.platforms import platform_named
from roundel.deploy.training import TrainingPlan
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.formats.package.detection import MODEL_SUFFIXES
from roundel.ir.dims import is_static
from roundel.ir.locks import compiling
from roundel.lang.targets import Target
from roundel.lang.targets.arm import with_float16
from roundel.options import whole_number
from roundel.passes.surgery.edit import with_input_shapes
from roundel.progress import Progress
from roundel.runtime.host import MOST_THREADS, choose_target, target_name
from roundel.runtime.input_shapes import InputShapes

#: Added to a model's name, this gives the package that the C library looks for beside it.
PACKAGE_SUFFIX = ".nnpkg"
_DEFAULT_THREADS = 1, 2, 4


def compile(
    model: AnyModel,
    output: PathLike | None = None,
    *,
    platform: str | None = None,
    target: str | Iterable[str] = (),
    threads: int | Iterable[int] = (),
    also_shapes: Iterable[InputShapes] = (),
    fp16: bool = False,
    train: bool | Mapping[str, Any] = False,
    progress: Progress | None = None,
) -> Path:
    """Writes a package of machine code and packed weights, and returns its folder.

    `output` defaults to the model's path with `.nnpkg` added. `target` keeps only some of the
    platform's instruction sets. `threads` are the numbers of threads to tune code for. Each of
    `also_shapes` is as for `Model.with_input_shapes`, and adds code for inputs of those shapes.
    `fp16` has the instruction sets of Armv8.2 compute float layers in float16.
    `train` adds code for the C library's `nnfw_train`, and may hold settings of `roundel.train`.
    """
    chosen = platform_named(platform)
    listed = target.split(",") if isinstance(target, str) else map(str, target or ())
    names = list(map(target_name, listed))
    targets = chosen.chosen_targets(
        [choose_target(name).isa.name if name == "host" else name for name in names]
    )
    given = threads if isinstance(threads, Iterable) else [threads]
    counts = sorted(
        {1, *(whole_number("threads", count, 1) for count in given or _DEFAULT_THREADS)}
    )
    if counts[-1] > MOST_THREADS:
        raise OptionError(f"threads is {counts[-1]}, but the limit is {MOST_THREADS}")
    shapes = [also_shapes] if isinstance(also_shapes, str | Mapping) else list(also_shapes)
    folder = _destination(model, output)
    source = source_of(model)
    trains = bool(train) or isinstance(train, Mapping)
    if trains and not chosen.has_c_library:
        raise OptionError(f"only the C library trains a package, and {chosen.name} has none")
    if fp16:
        targets = _in_float16(targets, trains=trains)
    counts = counts if chosen.has_threads else [1]
    with compiling():
        plan = _training_plan(model, train, shapes) if trains else None
        write_compiled(source, folder, chosen, targets, counts, shapes, progress, plan)
    return folder


def _in_float16(targets: Sequence[Target], *, trains: bool) -> list[Target]:
    if trains:
        raise OptionError("small gradients vanish in float16", remedy="train without fp16")
    changed = list(map(with_float16, targets))
    if not any(target.options.float16 for target in changed):
        raise OptionError(
            f"there is no float16 arithmetic in {', '.join(t.isa.name for t in targets)}",
            remedy="leave out fp16, or compile for neon-dot or neon-i8mm on an aarch64 platform",
        )
    return changed


def _training_plan(
    model: AnyModel, train: bool | Mapping[str, Any], also_shapes: Sequence[InputShapes]
) -> TrainingPlan:
    """A training step has fixed shapes: the first of `also_shapes`, or else the model's own."""
    from roundel.training.device import training_plan

    inlined = inlined_ir_of(model)
    inputs = (with_input_shapes(inlined, also_shapes[0]) if also_shapes else inlined).main.inputs
    for tensor in inputs:
        if not is_static(tensor.shape[1:]):
            raise OptionError(
                f"training needs the sizes of a sample, and input {tensor} leaves some open",
                remedy="give them with --also-shapes",
            )
    shapes = tuple(tensor.static_shape for tensor in inputs)
    return training_plan(inlined, train if isinstance(train, Mapping) else {}, shapes)


def _destination(model: AnyModel, output: PathLike | None) -> Path:
    if output is None:
        if not isinstance(model, str | os.PathLike):
            raise OptionError("the model has no file to put the package beside", remedy="name one")
        return Path(f"{Path(as_path(model, 'a Model or the path of one'))}{PACKAGE_SUFFIX}")
    folder = Path(as_path(output, "a path"))
    if folder.suffix.lower() in (*MODEL_SUFFIXES, ".zip"):
        raise OptionError(
            f"a compiled package is a folder, so its name cannot end in {folder.suffix}",
            remedy=f"use {folder.stem}{PACKAGE_SUFFIX}",
        )
    return folder
