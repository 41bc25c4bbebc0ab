"""Turns a `.cfg` file into the steps to run. All are checked before the first one starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from roundel.compat.onecc.configuration import KNOWN_SECTIONS, STEPS, Configuration
from roundel.compat.onecc.importers import ImportBcq, ImportOnnx, ImportTf, ImportTflite
from roundel.compat.onecc.keys import Entries, Key, normalize_key, unknown
from roundel.compat.onecc.launchers import Backend, Codegen, Infer, Launcher, Profile
from roundel.compat.onecc.optimize import Optimize
from roundel.compat.onecc.package import Pack, Partition
from roundel.compat.onecc.presets import preset
from roundel.compat.onecc.pytorch import ImportPytorch
from roundel.compat.onecc.quantize import Quantize
from roundel.compat.onecc.tool import Tool, warn
from roundel.errors import OptionError, located, nearest_hint
from roundel.progress import Progress

_TOOL_TYPES: tuple[type[Tool], ...] = (
    *(ImportBcq, ImportOnnx, ImportPytorch, ImportTf, ImportTflite),
    *(Optimize, Quantize, Pack, Codegen, Profile, Partition, Infer),
)
TOOLS = {tool.name: tool for tool in _TOOL_TYPES}


class Overrides(NamedTuple):
    """The options on the command line, which take precedence over any file."""

    preset: str | None = None
    backend: str | None = None
    target: str | None = None
    verbose: bool = False


class ToolStep(NamedTuple):
    """A configured tool, with the environment to run it in."""

    tool: Tool
    #: Where the step is defined, for error messages.
    location: str
    environment: Mapping[str, str] = {}

    def run(self, progress: Progress) -> list[str]:
        """Runs the tool, and returns the lines to show."""
        with located(self.location), _with_environment(self.environment):
            return self.tool.perform(progress)


@contextmanager
def _with_environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def overlay(base: Entries, top: Entries) -> Entries:
    hidden = set(map(normalize_key, top))
    return {
        **{name: text for name, text in base.items() if normalize_key(name) not in hidden},
        **top,
    }


def build_tool(
    tool_type: type[Tool], entries: Entries, overrides: Overrides, arguments: Sequence[str] = ()
) -> Tool:
    """Builds a tool from its entries. `arguments` go to the program that a launcher starts."""
    if overrides.backend and overrides.target:
        raise OptionError("-b and -T cannot be used together")
    if tool_type is Optimize and overrides.preset:
        entries = overlay(preset(overrides.preset), entries)
    if issubclass(tool_type, Backend) and overrides.target:
        entries = overlay(entries, {"target": overrides.target})
    tool = tool_type.of(entries)
    if isinstance(tool, Backend):
        tool = tool.with_overrides(overrides.backend, arguments)
    elif isinstance(tool, Launcher):
        tool = replace(tool, arguments=arguments)
    return replace(tool, verbose=True) if overrides.verbose else tool


def entries_for(tool_type: type[Tool], configuration: Configuration, section: str) -> Entries:
    entries = configuration.section(section, tool_type.known_keys())
    if not issubclass(tool_type, Backend):
        return entries
    shared = configuration.optional_section("backend", ["target"])
    for name in (name for name in shared if normalize_key(name) != "target"):
        with located("[backend]"):
            raise unknown("key", name, ["target"])
    return overlay(shared, entries)


def plan_configuration(path: Path, overrides: Overrides) -> list[ToolStep]:
    configuration, steps = Configuration(path), []
    with located(path):
        enabled, included = _switches(configuration)
        _check_section_names(configuration, enabled)
        overrides = overrides._replace(preset=overrides.preset or included)
        if overrides.preset:
            preset(overrides.preset)
        environment = configuration.environment()
        for tool_type in (TOOLS[name] for name in STEPS if name in enabled):
            entries = entries_for(tool_type, configuration, tool_type.name)
            with located(f"[{tool_type.name}]"):
                tool = build_tool(tool_type, entries, overrides)
            steps.append(ToolStep(tool, f"{path}: [{tool_type.name}]", environment))
    if not steps:
        warn(f"{path}: [onecc] turns no step on")
    return steps


def _switches(configuration: Configuration) -> tuple[set[str], str | None]:
    """Returns the enabled tools and the preset. [one-build] is the old name of [onecc]."""
    is_old = "one-build" in configuration.sections and "onecc" not in configuration.sections
    tools = {normalize_key(name): name for name in TOOLS}
    section = "one-build" if is_old else "onecc"
    entries = configuration.section(section, [*tools, "include"])
    enabled, presets = set(), []
    with located(f"[{section}]"):
        for name, text in entries.items():
            if normalize_key(name) == "include":
                presets = text.replace(",", " ").split()
            elif normalize_key(name) not in tools:
                error = unknown("step", name, [*TOOLS, "include"])
                # ONE may have importers of a vendor's, which do no harm while they are off.
                if text.lower() != "false":
                    raise error
                warn(f"[{section}]: {error}")
            elif Key(name, bool).value(text):
                enabled.add(tools[normalize_key(name)])
        for name in presets:
            preset(name)
    if len(presets) > 1:
        warn(f"of the presets {' '.join(presets)}, only the last takes effect")
    return enabled, presets[-1] if presets else None


def _check_section_names(configuration: Configuration, enabled: set[str]) -> None:
    """Refuses a section name that looks like a typo of a missing section.

    Other unknown names only get a warning, since `-S` may select any section.
    """
    missing = [n for n in (*enabled, "environment", "backend") if n not in configuration.sections]
    for name in (name for name in configuration.sections if name not in KNOWN_SECTIONS):
        hint = nearest_hint(name, KNOWN_SECTIONS)
        if hint and hint == nearest_hint(name, missing):
            raise unknown("section", name, missing)
        warn(f"no step reads the section [{name:.80}]" + (f"; {hint}" if hint else ""))
