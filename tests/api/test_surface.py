"""docs/api.md lists exactly the public names, signatures and flags, so a change shows there."""

import inspect
import re
import tomllib
from pathlib import Path

import pytest
import typer

import roundel
from roundel.cli.main import app
from roundel.extras import EXTRAS

ROOT = Path(__file__).parents[2]
API = (ROOT / "docs" / "api.md").read_text()
COMMANDS = typer.main.get_command(app).commands
DATA_FLAGS = re.findall(r"`(-[\w-]+)`", re.search(r"The \[data options].*?`\. ", API, re.S)[0])


def rows(heading):
    """The cells of the first table below a heading."""
    table = re.search(rf"^#+ {heading}\n.*?\n\|---.*?\n(.*?)\n\n", API, re.M | re.S)[1]
    return [line.strip("| ").split(" | ") for line in table.splitlines()]


def spans(text):
    return re.findall(r"`(.*?)`", text)


def format_signature(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature([p for p in bare if p.name != "self"]))
    return name + text.replace("'", '"')


def members(kind):
    """Methods with their signatures, properties, and the attributes that it declares."""
    declared = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    for name in {*dir(kind), *declared} - set(dir(tuple)):
        member = getattr(kind, name, None)
        if not name.startswith("_"):
            yield format_signature(name, member) if inspect.isroutine(member) else name


def test_the_functions_and_classes_are_those_listed():
    listed = [span for row in rows("Python") + rows("Errors") for span in spans(row[0])]
    made_by_users = {"Data", "LanguageModel", "Session"}
    actual = [
        format_signature(name, thing)
        if inspect.isfunction(thing) or name in made_by_users
        else name
        for name in roundel.__all__
        for thing in [getattr(roundel, name)]
    ]
    assert sorted(listed) == sorted([*actual, "compat.onert", "__version__"])


def test_their_members_are_those_listed():
    listed = [span for row in rows("Members") for span in spans(row[0])]
    kinds = [kind for name in roundel.__all__ if inspect.isclass(kind := getattr(roundel, name))]
    actual = [
        f"{kind.__name__}.{member}"
        for kind in kinds
        if not issubclass(kind, Exception)
        for member in members(kind)
    ]
    qualified, owner = [], ""
    for span in listed:
        # A span that starts with a dot belongs to the class before it.
        owner = span.partition(".")[0] or owner
        qualified.append(f"{owner}.{span.partition('.')[2]}")
    assert sorted(qualified) == sorted(actual)


def test_the_commands_and_flags_are_those_listed():
    listed = {
        spans(usage)[0].split()[1]: sorted(spans(flags) + DATA_FLAGS * ("data options" in flags))
        for usage, _, flags in rows("Commands")
    }
    actual = {
        name: sorted(f for p in command.params for f in p.opts + p.secondary_opts if f[0] == "-")
        for name, command in COMMANDS.items()
    }
    assert listed == actual


def test_a_short_flag_means_the_same_in_every_command():
    pairs = {
        tuple(sorted(parameter.opts, key=len))
        for name, command in COMMANDS.items()
        for parameter in command.params
        if name != "onecc" and re.search(r"(^| )-\w", " ".join(parameter.opts))
    }
    assert pairs == {("-d", "--data"), ("-i", "--input"), ("-o", "--output")}


#: Arguments that are objects, or that the command spells in another way.
UNLIKE_A_FLAG = {
    "convert": {"model", "example", "example_kwargs", "dynamic_shapes", "progress"},
    "diff": {"first", "second", "executor", "progress"},
    "export": {"model", "build_system", "progress"},
    "optimize": {"model"},
    "pack": {"models", "connections"},
    "partition": {"model"},
    "quantize": {"model", "executor", "progress"},
    "train": {"model", "progress", "more"},
    "generate": {"model", "prompt", "options"},
}


@pytest.mark.parametrize("name", UNLIKE_A_FLAG)
def test_pythons_arguments_are_named_for_the_flags(name):
    flags = {flag[2:].replace("-", "_") for p in COMMANDS[name].params for flag in p.opts}
    flags |= {flag + plural for flag in flags for plural in ("s", "es")}
    assert set(inspect.signature(getattr(roundel, name)).parameters) - flags == UNLIKE_A_FLAG[name]


def test_the_install_hints_have_the_projects_requirements():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras.pop("all") == [f"roundel[{','.join(sorted(EXTRAS.keys() - {'torch'}))}]"]
    del extras["dev"]
    stated = {name: [line.partition(";")[0] for line in lines] for name, lines in extras.items()}
    assert stated == {name: list(modules.values()) for name, modules in EXTRAS.items()}
