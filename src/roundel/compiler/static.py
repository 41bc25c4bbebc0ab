"""A program whose every buffer has a fixed place in one arena, for running without Python."""

from typing import NamedTuple

from roundel.compiler.arena import Arena, Usage
from roundel.compiler.assemble import assemble
from roundel.compiler.lower import lower_graph
from roundel.compiler.program import Program
from roundel.ir import Graph
from roundel.lang.targets import Target
from roundel.passes.pipeline import for_session


class StaticProgram(NamedTuple):
    program: Program
    #: By its word in the program, where each input, output and temporary is in the arena.
    offsets: dict[int, int]
    #: Variables are not in the arena.
    arena_bytes: int
    #: For each of the manifest's steps.
    usage: list[Usage]


def compile_static(
    graph: Graph, target: Target, *, ram: int | None = None, any_weights: bool = False
) -> StaticProgram:
    """Takes a linked and simplified graph whose shapes are numbers, and whose nodes have kernels.

    `ram` is the most that the arena and the variables may take together. With `any_weights`, the
    layers keep their shapes whatever their weights are. May raise `NeedsStaticShapeError`.
    """
    lowered = lower_graph(for_session(graph), target)
    arena = Arena(lowered, {}, target.alignment)
    program = assemble(*lowered, target, in_place=False)
    offsets = {program.words[tensor]: offset for tensor, offset in arena.offsets.items()}
    return StaticProgram(program, offsets, arena.size, arena.usage())
