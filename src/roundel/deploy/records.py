"""Turns the compiler's descriptions of a program into the records that a package stores."""

from collections.abc import Sequence

from roundel.compiler.program import Manifest, Port, Program
from roundel.errors import UnsupportedError
from roundel.formats.package.compiled import (
    Axis,
    BlobWriter,
    EntryPoint,
    StoredPort,
    StoredProgram,
    StoredVariable,
)
from roundel.ir import Dim
from roundel.ir.guards import Guard
from roundel.runtime.lazy_graph import LazyGraph

_OTHER_SHAPES = "to add code for these shapes, compile with --also-shapes"


def entry_point(key: str, graph: int, subject: LazyGraph, other_names: Sequence[str]) -> EntryPoint:
    """`other_names` are the aliases of the outputs."""
    interface = subject.interface
    inputs = tuple(map(_stored_port, interface.inputs, interface.aliases))
    return EntryPoint(key, graph, inputs, tuple(map(_stored_port, interface.outputs, other_names)))


def with_compiled_outputs(entry: EntryPoint, manifests: Sequence[Manifest]) -> EntryPoint:
    """Corrects the outputs' shapes by those of the entry point's programs.

    Where data decides a shape, a model's file declares only a placeholder, often of another rank.
    """
    outputs = []
    for number, port in enumerate(entry.outputs):
        shapes = [manifest.outputs[number].shape for manifest in manifests]
        if len(set(map(len, shapes))) > 1:
            raise UnsupportedError(
                f"the rank of output {port.name!r} depends on the inputs' shapes",
                remedy="fix those with roundel edit, or use Session",
            )
        compiled = tuple(
            _axis(dims[0]) if len(set(dims)) == 1 else Axis(-1, f"output{number}_axis{axis}")
            for axis, dims in enumerate(zip(*shapes, strict=True))
        )
        is_right = len(port.axes) == len(compiled) and all(
            declared.size in (-1, axis.size)
            for declared, axis in zip(port.axes, compiled, strict=True)
        )
        outputs.append(port if is_right else port._replace(axes=compiled))
    return entry._replace(outputs=tuple(outputs))


def _axis(dim: Dim) -> Axis:
    return Axis(dim, "") if isinstance(dim, int) else Axis(-1, str(dim))


def _stored_port(port: Port, alias: str) -> StoredPort:
    axes = tuple(map(_axis, port.shape))
    scale, item_bytes = float(port.scale or 0), port.dtype.numpy.itemsize
    return StoredPort(port.name, alias, port.dtype.value, item_bytes, scale, port.zero_point, axes)


def stored_program(program: Program, code: bytes, writer: BlobWriter) -> StoredProgram:
    """Adds a program's code and constants to the file, and returns the record that names them."""
    manifest, constants = program.manifest, program.constants
    variables = tuple(
        StoredVariable(
            key, size, fill, writer.add(b"" if start is None else constants[start:][:size])
        )
        for key, size, fill, start in manifest.variables
    )
    return StoredProgram(
        code=writer.add(code),
        table_slots=manifest.table_slots + 1,
        first_fault_slot=manifest.first_fault_slot,
        first_input_dim_slot=manifest.first_input_dim_slot,
        total_work_slot=manifest.total_work_slot,
        host_slot=manifest.host_slot,
        block_count=manifest.block_count,
        first_pool_slot=manifest.first_pool_slot if manifest.parallel_calls else 0,
        trace_slot=manifest.table_slots,
        data_sized_outputs=tuple(map(int, manifest.data_sized_outputs)),
        constants=tuple(writer.add(constants[start:][:size]) for start, size in manifest.constants),
        variables=variables,
        refusals=_refusals(manifest),
        faults=_faults(manifest),
        steps=tuple(step.label for step in manifest.steps),
    )


def _refusals(manifest: Manifest) -> tuple[str, ...]:
    declared = f"it takes {', '.join(map(str, manifest.inputs))}; {_OTHER_SHAPES}"
    return declared, *(_rule(guard, _OTHER_SHAPES) for guard in manifest.guards)


def _faults(manifest: Manifest) -> tuple[str, ...]:
    kernels = (
        f"{_escaped(label)}: {problem}" + (f"; {remedy}" if remedy else "")
        for label, problem, remedy in manifest.faults
    )
    remedy = "run such inputs with a Session of the model itself"
    return *kernels, *(_escaped(_rule(guard, remedy)) for guard in manifest.run_guards)


def _rule(guard: Guard, remedy: str) -> str:
    place = guard.place or "the model"
    if guard.is_assumption:
        return f"the code of {place} was compiled for {guard}; {remedy}"
    return f"{place} needs {guard}"


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
