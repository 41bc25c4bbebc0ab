"""Builds a `Program` from lowered steps.

It packs the constants into one block, and gives every buffer and symbol a slot in the table.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from roundel.compiler.calls import CallTranslator
from roundel.compiler.lower import LoweredGraph
from roundel.compiler.memory.allocation import aligned_bytes
from roundel.compiler.memory.arena import is_in_arena
from roundel.compiler.memory.greedy import aligned, assign_regions
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.program import ALIGNMENT, Manifest, Port, Program, StateBuffer, Temporary
from roundel.ir import Dim, Shape, Symbol, Tensor
from roundel.ir.dims import free_symbols, in_dependency_order, size_hint
from roundel.lang.targets import Target

#: In the units of `StepInfo.work`. A longer program runs even its short calls on threads.
_LONG_PROGRAM_WORK = 25_000_000


def build_program(
    graph: LoweredGraph,
    target: Target,
    input_shapes: Sequence[Shape] | None = None,
    *,
    in_place: bool = True,
) -> Program:
    """Returns the program. With `in_place`, an output may reuse the buffer of a dead input.

    `input_shapes` has the inputs' own symbols, where guards have replaced some in the graph.
    """
    input_shapes = input_shapes or [tensor.shape for tensor in graph.inputs]
    input_symbols = free_symbols(dim for shape in input_shapes for dim in shape)
    liveness, interface = Liveness(graph.steps), {*graph.inputs, *graph.outputs}
    sizes = {
        tensor: graph.placement.size_in_bytes(tensor)
        for tensor in liveness.ranges
        if is_in_arena(tensor) and tensor not in interface
    }
    # A buffer that only one kernel touches is scratch, and each thread needs its own copy.
    scratch = {
        tensor: _padded(size)
        for tensor, size in sizes.items()
        if liveness.users[tensor] == 1 and target.options.threads > 1
    }
    sizes |= {tensor: size * target.options.threads for tensor, size in scratch.items()}
    data_sized = {t: size for t, size in sizes.items() if free_symbols([size]) - input_symbols}
    data_sized |= {
        tensor: graph.placement.size_in_bytes(tensor)
        for tensor in graph.outputs
        if free_symbols(tensor.shape) - input_symbols
    }
    is_long = sum(size_hint(step.info.work) for step in graph.steps) >= _LONG_PROGRAM_WORK
    translator = CallTranslator(target, scratch, data_sized, is_long)
    calls = tuple(translator.translate([step], "") for step in graph.steps)

    slots = {tensor: slot for slot, tensor in enumerate((*graph.inputs, *graph.outputs))}
    block = _ConstantBlock(target.options.alignment)
    constants, variables = _place_constants(liveness.ranges, slots, block)
    first_temporary = len(slots)
    overwritable = {t: inputs for t, inputs in liveness.overwritable.items() if t not in scratch}
    temporaries = _place_temporaries(sizes, liveness, overwritable if in_place else {}, slots)
    blocks = _assign_blocks({slots[t] for t in data_sized}, temporaries, first_temporary)

    extras = (symbol for _, symbols in translator.generated.values() for symbol in symbols)
    arguments = [symbol.dim for symbol in extras if symbol]
    operands = [dim for guard in graph.guards for dim in guard.operands]
    manifest = Manifest(
        tuple(
            Port.of(tensor)._replace(shape=shape)
            for tensor, shape in zip(graph.inputs, input_shapes, strict=True)
        ),
        tuple(map(Port.of, graph.outputs)),
        tuple(constants),
        tuple(variables),
        tuple(temporaries),
        (
            *_prepared_symbols([*arguments, *operands, *sizes.values()], input_symbols),
            *graph.bound_symbols,
        ),
        tuple(step.info for step in graph.steps),
        tuple(translator.faults),
        translator.loops,
        translator.parallel_calls,
        graph.guards,
        tuple(translator.guards),
        block_count=1 + len(set(blocks.values())),
    )
    kernels = {function.name: function for function, _ in translator.generated.values()}
    keys = {function.name: key for key, (function, _) in translator.generated.items()}
    return Program(manifest, block.write, kernels, calls, slots, keys, blocks)


def _prepared_symbols(used: Iterable[Dim], input_symbols: set[Symbol]) -> list[Symbol]:
    """Returns the inputs' symbols, and the derived ones that `prepare` can compute from them."""
    derived = (symbol for symbol in in_dependency_order(used) if symbol.definition)
    return [*sorted(input_symbols), *(s for s in derived if free_symbols([s.dim]) <= input_symbols)]


