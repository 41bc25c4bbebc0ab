"""The `generate` command streams a language model's reply."""

import os
import sys
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress, show_json
from roundel.cli.language import flags
from roundel.cli.language.streaming import stream, summary
from roundel.errors import InputError


def generate(
    context: typer.Context,
    model: flags.ModelPath,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="The text to reply to. Without it, or as -, it is read from standard input.",
            show_default=False,
        ),
    ] = None,
    system: flags.System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[
        int, typer.Option(min=0, metavar="N", help="The maximum number of tokens to generate.")
    ] = 256,
    stop: flags.Stop = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    schema: flags.Schema = None,
    tools: flags.Tools = None,
    documents: flags.Documents = None,
    variables: flags.Variables = None,
    speculate: flags.Speculate = True,
    target: options.TargetName = "host",
    threads: options.Threads = 1,
    as_json: options.AsJson = False,
) -> None:
    """Stream a language model's reply to a prompt.

    Example: roundel generate smol.circle "What is the capital of France?" --max-tokens 64
    """
    if prompt and os.path.lexists(prompt) and not os.path.lexists(model):
        raise typer.BadParameter(f"there is no file {model}: give the model before the prompt")
    if prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("give a prompt after the model, or on standard input")
    from roundel.api.language import LanguageModel

    keywords = flags.reply_options(context)
    if prompt is None or prompt == "-":
        prompt = _standard_input()
    with progress("Opening"):
        reply = LanguageModel(model, threads, target=target).generate(prompt, **keywords)
    if as_json:
        with progress("Generating"):
            report = reply.to_json()
        show_json(report)
    else:
        stream(reply, is_json=schema is not None)
        print(summary(reply), file=sys.stderr)
    if schema is not None:
        # This fails if the JSON was cut short, which a script must not take for success.
        _ = reply.parsed


def _standard_input() -> str:
    from roundel.llm.text import text_in

    text = text_in(sys.stdin.buffer, "standard input") if sys.stdin else ""
    if not text.strip():
        raise InputError("standard input has no prompt")
    # Editors and `echo` end the last line, but that is no part of the prompt.
    return text.removesuffix("\n")
