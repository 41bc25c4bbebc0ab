"""The `chat` command holds a conversation with a language model."""

from pathlib import Path
from typing import Annotated

import typer

from roundel.cli import options
from roundel.cli.console import progress
from roundel.cli.language import flags


def chat(
    context: typer.Context,
    model: flags.ModelPath,
    system: flags.System = None,
    history: Annotated[
        Path | None,
        options.option("--history", "FILE", "Continue the chat in this JSON file, and save it."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        options.option("--max-tokens", "N", "The most tokens in a reply. Default: any.", min=0),
    ] = None,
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
    """Chat with a language model. Each line of input is a message, and /help lists the commands.

    Example: roundel chat smol.circle --system "Be brief." --history chat.json
    """
    from roundel.api.language import LanguageModel
    from roundel.cli.language.chat_loop import ChatLoop
    from roundel.cli.language.history import History

    keywords = flags.reply_options(context)
    saved = History(history, keywords.pop("system"))
    with progress("Opening"):
        opened = LanguageModel(model, threads, target=target)
        # This runs nothing, but finds a bad option before the user has typed a message.
        opened.generate([{"role": "user", "content": "Hi"}], **keywords)
    # Likewise for a file that cannot be written.
    saved.set(saved.messages)
    ChatLoop(opened, keywords, saved, as_json=as_json).run()