def _place_constants(
    tensors: Iterable[Tensor], slots: dict[Tensor, int], block: "_ConstantBlock"
) -> tuple[list[tuple[int, int]], list[StateBuffer]]:
    """Adds the slots of the constants and then of the variables."""
    constants, variables = [], []
    for tensor in tensors:
        if tensor not in slots and tensor.is_constant:
            slots[tensor] = len(slots)
            constants.append((block.reserve(tensor), tensor.size_in_bytes))
    for tensor in (tensor for tensor in tensors if tensor.is_variable):
        slots[tensor] = len(slots)
        initial = tensor.initial_bytes
        if isinstance(initial, int):
            fill, start = initial, None
        else:
            fill, start = 0, block.reserve(Tensor.constant("", initial))
        variables.append(StateBuffer(tensor.state_key, tensor.size_in_bytes, fill, start))
    return constants, variables


def _place_temporaries(
    sizes: Mapping[Tensor, Dim],
    liveness: Liveness,
    overwritable: Mapping[Tensor, Sequence[Tensor]],
    slots: dict[Tensor, int],
) -> list[Temporary]:
    """Adds the slots of the temporaries. A tensor that is computed in place shares its input's."""
    first_slot = len(slots)
    temporaries: list[Temporary] = []
    for tensor, size in sizes.items():
        first, last = liveness.ranges[tensor]
        for replaced in overwritable.get(tensor, ()):
            number = slots.get(replaced, -1) - first_slot
            if number < 0:
                continue
            if temporaries[number].size == size and temporaries[number].last == first:
                temporaries[number] = temporaries[number]._replace(last=last)
                break
        else:
            number = len(temporaries)
            temporaries.append(Temporary(size, first, last))
        slots[tensor] = first_slot + number
    return temporaries


def _assign_blocks(
    slots: set[int], temporaries: Sequence[Temporary], first_temporary: int
) -> dict[int, int]:
    """Gives each output among the slots its own block. Temporaries share theirs over time."""
    outputs = sorted(slot for slot in slots if slot < first_temporary)
    others = sorted(slots.difference(outputs))
    regions = assign_regions([temporaries[slot - first_temporary] for slot in others])
    blocks = {slot: block for block, slot in enumerate(outputs, 1)}
    first_shared = 1 + len(outputs)
    for slot, region in zip(others, regions, strict=True):
        blocks[slot] = first_shared + region
    return blocks


def _padded(size: Dim) -> Dim:
    """Pads per-thread scratch to prevent false sharing of cache lines."""
    return aligned(size) if isinstance(size, int) else size + ALIGNMENT


class _ConstantBlock:
    """Lays out the constants, then writes each straight to its final place.

    Weights are packed only at that point, a chunk at a time, so no second copy exists.
    """

    def __init__(self, alignment: int) -> None:
        self._alignment, self._size = alignment, 0
        self._starts: list[tuple[Tensor, int]] = []

    def reserve(self, constant: Tensor) -> int:
        start = self._size
        self._starts.append((constant, start))
        self._size = aligned(start + constant.size_in_bytes, self._alignment)
        return start

    def write(self) -> memoryview:
        block = aligned_bytes(self._size)
        for constant, start in self._starts:
            end = start + constant.size_in_bytes
            for piece in constant.chunks():
                stored = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
                block[start : start + stored.size] = stored
                start += stored.size
            assert start == end, constant
        return block.data.toreadonly()
