"""Turns a `.cfg` file into the steps to run. All are checked before the first one starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from roundel.compat.onecc.configuration import KNOWN_SECTIONS, STEPS, Configuration
from roundel.compat.onecc.importing import ImportBcq, ImportOnnx, ImportTf, ImportTflite
from roundel.compat.onecc.keys import Entries, Key, folded, unknown
from roundel.compat.onecc.launching import Backend, Codegen, Infer, Launcher, Profile
from roundel.compat.onecc.optimizing import Optimize
from roundel.compat.onecc.packaging import Pack, Partition
from roundel.compat.onecc.presets import preset
from roundel.compat.onecc.quantizing import Quantize
from roundel.compat.onecc.tool import Tool, warn
from roundel.errors import OptionError, located, nearest_hint
from roundel.progress import Progress

_KINDS: tuple[type[Tool], ...] = (
    *(ImportBcq, ImportOnnx, ImportTf, ImportTflite),
    *(Optimize, Quantize, Pack, Codegen, Profile, Partition, Infer),
)
TOOLS = {tool.name: tool for tool in _KINDS}


class Choices(NamedTuple):
    """What the command line says, which wins over any file."""

    preset: str | None = None
    backend: str | None = None
    target: str | None = None
    verbose: bool = False


class Step(NamedTuple):
    tool: Tool
    #: Where it is written, for errors.
    place: str
    environment: Mapping[str, str] = {}

    def run(self, progress: Progress) -> list[str]:
        """Returns the lines to show."""
        with located(self.place), _exported(self.environment):
            return self.tool.perform(progress)


@contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def overlaid(below: Entries, above: Entries) -> Entries:
    hidden = set(map(folded, above))
    return {**{name: text for name, text in below.items() if folded(name) not in hidden}, **above}


def configured(
    kind: type[Tool], entries: Entries, choices: Choices, arguments: Sequence[str] = ()
) -> Tool:
    """`arguments` are for the program that a launcher starts."""
    if choices.backend and choices.target:
        raise OptionError("-b and -T cannot be used together")
    if kind is Optimize and choices.preset:
        entries = overlaid(preset(choices.preset), entries)
    if issubclass(kind, Backend) and choices.target:
        entries = overlaid(entries, {"target": choices.target})
    tool = kind.of(entries)
    if isinstance(tool, Backend):
        tool = tool.choosing(choices.backend, arguments)
    elif isinstance(tool, Launcher):
        tool = replace(tool, arguments=arguments)
    return replace(tool, verbose=True) if choices.verbose else tool


def entries_for(kind: type[Tool], configuration: Configuration, section: str) -> Entries:
    entries = configuration.section(section, kind.known_keys())
    if not issubclass(kind, Backend):
        return entries
    shared = configuration.optional_section("backend", ["target"])
    for name in (name for name in shared if folded(name) != "target"):
        with located("[backend]"):
            raise unknown("key", name, ["target"])
    return overlaid(shared, entries)


def plan_configuration(path: Path, choices: Choices) -> list[Step]:
    configuration, steps = Configuration(path), []
    with located(path):
        wanted, included = _switches(configuration)
        _check_section_names(configuration, wanted)
        choices = choices._replace(preset=choices.preset or included)
        if choices.preset:
            preset(choices.preset)
        environment = configuration.environment()
        for kind in (TOOLS[name] for name in STEPS if name in wanted):
            entries = entries_for(kind, configuration, kind.name)
            with located(f"[{kind.name}]"):
                tool = configured(kind, entries, choices)
            steps.append(Step(tool, f"{path}: [{kind.name}]", environment))
    if not steps:
        warn(f"{path}: [onecc] turns no step on")
    return steps


def _switches(configuration: Configuration) -> tuple[set[str], str | None]:
    """The tools that are on, and the preset. [one-build] is the section's earlier name."""
    is_old = "one-build" in configuration.sections and "onecc" not in configuration.sections
    tools = {folded(name): name for name in TOOLS}
    section = "one-build" if is_old else "onecc"
    entries = configuration.section(section, [*tools, "include"])
    wanted, presets = set(), []
    with located(f"[{section}]"):
        for name, text in entries.items():
            if folded(name) == "include":
                presets = text.replace(",", " ").split()
            elif folded(name) not in tools:
                error = unknown("step", name, [*TOOLS, "include"])
                # ONE may have importers of a vendor's, which do no harm while they are off.
                if text.lower() != "false":
                    raise error
                warn(f"[{section}]: {error}")
            elif Key(name, bool).value(text):
                wanted.add(tools[folded(name)])
        for name in presets:
            preset(name)
    if len(presets) > 1:
        warn(f"of the presets {' '.join(presets)}, only the last takes effect")
    return wanted, presets[-1] if presets else None


def _check_section_names(configuration: Configuration, wanted: set[str]) -> None:
    """Any name may serve `-S`, so one is wrong only if it is like a section that is missed."""
    missed = [n for n in (*wanted, "environment", "backend") if n not in configuration.sections]
    for name in (name for name in configuration.sections if name not in KNOWN_SECTIONS):
        hint = nearest_hint(name, KNOWN_SECTIONS)
        if hint and hint == nearest_hint(name, missed):
            raise unknown("section", name, missed)
        warn(f"no step reads the section [{name:.80}]" + (hint and f"; {hint}"))
