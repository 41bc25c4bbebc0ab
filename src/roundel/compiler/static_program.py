"""Compiles a program for export, with a fixed offset in one arena for every buffer."""

from collections.abc import Callable
from typing import NamedTuple

from roundel.compiler.build_program import build_program
from roundel.compiler.channel_pruning import without_unread_channels
from roundel.compiler.lower import lower_graph
from roundel.compiler.memory.arena import Usage
from roundel.compiler.memory.greedy import aligned
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.memory.loop_sinking import with_projections_in_loops
from roundel.compiler.memory.node_order import min_peak_memory_order
from roundel.compiler.program import Program
from roundel.compiler.schedule.cache_fusion import fuse_for_cache
from roundel.compiler.schedule.ram_budget import RamPlan, RamScheduler
from roundel.errors import OptionError, shortened
from roundel.ir import Dim, Graph
from roundel.lang.targets import Target
from roundel.passes.pipeline import for_session

_TENSORS_NAMED = 4
_NAME_LENGTH = 60


class StaticProgram(NamedTuple):
    program: Program
    #: The offset in the arena of each input, output and temporary, by its slot in the program.
    offsets: dict[int, int]
    #: Variables are not in the arena.
    arena_bytes: int
    #: The memory in use during each of the manifest's steps.
    usage: list[Usage]


def compile_static(
    graph: Graph,
    target: Target,
    *,
    ram: int | None = None,
    any_weights: bool = False,
    largest: Callable[[Dim], int] | None = None,
) -> StaticProgram:
    """Compiles a linked, simplified graph whose shapes are static and whose nodes have kernels.

    `ram` is the most that the arena and the variables may take together. With `any_weights`, the
    layers keep their shapes whatever their weights are. May raise `NeedsStaticShapeError`.
    Shapes may be symbolic if `largest` bounds each size. No steps are then fused by rows.
    """
    target = target.with_strict_floats(graph.strict).with_options(any_weights=any_weights)
    graph = for_session(graph)
    graph = graph if any_weights else without_unread_channels(graph)
    graph = with_projections_in_loops(graph) if target.options.minimize_ram else graph
    lowered = lower_graph(min_peak_memory_order(graph), target)
    lowered.placement.largest = largest
    if ram is None and not target.options.minimize_ram and not largest:
        lowered = fuse_for_cache(lowered, target)
    scheduler = RamScheduler(lowered, target.options.alignment)
    if ram is None:
        fuses_rows = target.options.minimize_ram and not largest
        plan = scheduler.by_default() if fuses_rows else scheduler.unfused()
    else:
        variables = (tensor for tensor in Liveness(lowered.steps).ranges if tensor.is_variable)
        state = sum(aligned(tensor.size_in_bytes, target.options.alignment) for tensor in variables)
        limit = (ram - state) // target.options.alignment * target.options.alignment
        plan = scheduler.unfused() if largest else scheduler.within(limit)
        if plan.arena.size + state > ram:
            raise _ram_too_small(ram, state, plan)
    program = build_program(plan.graph, target, in_place=False)
    offsets = {program.slots[tensor]: offset for tensor, offset in plan.arena.offsets.items()}
    return StaticProgram(program, offsets, plan.arena.size, plan.arena.usage())


def _ram_too_small(ram: int, state: int, plan: RamPlan) -> OptionError:
    problem = f"{ram:,} bytes of RAM are too few: the least is {plan.arena.size + state:,}"
    steps = zip(plan.graph.steps, plan.arena.usage(), strict=True)
    if fullest := max(steps, key=lambda both: both[1].size, default=None):
        step, (_, buffers) = fullest
        named = [
            f"{repr(shortened(name, _NAME_LENGTH)) if name else 'scratch'} ({size:,})"
            for name, size in buffers
        ]
        held = ", ".join(named[:_TENSORS_NAMED])
        if len(named) > _TENSORS_NAMED:
            held += " and more"
        problem += f", which is set by {shortened(step.info.label, 100)} with {held}"
    if state:
        problem += f", beside {state:,} of variables"
    return OptionError(problem)
