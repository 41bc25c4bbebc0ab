"""Declares the options that `generate` and `chat` share, and reads their values."""

import inspect
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from roundel.cli.options import option
from roundel.errors import located

ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A language model from roundel convert, or a GGUF file."),
]
System = Annotated[str | None, option("--system", "TEXT", "The system prompt.")]
Stop = Annotated[
    list[str] | None, option("--stop", "TEXT", "End the reply before this text. May be repeated.")
]
Temperature = Annotated[
    float | None,
    option(
        "--temperature",
        "T",
        "The sampling temperature; 0 always takes the likeliest token. Default: the checkpoint's; "
        "else 0, or 0.8 with --top-k, --top-p, --min-p or --seed.",
    ),
]
TopK = Annotated[
    int | None, option("--top-k", "K", "Sample from the K likeliest tokens; 0 for all.", min=0)
]
TopP = Annotated[
    float | None,
    option("--top-p", "P", "Sample from the likeliest tokens whose probabilities sum to P."),
]
MinP = Annotated[
    float | None,
    option("--min-p", "P", "Sample from the tokens at least P times as likely as the likeliest."),
]
RepetitionPenalty = Annotated[
    float | None,
    option("--repetition-penalty", "R", "Above 1, such as 1.1, makes repeated tokens less likely."),
]
Seed = Annotated[int | None, option("--seed", "N", "Seed, to make sampling repeatable.", min=0)]
Schema = Annotated[
    str | None, option("--schema", "JSON", "A JSON schema that the reply must fit, or its file.")
]
Tools = Annotated[
    str | None, option("--tools", "JSON", "A list of tools that the model may call, or its file.")
]
Documents = Annotated[
    str | None, option("--documents", "JSON", "A list of documents to answer from, or its file.")
]
Variables = Annotated[
    list[str] | None,
    option(
        "--var",
        "NAME=VALUE",
        "Set a variable of the chat template, such as enable_thinking=false. May be repeated.",
    ),
]
Speculate = Annotated[
    bool,
    option(
        "--speculate/--no-speculate",
        None,
        "Guess tokens from the text so far, which speeds up quoting and never changes the reply. "
        "Default: on.",
    ),
]

_CONSTANTS = {"true": True, "false": False, "none": None}


def reply_options(context: typer.Context) -> dict[str, Any]:
    """Returns the keywords of `LanguageModel.generate` that a command's options stand for."""
    from roundel.api.language import LanguageModel

    keywords = inspect.signature(LanguageModel.generate).parameters.keys() - {"variables"}
    given = {name: context.params[name] for name in keywords & context.params.keys() - {"prompt"}}
    for name in ("schema", "tools", "documents"):
        if given[name] is not None:
            given[name] = _json_value(f"--{name}", given[name])
    for setting in context.params["variables"] or ():
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not name or not equals:
            raise typer.BadParameter(f"--var is {setting!r:.60}, but must be NAME=VALUE")
        if name in keywords:
            raise typer.BadParameter(f"{name} is an option, which --var cannot set")
        given[name] = _variable_value(value)
    return given


def _json_value(flag: str, argument: str) -> Any:
    from roundel.formats.documents import parse_json, read_document

    if argument.lstrip().startswith(("{", "[")) and not os.path.lexists(argument):
        place, content = flag, os.fsencode(argument)
    else:
        place, content = argument, read_document(argument)
    with located(place):
        return parse_json(content)


def _variable_value(text: str) -> Any:
    """Reads JSON, or Python's spelling of its constants. Anything else is text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _CONSTANTS.get(text.lower(), text)
