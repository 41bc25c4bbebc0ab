"""Describes each stage of compiling a model as plain data, for `roundel inspect --dump`.

The stages are those that a session runs. Nothing is executed, so any target can be shown.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from roundel.analysis.contents import options_of
from roundel.compiler.entry import program_functions
from roundel.compiler.memory.greedy import aligned, lay_out_regions, plan_arena
from roundel.compiler.memory.liveness import Liveness
from roundel.compiler.pipeline import Stages, run_stages_as_declared
from roundel.compiler.program import Call, Port, Temporary
from roundel.compiler.shape_actions import ShapeAction
from roundel.errors import OptionError
from roundel.ir import Dim, Graph, Tensor
from roundel.ir.dims import is_static, size_hint
from roundel.kernels.control import Tree, leaves
from roundel.kernels.gemm.microkernels.base import Microkernel
from roundel.kernels.gemm.tiling import Tile
from roundel.kernels.kernel import Kernel
from roundel.lang.print_llvm import print_llvm
from roundel.lang.targets import DEVICES, TARGETS, Target
from roundel.runtime.codegen import jit
from roundel.runtime.host import architecture, choose_target, target_name
from roundel.runtime.input_shapes import static_ports
from roundel.runtime.partitioned import needs_host, partition

Report = dict[str, Any]


def dump_stage(graph: Graph, stage: str, name: str) -> Report:
    """Returns one stage for each part of a linked graph, on the target of that name."""
    target = _any_target(name)
    parts = [
        _Describer(part, stages, target).part(stage) for part, stages in _compiled(graph, target)
    ]
    if stage == "memory":
        # Offsets exist only for definite sizes.
        static_ports([Port.of(tensor) for tensor in graph.inputs])
    return {"stage": stage, "target": target.isa.name, "parts": parts}


def _any_target(name: str) -> Target:
    """Returns a session's target by name, whether or not this CPU can run it."""
    name = target_name(name)
    if name in TARGETS:
        return TARGETS[name]
    if name != "host" and name not in DEVICES:
        raise OptionError(
            f"there is no target {name!r}", remedy=f"choose from {', '.join(TARGETS)}"
        )
    return choose_target(name)


def _compiled(graph: Graph, target: Target) -> Iterator[tuple[Graph, Stages | None]]:
    """Yields each part of the graph with its stages, if it can be compiled before it runs."""
    if stages := run_stages_as_declared(graph, target):
        yield graph, stages
        return
    for part in partition(graph):
        has_host_node = any(needs_host(node) and not node.subgraphs for node in part.nodes)
        yield part, None if has_host_node else run_stages_as_declared(part, target)


