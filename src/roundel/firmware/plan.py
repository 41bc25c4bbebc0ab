"""Assigns a C name and a location (arena, state or flash) to each buffer of a static program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from roundel.compiler.memory.greedy import aligned
from roundel.compiler.program import Call, Manifest, Port
from roundel.compiler.shape_actions import ShapeAction
from roundel.compiler.static_program import StaticProgram
from roundel.firmware.ethos_u import NPU_ALIGNMENT, NpuCall
from roundel.firmware.lengths import Length
from roundel.firmware.operands import OperandGuard
from roundel.ir import Array, Symbol, Tensor
from roundel.ir.dims import evaluate, product, shape_hint, size_hint
from roundel.kernels.control import Tree, leaves
from roundel.kernels.lowering.tensor.custom_call import DirectCall
from roundel.lang.c.names import Namer, stem_of
from roundel.lang.targets import Target

#: The alignment that callers must give, as `malloc` does. More only makes wide vectors faster.
ALIGNMENT = 8
_MAX_CHANCE_BYTES, _MIN_SHARED_VALUES = 256, 16


class Status(IntEnum):
    OK = 0
    BAD_POINTER = 1
    DAMAGED_WEIGHTS = 2
    FOREIGN_WEIGHTS = 3
    BAD_LENGTH = 4
    NPU_FAILED = 5
    #: The first of a model's own faults. The others follow.
    FAULT = 16


class ArenaPort(NamedTuple):
    """An input or an output in the arena. Its shape and size are those at the maximum lengths."""

    #: As in "input0".
    label: str
    port: Port
    offset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_hint(self.port.shape)

    def shape_at(self, lengths: Mapping[Symbol, int]) -> tuple[int, ...]:
        return tuple(evaluate(dim, lengths) for dim in self.port.shape)

    @property
    def elements(self) -> int:
        return size_hint(product(self.shape))

    @property
    def size(self) -> int:
        return self.elements * self.port.dtype.numpy.itemsize


class CConstant(NamedTuple):
    name: str
    value: Array
    #: The name of the tensor, if the model has it just as it is.
    origin: str = ""


class StateVariable(NamedTuple):
    """A variable's location in the state. It starts as `initial`, or as its one byte repeated."""

    key: str
    offset: int
    size: int
    initial: CConstant


class Provenance(NamedTuple):
    """The release of Roundel and the model that an export comes from."""

    release: str
    model_hash: str


UNKNOWN_PROVENANCE = Provenance("unknown", "unknown")


