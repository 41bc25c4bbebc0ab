"""Turns a workflow file into the steps to run. All are checked before the first one starts."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from roundel.compat.onecc.documents import JsonObject
from roundel.compat.onecc.keys import Key, Text, misspelling, normalize_key, unknown
from roundel.compat.onecc.plan import TOOLS, Overrides, ToolStep, build_tool, plan_configuration
from roundel.errors import FileError, OptionError, located

_WORKFLOW_KEYS = ("steps", "cfg-reference", "run-after")
_STEP_KEYS = ("one-cmd", "commands")


def plan_workflows(path: Path, overrides: Overrides) -> list[ToolStep]:
    for flag, value in (("-b", overrides.backend), ("-T", overrides.target)):
        if value:
            raise OptionError(f"{flag} goes with -C only", remedy="a workflow names its own")
    document, steps = JsonObject.read(path), list[ToolStep]()
    with located(path):
        workflows = {name: document.member(name) for name in document.names("workflows")}
        for name in _topological_order(workflows):
            with located(f"workflow {name!r:.80}"):
                steps += _steps(workflows[name], overrides, f"{path}: workflow {name!r:.80}")
    return steps


def _topological_order(workflows: dict[str, JsonObject]) -> list[str]:
    sorter = TopologicalSorter[str](dict.fromkeys(workflows, ()))
    for name, workflow in workflows.items():
        with located(f"workflow {name!r:.80}"):
            # An object may be a step that is off the list for now.
            workflow.check_keys(_WORKFLOW_KEYS, allow_objects=True)
            for earlier in workflow.names("run-after") if "run-after" in workflow else ():
                if earlier not in workflows:
                    raise unknown("listed workflow", earlier, workflows)
                sorter.add(name, earlier)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise FileError(f"its workflows wait for each other in a cycle: {cycle:.300}") from error


def _steps(workflow: JsonObject, overrides: Overrides, location: str) -> Iterator[ToolStep]:
    if "steps" in workflow and "cfg-reference" in workflow:
        raise FileError("it has both `steps` and `cfg-reference`", remedy="keep one of them")
    if "cfg-reference" in workflow:
        path = Key("path", Path).value(_text(workflow.member("cfg-reference")["path"]))
        yield from plan_configuration(Path(str(path)), overrides)
        return
    if "steps" not in workflow:
        remedy = misspelling("cfg-reference", workflow.entries)
        raise FileError("it has neither `steps` nor `cfg-reference`", remedy=remedy)
    tools = {normalize_key(name): tool for name, tool in TOOLS.items()}
    for name in workflow.names("steps"):
        step = workflow.member(name)
        with located(f"step {name!r:.80}"):
            step.check_keys(_STEP_KEYS)
            command = str(step["one-cmd"])
            if normalize_key(command) not in tools:
                raise unknown("tool", command, TOOLS)
            entries = {key: _text(value) for key, value in step.member("commands").entries.items()}
            tool = build_tool(tools[normalize_key(command)], entries, overrides)
        yield ToolStep(tool, f"{location}: step {name!r:.80}")


def _text(value: Any) -> Text:
    """Converts a JSON value to text. ONE takes only strings; numbers and booleans work here too."""
    return list(map(_scalar, value)) if isinstance(value, list) else _scalar(value)


def _scalar(value: Any) -> str:
    if isinstance(value, dict | list):
        raise FileError(f"a value should be text, but is {value!r:.60}")
    return "" if value is None else str(value).strip()
