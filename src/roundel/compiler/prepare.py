"""Generates the function that readies a program for the shapes of its inputs.

It gives the symbols their values, checks the guards, works out the outputs' shapes and lays out
the arena. So a new shape costs microseconds, and needs neither the compiler nor Python.
"""

from collections.abc import Sequence

from roundel.compiler.memory.greedy import lay_out_regions, plan_arena
from roundel.compiler.program import ALIGNMENT, POOL_SLOTS, SHAPES_REFUSED, Program
from roundel.compiler.table_code import TableCode
from roundel.ir import Dim, Symbol
from roundel.ir.dims import as_symbol, is_static
from roundel.lang import Builder, Function, Index, Value, maximum, select

PREPARE = "roundel_prepare"
#: The work of a program that loops, or whose sizes depend on data.
_UNBOUNDED_WORK = 1 << 62


def prepare_function(program: Program) -> Function:
    """Returns PREPARE, whose status is 0, SHAPES_REFUSED or HOST_FAILED."""
    builder, manifest = Builder(PREPARE, exported=True), program.manifest
    code = TableCode(builder, manifest)
    contradicted, first_broken = _bind_symbols(code), code.int64(0)
    for number, guard in reversed(list(enumerate(manifest.guards, 1))):
        first_broken = select(code.breaks(guard), number, first_broken)
    with builder.when(contradicted | (first_broken > 0)):
        code.store(manifest.first_fault_slot, select(contradicted, 0, first_broken))
        builder.return_(SHAPES_REFUSED)
    code.store_output_shapes(data_dependent=False)
    work: Dim = sum(step.work for step in manifest.steps)
    is_unbounded = manifest.loops or manifest.depends_on_data([work])
    if manifest.parallel_calls:
        _forget_call_times(code, None if is_unbounded else work)
    code.store(manifest.total_work_slot, _UNBOUNDED_WORK if is_unbounded else code.size(work))
    _lay_out_arena(code, program)
    builder.return_(0)
    return builder.function


def _forget_call_times(code: TableCode, work: Dim | None) -> None:
    """Clears the times by which calls decide on threads, unless the work is about what it was."""
    builder, manifest = code.builder, code.manifest
    before = (code.table + manifest.total_work_slot).load()
    now = code.int64(0 if work is None else code.size(work))
    first = manifest.first_pool_slot + POOL_SLOTS
    with (
        builder.when((2 * now > 3 * before) | (2 * before > 3 * now)),
        builder.loop(first, first + manifest.parallel_calls) as slot,
    ):
        (code.table + slot).store(code.int64(0))


def _bind_symbols(code: TableCode) -> Value:
    """Returns whether the inputs' shapes contradict those of the manifest."""
    manifest = code.manifest
    refused = code.builder.index(0).not_equal(0)
    bound: set[Symbol] = set()
    dims = (dim for port in manifest.inputs for dim in port.shape)
    for slot, dim in enumerate(dims, manifest.first_input_dim_slot):
        size = (code.table + slot).load()
        if (symbol := as_symbol(dim)) and symbol not in bound:
            bound.add(symbol)
            code.store(manifest.symbol_slots[symbol], size)
        else:
            refused |= size.not_equal(code.size(dim))
    for symbol, slot in manifest.symbol_slots.items():
        if symbol.definition:
            code.store(slot, code.derive(symbol, *map(code.size, symbol.definition[1:])))
    return refused


def _lay_out_arena(code: TableCode, program: Program) -> None:
    manifest = program.manifest
    slots = {
        slot: temporary
        for slot, temporary in enumerate(manifest.temporaries, manifest.first_temporary_slot)
        if slot not in program.blocks
    }
    temporaries = list(slots.values())

    def region_size(sizes: list[Dim]) -> Index:
        # A size in a branch that is not taken may even be negative.
        largest = code.int64(0)
        for size in sizes:
            largest = maximum(largest, code.size(size))
        return (largest + (ALIGNMENT - 1)) & -ALIGNMENT

    offsets: Sequence[Index]
    total: Index
    if is_static(temporary.size for temporary in temporaries):
        offsets, total = plan_arena(temporaries, {}, parallel=manifest.parallel_calls > 0)
    else:
        start: Index = 0
        offsets, total = lay_out_regions(temporaries, region_size, start)
    base = code.reserve(0, total)
    for slot, offset in zip(slots, offsets, strict=True):
        code.store(slot, base + offset)
