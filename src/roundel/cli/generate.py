"""The `generate` command streams a language model's reply."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundel.cli import options
from roundel.cli.console import counted, printable, progress, show_json

if TYPE_CHECKING:
    from roundel.api.language import Generation

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STOP_NOTES = {
    "max_tokens": " Stopped by --max-tokens.",
    "context": " Stopped at the end of the model's context.",
}


def generate(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A language model from roundel convert.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to reply to.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[
        int, typer.Option(min=0, metavar="N", help="The maximum number of tokens to generate.")
    ] = 256,
    temperature: Annotated[
        float | None,
        typer.Option(
            metavar="T",
            help="The sampling temperature; 0 always takes the likeliest token. "
            "Default: 0, or 0.8 with --top-p or --seed.",
        ),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Sample from the likeliest tokens whose probabilities sum to P."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Seed, to make sampling repeatable.")
    ] = None,
    target: options.TargetName = "host",
    threads: options.Threads = 1,
    as_json: options.AsJson = False,
) -> None:
    """Stream a language model's reply to a prompt.

    Example: roundel generate smol.circle "What is the capital of France?" --max-tokens 64
    """
    if os.path.lexists(prompt) and not os.path.lexists(model):
        raise typer.BadParameter(f"there is no file {model}: give the model before the prompt")
    from roundel.api.language import LanguageModel

    with progress("Opening"):
        reply = LanguageModel(model, threads, target=target).generate(
            prompt,
            system=system,
            raw=raw,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
        )
    if as_json:
        with progress("Generating"):
            report = reply.to_json()
        show_json(report)
        return
    try:
        for piece in reply:
            print(_terminal_safe(piece), end="", flush=True)
    finally:
        print(flush=True)
    print(_summary(reply), file=sys.stderr)


def _terminal_safe(text: str) -> str:
    """Escapes terminal control codes, and replaces characters that stdout cannot encode."""
    shown = _CONTROL_CODE.sub(lambda found: printable(found[0]), text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "replace").decode(encoding)


def _summary(reply: "Generation") -> str:
    def throughput(count: int, rate: float | None) -> str:
        return counted(count, "token") + (f" at {rate:,.1f} tokens/s" if rate else "")

    return (
        f"Prompt: {throughput(len(reply.prompt_tokens), reply.prompt_tokens_per_second)}. "
        f"Generation: {throughput(len(reply.tokens), reply.tokens_per_second)}."
        + _STOP_NOTES.get(reply.stop_reason or "", "")
    )
