"""Implements `roundel.export`, which writes a model as C and can verify the result."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from roundel import __version__, ir
from roundel.api.model import AnyModel, as_path, source_of
from roundel.compiler.program import Port
from roundel.errors import InputError, OptionError, UnsupportedError, VerificationError
from roundel.files import PathLike
from roundel.formats.source import ModelFile
from roundel.ir import Array
from roundel.ir.dims import format_shape, shape_hint
from roundel.progress import Progress
from roundel.runtime.input_shapes import (
    InputShapes,
    static_ports,
    with_default_sizes,
    with_given_shapes,
)

_SIZE = re.compile(
    r"\s*(\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}(?:\.\d{1,9})?)\s*(?:([km])i?)?b?\s*", re.I
)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
#: Emulation is slow, and later samples seldom find what these have not.
_MAX_SAMPLES = 32
_REAL_INPUTS = "real inputs with --data"


class MismatchError(VerificationError):
    """The exported C differs from the reference. Its files are still written, for debugging."""

    report: dict[str, Any]


def export(
    model: AnyModel,
    output: PathLike,
    target: str = "portable",
    *,
    name: str | None = None,
    ram: int | str | None = None,
    blob: bool = False,
    relocatable: bool = False,
    build_system: str | None = None,
    shared: bool = False,
    signature: str | None = None,
    input_shapes: InputShapes | None = None,
    max_shapes: InputShapes | None = None,
    verify: bool = False,
    data: object = None,
    compiler: str | None = None,
    cflags: str | Sequence[str] | None = None,
    train: bool | Mapping[str, Any] = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes the model as C, and returns the report that `roundel export --json` prints.

    `ram` is the RAM budget in bytes, such as 65536 or "64K". `blob` puts the weights in a
    file of their own, and `shared` builds a shared library as well. With `verify` or `data`, the
    code is built and run, and results that differ from the reference's raise an error.
    `relocatable` writes an image of code and weights, and the loader that runs any such image.
    `build_system` lays the files out for "zephyr", "esp-idf", "arduino" or "platformio".
    `cflags` are the compiler flags for those builds, as in "-Os -ffixed-r9".
    `input_shapes` gives sizes for dynamic axes, which otherwise come from `data`.
    `max_shapes` gives their maxima instead, and each run is then given their lengths.
    `train` exports a training step instead, and may hold settings of `roundel.train`.
    """
    from roundel.firmware.build_systems import checked_build_system, laid_out
    from roundel.firmware.code import generate, target_named, with_firmware_calls
    from roundel.firmware.folder import check_folder, write_folder
    from roundel.firmware.library import shared_library
    from roundel.firmware.plan import Provenance
    from roundel.firmware.provenance import model_hash
    from roundel.firmware.relocatable.image import image_file
    from roundel.firmware.relocatable.linking import check_image_options, link_image
    from roundel.firmware.relocatable.sources import image_files
    from roundel.firmware.relocatable.verifying import through_loader
    from roundel.firmware.report import report
    from roundel.firmware.text import checked_name, name_from
    from roundel.firmware.verify import compare
    from roundel.firmware.verify.flags import parse_flags
    from roundel.firmware.verify.protocol import VerificationJob
    from roundel.firmware.verify.runner import VerificationRig
    from roundel.firmware.verify.samples import lengths_of
    from roundel.firmware.verify.toolchains import native_toolchain

    export_target, ram_budget, source = target_named(target), _parse_bytes(ram), source_of(model)
    destination = Path(as_path(output, "a folder"))
    if destination.suffix.lower() in (".c", ".h") and not os.path.lexists(destination):
        raise OptionError(
            f"an export is a folder of files, and {destination} is the name of one file",
            remedy=f"write to {destination.with_suffix('')}",
        )
    compiler = None if compiler is None else as_path(compiler, "a compiler")
    flags, verifies = parse_flags(cflags), verify or data is not None
    if flags and not (verifies or shared or relocatable):
        raise OptionError(
            "compiler flags are given, but nothing is built",
            remedy="add --verify or --shared, or --relocatable",
        )
    if name is None:
        path = source.name if isinstance(source, ModelFile) and not source.is_in_memory else "model"
        name = name_from(Path(path).stem)
    if build_system is not None:
        build_system = checked_build_system(build_system, export_target, checked_name(name))
    if relocatable:
        check_image_options(export_target, flags, blob=bool(blob))
    stem = f"{'src/' if build_system else ''}{checked_name(name)}"
    check_folder(destination, [f"{stem}.c", f"{stem}.h"])
    toolchain = native_toolchain(export_target, compiler) if shared else None
    rig = VerificationRig.of(export_target, compiler, flags) if verifies else None
    parsed = source.model if isinstance(source, ModelFile) else source
    build = partial(
        generate,
        target=export_target,
        name=name,
        ram=ram_budget,
        blob=bool(blob),
        provenance=Provenance(__version__, model_hash(source)),
    )
    step = None
    samples: Sequence[Sequence[Array]] = []
    if train or isinstance(train, Mapping):
        from roundel.training.device import device_step

        if signature is not None:
            raise OptionError(
                "only a model's first graph is trained, so no signature can be chosen"
            )
        if max_shapes is not None:
            raise OptionError("a training step has fixed shapes", remedy="give --input-shapes")
        parsed = _sized_for_training(parsed, input_shapes, has_data=data is not None)
        step = device_step(parsed, train if isinstance(train, Mapping) else {}, data)
        code = build(step.model, about=[step.note], variables=step.weights)
        samples = step.samples or step.with_rates(code.random_samples())
    else:
        linkable = with_firmware_calls(parsed)
        shapes, samples = _shapes_and_samples(linkable, signature, input_shapes, max_shapes, data)
        code = build(parsed, signature=signature, input_shapes=shapes)
        for sample in samples:
            lengths_of(sample, code.plan)
    if rig and code.plan.callees:
        part = "an Ethos-U command stream" if code.plan.uses_npu else "a custom operator in C"
        raise UnsupportedError(
            f"cannot verify this model, since the reference cannot compute {part}",
            remedy="export it without --verify and --data, and test it in your firmware",
        )
    library = shared_library(code, toolchain, flags) if toolchain else {}
    image = image_file(code.plan, link_image(code, compiler, flags)) if relocatable else None
    files = image_files(code, image) if image else code.files
    files = laid_out(build_system, code, files) if build_system else files
    written = write_folder(destination, files | library)
    verification = None
    if rig:
        job = VerificationJob(
            through_loader(code, image) if image else code, samples or code.random_samples()
        )
        (verification,) = compare.verify(
            rig,
            [job],
            steps=not image,
            flash=not image,
            trains=step is not None,
            progress=progress or (lambda _: None),
        )
        if verification.exact and not verification.compared:
            reason = f" ({verification.refusal})" if verification.refusal else ""
            raise InputError(
                f"nothing was verified, since the model refuses every sample{reason}",
                remedy="give inputs that the model takes, with --data",
            )
    notes = [*code.notes, *written.notes, *(() if step else code.advice())]
    result = report(code, rig, verification) | {
        "files": list(map(str, written.files)),
        "notes": notes,
    }
    result["model_hash"] = code.plan.provenance.model_hash
    if image:
        result["flash_bytes"] = len(image)
    if step:
        runs = verification.runs if verification else []
        result["losses"] = [float(run.outputs[0].sum()) for run in runs if not run.status]
    if result["exact"] is False:
        error = MismatchError(f"the C differs from the reference: {result['difference']}")
        error.report = result
        raise error
    return result


