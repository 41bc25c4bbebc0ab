"""Runs a program outside Python: as C under the sanitizers, or as Arm code under QEMU."""

import io
import subprocess
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from roundel.compiler.entry import program_functions
from roundel.compiler.pipeline import compile_declared, compile_graph
from roundel.compiler.prepare import prepare_function
from roundel.compiler.program import FAULT_SLOTS
from roundel.ir import Graph, Model
from roundel.ir.dims import evaluate, product
from roundel.lang.print_c import print_c
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import TARGETS
from roundel.lang.targets.arm import with_float16
from roundel.ops.core.linking import link
from roundel.runtime.codegen.jit import compile_object
from roundel.runtime.shape_guards import accepts, symbol_values
from tests.support.sketch import Case
from tests.support.tools import program as find_program

HARNESS = Path(__file__).with_name("harness.c")
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-ffp-contract=off"]
#: Each has no more than its target needs, if QEMU has such a CPU.
ARM_CPUS = {"neon": "cortex-a53", "neon-dot": "neoverse-n1", "neon-i8mm": "max"}
ARMV7 = "armv7-neon"


class ProgramFailedError(Exception):
    """Holds the status, then the numbers that the kernel reported."""


def _compiled(model, inputs, target):
    """With dynamic lengths, unless those that are guessed to be equal are not."""
    program, shapes = compile_declared(link(model), target), tuple(x.shape for x in inputs)
    fits = program and accepts(program.manifest, shapes)
    return program if fits else compile_graph(link(model), target, shapes)


def run_as_c(model, inputs, target_name):
    target = TARGETS[target_name]
    program = _compiled(model, inputs, target)
    pedantic = ["-Wpedantic"] if target.isa.lanes == 1 else []
    compiler = [find_program("cc"), *STRICT, *pedantic, *SANITIZERS, *target.isa.c_flags]
    source = print_c(_functions(program)).encode()
    return _build_and_run(program, inputs, compiler, "program.c", source)


def run_on_emulated_arm(model, inputs, target_name, printer, qemu_options=(), *, fp16=False):
    target = with_float16(TARGETS[target_name]) if fp16 else TARGETS[target_name]
    program = _compiled(model, inputs, target)
    functions = _functions(program)
    is_armv7 = target_name == ARMV7
    gcc = "arm-linux-gnueabihf-gcc" if is_armv7 else "aarch64-linux-gnu-gcc"
    compiler = [find_program(gcc), "-static", *STRICT, *target.isa.c_flags]
    cpu = "cortex-a8" if is_armv7 else ARM_CPUS[target_name]
    emulator = [find_program(f"qemu-{target.isa.architecture}"), "-cpu", cpu, *qemu_options]
    if printer == "c":
        code = "program.c", print_c(functions).encode()
    else:
        code = (
            "program.o",
            compile_object(print_llvm(functions, target.isa), target.isa, cross=True),
        )
    return _build_and_run(program, inputs, compiler, *code, emulator)


def _functions(program):
    return [*program_functions(program), prepare_function(program)]


def _build_and_run(program, inputs, compiler, name, code, emulator=()):
    manifest = program.manifest
    values = symbol_values(manifest, tuple(array.shape for array in inputs))

    def unwritten(size):
        """0xFF bytes are NaN as floats, so a read of what was never written shows."""
        # The program itself reserves a buffer whose size depends on data.
        return b"" if manifest.depends_on_data([size]) else b"\xff" * evaluate(size, values)

    ranks = [len(port.shape) for port in manifest.outputs]
    dim_slots = list(accumulate(ranks, initial=manifest.first_output_dim_slot))
    itemsizes = [port.dtype.numpy.itemsize for port in manifest.outputs]
    buffers = [
        *(_buffer(array.tobytes()) for array in inputs),
        *(
            _buffer(unwritten(product(port.shape) * itemsize), itemsize, slot, len(port.shape))
            for port, itemsize, slot in zip(manifest.outputs, itemsizes, dim_slots, strict=False)
        ),
        *(_buffer(program.constants[start : start + size]) for start, size in manifest.constants),
        *(
            _buffer(bytes([fill]) * size if start is None else program.constants[start:][:size])
            for _, size, fill, start in manifest.variables
        ),
        *(_buffer(unwritten(temporary.size)) for temporary in manifest.temporaries),
    ]
    table = np.zeros(manifest.table_slots, np.int64)
    input_dims = [size for array in inputs for size in array.shape]
    table[manifest.first_input_dim_slot : manifest.first_output_dim_slot] = input_dims
    other_slots = table[len(buffers) :]
    layout = _words(len(buffers), len(table), manifest.host_slot, manifest.block_count)
    request = b"".join([layout, other_slots.tobytes(), *buffers])
    with TemporaryDirectory() as folder:
        source, binary = Path(folder, name), Path(folder, "program")
        source.write_bytes(code)
        _checked([*compiler, source, HARNESS, "-o", binary, "-lm"])
        reply = io.BytesIO(_checked([*emulator, binary], request))
    status, *other_slots[:] = np.frombuffer(reply.read(8 + other_slots.nbytes), np.int64).tolist()
    if status:
        raise ProgramFailedError(status, *table[manifest.first_fault_slot :][:FAULT_SLOTS].tolist())
    shapes = [table[first:end] for first, end in pairwise(dim_slots)]
    return [
        np.frombuffer(reply.read(shape.prod() * itemsize), port.dtype.numpy).reshape(shape)
        for port, shape, itemsize in zip(manifest.outputs, shapes, itemsizes, strict=True)
    ]


def _buffer(content, itemsize=0, first_dim_slot=0, rank=0):
    return _words(len(content), itemsize, first_dim_slot, rank) + bytes(content)


def _words(*numbers):
    return np.array(numbers, np.int64).tobytes()


def _checked(command, request=b""):
    done = subprocess.run(command, input=request, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[:4000]
    return done.stdout


def side_by_side(cases):
    """Joins independent cases into one model, so that one program runs them all."""
    graphs = [case.model.main for case in cases]
    parts = (
        tuple(item for graph in graphs for item in getattr(graph, part))
        for part in ("inputs", "outputs", "nodes")
    )
    return Case(Model((Graph(*parts),)), [array for case in cases for array in case.inputs])
