"""Compares two language models on a text, for `roundel diff --text`."""

from collections.abc import Mapping
from pathlib import Path

import typer

from roundel.cli.console import counted, progress, say, show_json, show_table


def text_in_data(model: Path, data: list[Path] | None) -> Path | None:
    """Returns the .txt file in --data if the model is a language model.

    For any other model, a .txt file is a list of samples.
    """
    if not data or len(data) > 1 or data[0].suffix.lower() != ".txt":
        return None
    from roundel.api.model import model_file
    from roundel.llm.metadata import is_language_model

    return data[0] if is_language_model(model_file(model).metadata) else None


def refuse_unused(options: Mapping[str, object]) -> None:
    for flag, value in options.items():
        if value is not None:
            raise typer.BadParameter(f"{flag} does not apply to a comparison on a text")


def diff_text(
    first: Path, second: Path, text: Path, window: int | None, limit: int | None, as_json: bool
) -> None:
    from roundel.api import language

    with progress("Comparing") as advance:
        result = language.diff_text(
            first, second, text, window=window, limit=limit, progress=advance
        )
    if as_json:
        show_json(result.to_json())
        return
    tokens = counted(result.tokens, "token")
    say(f"{second} against {first}, on {tokens} in windows of {result.window:,}", "bold")
    say()
    before, after = result.perplexity
    distance = f"{result.kl_divergence:.3g}", f"{result.top1_match:.1%}"
    show_table(
        ["Model", ">Perplexity", ">Change", ">KL divergence", ">Top-1 agreement"],
        [
            [first, f"{before:,.3f}", "", "", ""],
            [second, f"{after:,.3f}", f"{after / before - 1:+.2%}", *distance],
        ],
    )