def _given_ports(model: ir.Model, signature: str | None, *given: InputShapes | None) -> list[Port]:
    from roundel.runtime.lazy_graph import LazyGraph

    interface = LazyGraph(model, float_io=False, signature=signature).interface
    ports = list(interface.inputs)
    for shapes in given:
        ports = with_given_shapes(ports, shapes, interface.aliases)
    return ports


def _shapes_and_samples(
    model: ir.Model,
    signature: str | None,
    shapes: InputShapes | None,
    max_shapes: InputShapes | None,
    data: object,
) -> tuple[Sequence[ir.Shape], list[Sequence[Array]]]:
    """Returns the input shapes to compile for, and the samples of `data` to verify on."""
    from roundel.data import Description, for_model, open_data
    from roundel.firmware.lengths import with_lengths

    ports = _given_ports(model, signature, shapes)
    if max_shapes is not None:
        ports = with_lengths(ports, _given_ports(model, signature, shapes, max_shapes))
    elif data is None:
        ports = static_ports(ports, _REAL_INPUTS)
    else:
        ports = with_default_sizes(ports)
    if data is None:
        return [port.shape for port in ports], []
    request = for_model(data, Description(model, signature), "unused")
    samples = list(open_data(request, ports).first(_MAX_SAMPLES))
    if max_shapes is not None:
        return [port.shape for port in ports], [sample.arrays for sample in samples]
    first, *others = ([array.shape for array in sample.arrays] for sample in samples)
    for sample, other in zip(samples[1:], others, strict=True):
        if other != first:
            found, wanted = (", ".join(map(format_shape, listed)) for listed in (other, first))
            raise InputError(
                f"{sample.name} has the shape {found}, and {samples[0].name} has {wanted}",
                remedy="an export is for one shape, so give samples of that shape alone, "
                "or --max-shapes",
            )
    return first, [sample.arrays for sample in samples]


def _sized_for_training(model: ir.Model, shapes: InputShapes | None, *, has_data: bool) -> ir.Model:
    """Fixes the dynamic axes that the data does not. The batch size is a setting of training."""
    from roundel.passes.surgery.edit import with_input_shapes

    if has_data and shapes is None:
        return model
    ports = static_ports(_given_ports(model, None, shapes), _REAL_INPUTS)
    sizes = [shape_hint(port.shape) for port in ports]
    is_default = sizes == [tensor.static_shape for tensor in model.main.inputs]
    return model if is_default else with_input_shapes(model, sizes)


def _parse_bytes(size: object) -> int | None:
    if size is None:
        return None
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if not match or ("." in match[1] and not match[2]):
        raise OptionError(
            f"ram is {size!r:.40}, but must be a number of bytes", remedy="write 65536 or 64K"
        )
    return int(float(match[1].replace(",", "")) * _UNITS[(match[2] or "").lower()])
