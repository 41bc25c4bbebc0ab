"""Prints a compiler stage from `analysis.dump` as text."""

from collections.abc import Iterator
from typing import Any

from roundel.cli.console import printable
from roundel.ir.dims import format_shape

Report = dict[str, Any]

_LONGEST_NAME = 32


def show_dump(report: Report) -> None:
    stage, parts = report["stage"], report["parts"]
    mark = ";" if stage == "llvm" else "#"
    print(f"{mark} Target: {report['target']}")
    for number, part in enumerate(parts, 1):
        if len(parts) > 1:
            print(f"\n{mark} Part {number} of {len(parts)}")
        for note in _notes(part, stage):
            print(mark, printable(note))
        if stage not in part:
            lines = [f"{mark} {line}" for line in _graph_lines(part["graph"])]
        elif stage in _LINES:
            lines = list(_LINES[stage](part[stage]))
        else:
            # Generated code holds no text from the model.
            print(part[stage])
            continue
        for line in lines:
            print(printable(line))


def _notes(part: Report, stage: str) -> Iterator[str]:
    if part["compiled"] == "at run time":
        yield "Python drives this part, and compiles what it can once the shapes are known."
    elif part["examples"] and stage == "memory":
        values = ", ".join(f"{name} = {value}" for name, value in part["examples"].items())
        yield f"The arena is planned for each input shape. This plan is for {values}."


def _type(tensor: Report) -> str:
    return f"{tensor['dtype']}{format_shape(tensor['shape'])}"


def _typed(tensor: Report) -> str:
    """Returns the type and name. Converters join names into long ones, whose ends differ most."""
    name = tensor["name"]
    if len(name) > _LONGEST_NAME:
        name = "..." + name[-_LONGEST_NAME:]
    return f"{_type(tensor)} {name!r}"


def _operand(tensor: Report | None) -> str:
    if tensor is None:
        return "none"
    return f"const {_type(tensor)}" if tensor["constant"] else f"%{tensor['id']}"


def _graph_lines(graph: Report) -> Iterator[str]:
    yield from (f"input {_operand(tensor)}: {_typed(tensor)}" for tensor in graph["inputs"])
    for node in graph["nodes"]:
        outputs = ", ".join(map(_operand, node["outputs"]))
        types = ", ".join(map(_typed, node["outputs"]))
        call = f"{node['operator']}({', '.join(map(_operand, node['inputs']))})"
        yield f"{outputs} = {call} -> {types}" if outputs else call
        if node["options"]:
            yield "    " + " ".join(f"{name}={value}" for name, value in node["options"].items())
        for number, subgraph in enumerate(node["subgraphs"]):
            yield f"    subgraph {number}:"
            yield from (f"        {line}" for line in _graph_lines(subgraph))
    yield from (f"output {_operand(tensor)}: {_typed(tensor)}" for tensor in graph["outputs"])


def _group_lines(groups: list[Report]) -> Iterator[str]:
    for group in groups:
        yield f"step {group['step']}: {' + '.join(group['operators'])} -> {_typed(group['output'])}"
        for kernel in group["kernels"]:
            uses = ", ".join(kernel["uses"])
            yield f"    {kernel['function']}: {uses}" if uses else f"    {kernel['function']}"


def _memory_lines(memory: Report) -> Iterator[str]:
    yield (
        f"Arena: {memory['arena_bytes']:,} bytes. Outside it are the inputs, the outputs, "
        f"{memory['constant_bytes']:,} bytes of constants "
        f"and {memory['variable_bytes']:,} of variables."
    )
    if memory["buffers"]:
        yield f"{'Offset':>11} {'Bytes':>11}  {'Live steps':<10}  Tensors"
    for buffer in memory["buffers"]:
        steps = f"{buffer['first_step']}-{buffer['last_step']}"
        names = ", then ".join(
            _typed(t) if t["name"] else f"{_type(t)} scratch" for t in buffer["tensors"]
        )
        yield f"{buffer['offset']:>11,} {buffer['bytes']:>11,}  {steps:<10}  {names}"


_LINES: dict[str, Any] = {"graph": _graph_lines, "groups": _group_lines, "memory": _memory_lines}