class _Describer:
    def __init__(self, graph: Graph, stages: Stages | None, target: Target) -> None:
        self._graph, self._stages, self._target = graph, stages, target
        compiled = stages.optimized if stages else graph
        #: The compiler names its symbols itself, but users know them by the names in the file.
        self._symbol_names: dict[str, str] = {}
        for tensor, declared in zip(compiled.inputs, graph.inputs, strict=True):
            for dim, declared_dim in zip(tensor.shape, declared.shape, strict=True):
                if not isinstance(dim, int):
                    self._symbol_names.setdefault(str(dim), str(declared_dim))

    def part(self, stage: str) -> Report:
        stages = self._stages
        if stages is None:
            return {"compiled": "at run time", "graph": self._describe_graph(self._graph)}
        symbols = sorted(stages.program.manifest.input_symbols)
        describe: dict[str, Callable[[], object]] = {
            "graph": lambda: self._describe_graph(stages.optimized),
            "groups": lambda: self._groups(stages),
            "memory": lambda: self._memory(stages),
            "llvm": lambda: _with_step_comments(
                self._llvm(stages), stages, r"define .*?@{}\(", ";"
            ),
            "asm": lambda: _with_step_comments(self._assembly(stages), stages, "_?{}:", "#"),
        }
        return {
            "compiled": "once",
            "inputs": [self._tensor(tensor) for tensor in stages.optimized.inputs],
            "examples": {self._dim(symbol.dim): size_hint(symbol.dim) for symbol in symbols},
            stage: describe[stage](),
        }

    def _dim(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        return re.sub(r"\w+", lambda word: self._symbol_names.get(word[0], word[0]), str(dim))

    def _tensor(self, tensor: Tensor | Port) -> Report:
        shape = [self._dim(dim) for dim in tensor.shape]
        return {"name": tensor.name, "dtype": str(tensor.dtype), "shape": shape}

    def _describe_graph(self, graph: Graph) -> Report:
        # Names may be empty or repeated, so each tensor that is not a constant gets a number.
        numbers: dict[Tensor, int] = {}

        def value(tensor: Tensor) -> Report:
            number = None if tensor.is_constant else numbers.setdefault(tensor, len(numbers))
            return {"id": number, **self._tensor(tensor), "constant": tensor.is_constant}

        inputs = [value(tensor) for tensor in graph.inputs]
        nodes = [
            {
                "operator": node.custom_code or node.op,
                "inputs": [None if tensor is None else value(tensor) for tensor in node.inputs],
                "outputs": [value(tensor) for tensor in node.outputs],
                "options": options_of(node),
                "subgraphs": [self._describe_graph(subgraph) for subgraph in node.subgraphs],
            }
            for node in graph.nodes
        ]
        return {
            "inputs": inputs,
            "nodes": nodes,
            "outputs": [value(tensor) for tensor in graph.outputs],
        }

    def _groups(self, stages: Stages) -> list[Report]:
        program = stages.program
        return [
            {
                "step": number,
                "operators": list(step.operators),
                "output": self._tensor(step.output),
                "macs": self._dim(step.macs),
                "kernels": [
                    {"function": name, "uses": list(_components(program.kernel_keys[name]))}
                    for name in dict.fromkeys(_functions(program.calls[number]))
                ],
            }
            for number, step in enumerate(program.manifest.steps)
        ]

    def _memory(self, stages: Stages) -> Report:
        program, manifest = stages.program, stages.program.manifest
        offsets, arena_bytes = _arena_plan(manifest.temporaries)
        step_starts = Liveness(stages.lowered.steps).starts
        first_slot = manifest.first_symbol_slot - len(manifest.temporaries)
        # A buffer holds several tensors in turn where steps work in place.
        tensors: dict[int, list[Report]] = {}
        for tensor, slot in program.slots.items():
            tensors.setdefault(slot - first_slot, []).append(self._tensor(tensor))
        buffers = [
            {
                "offset": offsets[number],
                "bytes": size_hint(temporary.size),
                "first_step": bisect_right(step_starts, temporary.first) - 1,
                "last_step": bisect_right(step_starts, temporary.last) - 1,
                "tensors": tensors[number],
            }
            for number, temporary in enumerate(manifest.temporaries)
        ]
        return {
            "arena_bytes": arena_bytes,
            "constant_bytes": len(program.constants),
            "variable_bytes": sum(variable.size for variable in manifest.variables),
            "buffers": buffers,
        }

    def _assembly(self, stages: Stages) -> str:
        isa = self._target.isa
        cross = isa.architecture not in ("", architecture())
        return jit.compile_assembly(self._llvm(stages), isa, cross=cross)

    def _llvm(self, stages: Stages) -> str:
        return print_llvm(program_functions(stages.program), self._target.isa)


def _with_step_comments(code: str, stages: Stages, definition: str, comment: str) -> str:
    """Puts a comment before each kernel's definition that names the steps which call it."""
    program = stages.program
    callers: dict[str, list[str]] = {}
    for number, step in enumerate(program.manifest.steps):
        for name in dict.fromkeys(_functions(program.calls[number])):
            callers.setdefault(name, []).append(f"step {number} ({' + '.join(step.operators)})")

    def commented(match: re.Match[str]) -> str:
        steps = callers.get(match[1])
        return f"{comment} Called by {', '.join(steps)}\n{match[0]}" if steps else match[0]

    return re.sub("^" + definition.format(r"(\w+)"), commented, code, flags=re.MULTILINE)


def _arena_plan(temporaries: Sequence[Temporary]) -> tuple[list[int], int]:
    """Returns the offsets and the size that `prepare` arrives at, for the symbols' hints."""
    if is_static(temporary.size for temporary in temporaries):
        return plan_arena(temporaries, {})
    return lay_out_regions(temporaries, lambda sizes: aligned(max(0, *map(size_hint, sizes))), 0)


def _functions(calls: Sequence[Tree[Call | ShapeAction]]) -> Iterator[str]:
    return (leaf.function for leaf in leaves(calls) if isinstance(leaf, Call))


def _components(kernel: object) -> Iterator[str]:
    """Yields the microkernel, the register tile and the inner kernels that a kernel is made of."""
    for field in fields(kernel) if is_dataclass(kernel) else ():
        value = getattr(kernel, field.name)
        if isinstance(value, Microkernel):
            yield type(value).__name__
        elif isinstance(value, Tile):
            sizes = (f"{name}={size}" for name, size in value._asdict().items() if size)
            yield f"tile {' '.join(sizes)}"
        for inner in value if type(value) is tuple else (value,):
            if isinstance(inner, Kernel):
                parts = ", ".join(_components(inner))
                yield f"{type(inner).__name__} ({parts})" if parts else type(inner).__name__