@dataclass(frozen=True)
class ExportPlan:
    """The static program and the locations of its buffers, from which every file is printed."""

    name: str
    target: Target
    static: StaticProgram
    #: Whether the constants are in a file of their own.
    has_blob: bool
    #: One for each of the program's last outputs.
    guards: Sequence[OperandGuard] = ()
    provenance: Provenance = UNKNOWN_PROVENANCE
    #: The last parameters of NAME_run.
    lengths: Sequence[Length] = ()

    @cached_property
    def callees(self) -> list[object]:
        """Describes each call of code that the firmware supplies: a `UserCall` or an `NpuCall`."""
        kernels = self.static.program.kernel_keys.values()
        return [kernel.callee for kernel in kernels if isinstance(kernel, DirectCall)]

    @property
    def uses_npu(self) -> bool:
        return any(isinstance(callee, NpuCall) for callee in self.callees)

    @property
    def alignment(self) -> int:
        return NPU_ALIGNMENT if self.uses_npu else ALIGNMENT

    @property
    def macro(self) -> str:
        return self.name.upper()

    @property
    def manifest(self) -> Manifest:
        return self.static.program.manifest

    @property
    def arena_bytes(self) -> int:
        """The arena's size, which is at least 1 because C has no empty arrays."""
        return max(self.static.arena_bytes, 1)

    @property
    def state_bytes(self) -> int:
        return max(
            (variable.offset + variable.size for variable in self.variables.values()), default=0
        )

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes

    @property
    def constant_bytes(self) -> int:
        return sum(constant.value.nbytes for constant in self.arrays)

    @cached_property
    def inputs(self) -> list[ArenaPort]:
        return self._slots("input", self.manifest.inputs, 0)

    @cached_property
    def outputs(self) -> list[ArenaPort]:
        ports = self.manifest.outputs[: len(self.manifest.outputs) - len(self.guards)]
        return self._slots("output", ports, len(self.inputs))

    @property
    def guard_offsets(self) -> list[int]:
        first = len(self.inputs) + len(self.outputs)
        return [self.static.offsets[first + number] for number in range(len(self.guards))]

    @property
    def faults(self) -> list[str]:
        """What each status from FAULT on means: the kernels' faults, then the guards'."""
        found = (f"{node}: {problem.format(*'???')}" for node, problem, _ in self.manifest.faults)
        sizes = (f"{guard.place}: it needs {guard}" for guard in self.manifest.run_guards)
        return [*found, *sizes, *(guard.problem for guard in self.guards)]

    def _slots(self, side: str, ports: Sequence[Port], first: int) -> list[ArenaPort]:
        offsets = self.static.offsets
        return [ArenaPort(f"{side}{n}", port, offsets[first + n]) for n, port in enumerate(ports)]

    @cached_property
    def constants(self) -> dict[Tensor, CConstant]:
        """The constants, each named after its role in the first step that reads it.

        Equal ones are deduplicated, unless a blob may later replace them with different values.
        """
        program = self.static.program
        constants: dict[Tensor, CConstant] = {}
        equal: dict[object, CConstant] = {}
        namer = Namer()
        for step, tree in enumerate(program.calls):
            for call in calls_in(tree):
                parameters = program.kernels[call.function].parameters
                for (tensor, _), parameter in zip(call.buffers, parameters, strict=False):
                    value = tensor.value
                    if value is None or tensor in constants:
                        continue
                    may_differ = self.has_blob and _may_be_equal_by_chance(value)
                    key = tensor if may_differ else (value.dtype, value.tobytes())
                    if key not in equal:
                        name = namer(f"step{step}_{stem_of(parameter.name)}")
                        equal[key] = CConstant(name, value, tensor.name)
                    constants[tensor] = equal[key]
        return constants

    @cached_property
    def variables(self) -> dict[int, StateVariable]:
        """The variables by their slot in the program. Tensors with one key share a location."""
        manifest, block = self.manifest, self.static.program.constants
        first = len(manifest.inputs) + len(manifest.outputs) + len(manifest.constants)
        by_key: dict[str, StateVariable] = {}
        end = 0
        for key, size, fill, start in manifest.variables:
            if key not in by_key:
                initial = bytes([fill]) if start is None else block[start : start + size]
                constant = CConstant(f"variable{len(by_key)}", np.frombuffer(initial, np.uint8))
                by_key[key] = StateVariable(
                    key, aligned(end, self.target.options.alignment), size, constant
                )
                end = by_key[key].offset + size
        return {first + n: by_key[variable.key] for n, variable in enumerate(manifest.variables)}

    @property
    def state(self) -> list[StateVariable]:
        distinct = {variable.key: variable for variable in self.variables.values()}
        return [variable for variable in distinct.values() if variable.size]

    @cached_property
    def arrays(self) -> list[CConstant]:
        """The distinct constants that need a place in flash."""
        starts = (k.initial for k in self.state if self.has_blob or k.initial.value.size > 1)
        return list({c.name: c for c in (*self.constants.values(), *starts)}.values())


def _may_be_equal_by_chance(constant: Array) -> bool:
    """Large, varied constants are equal only because layers share them, as retrained ones will."""
    return constant.nbytes <= _MAX_CHANCE_BYTES or len(np.unique(constant)) < _MIN_SHARED_VALUES


def calls_in(tree: Sequence[Tree[Call | ShapeAction]]) -> Iterator[Call]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Call))
