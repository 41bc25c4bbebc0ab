"""Describes a compiled package and compares all its checksums, without executing any of it."""

from typing import Any

from roundel.formats.package.compiled import (
    VERSION,
    CompiledFile,
    InstructionSet,
    StoredPort,
    StoredTraining,
)


def describe(file: CompiledFile) -> dict[str, Any]:
    index = file.index
    main, *signatures = index.entry_points
    return {
        "path": file.name,
        "format": "compiled package",
        "version": VERSION,
        "platform": index.platform,
        "file_bytes": len(file.content),
        "inputs": list(map(_port, main.inputs)),
        "outputs": list(map(_port, main.outputs)),
        "signatures": [entry.key for entry in signatures],
        "custom_operators": file.custom_operators,
        "training": _training(file),
        "targets": [_instruction_set(file, one) for one in index.instruction_sets],
    }


def _training(file: CompiledFile) -> dict[str, Any] | None:
    if not file.index.training.size:
        return None
    stored = file.record(file.index.training, StoredTraining)
    for piece in (*stored.circle, *stored.circle_plus):
        file.read(piece.content)
    for variable in stored.variables:
        file.read(variable.initial)
    return {name: getattr(stored, name) for name in ("optimizer", "loss", "batch_size")}


def _port(port: StoredPort) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.dtype,
        "shape": [axis.size for axis in port.axes],
        "axis_names": [axis.name or None for axis in port.axes],
        "scale": port.scale or None,
        "zero_point": port.zero_point,
    }


def _instruction_set(file: CompiledFile, one: InstructionSet) -> dict[str, Any]:
    programs = list(map(file.program, one.programs))
    code = {one.support, *(program.code for program in programs)}
    weights = {blob for program in programs for blob in program.constants}
    return {
        "name": one.name,
        "threads": sorted({link.threads for link in one.programs}),
        "programs": len(programs),
        "code_bytes": sum(len(file.read(blob)) for blob in code),
        "weight_bytes": sum(blob.size for blob in weights),
    }
