"""Prints how soon a second turn starts, and what speculation and a schema do to the decoding speed.

Usage: python benchmarks/conversations.py [MODEL] [--folder FOLDER]
The default model is SmolLM2-135M in q4_0. Exits with status 1 if a figure misses its goal.
"""

import argparse
import inspect
import textwrap
from pathlib import Path
from time import perf_counter
from typing import Any

from common.command import add_folder_option, finish
from common.language_files import HUB_NAME

import roundel

CONVERSATION_TOKENS = 2000
MAX_SECOND_TURN = 0.15
REPLY_TOKENS = 96
TURNS = 3
#: Python's own texts are at hand wherever this runs.
PROSE = " ".join((inspect.getdoc(textwrap.TextWrapper) or "").split())
CODE = inspect.getsource(textwrap.indent)
TASKS = {
    "Edit code": f"Rename `prefix` to `margin` in this function:\n\n{CODE}",
    "Correct a text": f"Repeat this text with any mistakes corrected:\n\n{PROSE[:600]}",
    "Summarize": f"Summarize this:\n\n{PROSE}",
    "Answer a question": "Why is the sky blue?",
    "Write a story": "Write a story about a lighthouse keeper.",
}
SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "story": {"type": "string", "minLength": 400}},
    "required": ["title", "story"],
}


def first_piece_seconds(model: roundel.LanguageModel, messages: Any) -> tuple[float, Any]:
    began = perf_counter()
    reply = model.generate(messages, max_tokens=32, temperature=0)
    next(reply)
    return perf_counter() - began, reply.to_json()


def second_turn(path: Path, threads: int) -> list[str]:
    model, source = roundel.LanguageModel(path, threads), inspect.getsource(textwrap)
    length = 8000
    for _ in range(4):
        length = length * CONVERSATION_TOKENS // len(model.generate(source[:length]).prompt_tokens)
    messages = [{"role": "user", "content": f"{source[:length]}\n\nWhat does this code do?"}]
    first_seconds, first = first_piece_seconds(model, messages)
    messages.append({"role": "assistant", "content": first["text"]})
    messages.append({"role": "user", "content": "Which options does it have?"})
    second_seconds, second = first_piece_seconds(model, messages)
    _, fresh = first_piece_seconds(roundel.LanguageModel(path, threads), messages)
    ratio, is_same = second_seconds / first_seconds, second["tokens"] == fresh["tokens"]
    print(
        f"A first turn of {len(first['prompt_tokens']):,} tokens starts its reply in "
        f"{first_seconds:.2f} s, and the second, with {len(second['prompt_tokens']):,}, in "
        f"{second_seconds * 1000:.0f} ms ({ratio:.3f} of that). "
        f"Its reply is {'the same as' if is_same else 'not'} a fresh start's."
    )
    missed = [] if ratio < MAX_SECOND_TURN else ["the second turn's time"]
    return missed if is_same else [*missed, "the second turn's reply"]


def best_replies(model: roundel.LanguageModel, prompt: str, *variants: dict[str, Any]) -> list[Any]:
    """Returns the fastest reply for each set of options, which take turns."""
    turns = [
        [
            model.generate(prompt, max_tokens=REPLY_TOKENS, temperature=0, **options).to_json()
            for options in variants
        ]
        for _ in range(TURNS)
    ]
    return [max(each, key=lambda r: r["tokens_per_second"]) for each in zip(*turns, strict=True)]


def decoding(path: Path, threads: int) -> list[str]:
    model, missed = roundel.LanguageModel(path, threads), []
    print("\n| Task | Tokens | Guessed | Tokens/s one by one | With speculation | Gain |")
    print("|---" + "|--:" * 5 + "|")
    for task, prompt in TASKS.items():
        plain, fast = best_replies(model, prompt, {"speculate": False}, {})
        before, after = plain["tokens_per_second"], fast["tokens_per_second"]
        print(
            f"| {task} | {len(fast['tokens'])} | {fast['speculated_tokens']} | {before:.0f} "
            f"| {after:.0f} | {after / before:.2f}× |"
        )
        if plain["tokens"] != fast["tokens"]:
            missed.append(f"the same tokens with speculation, in {task!r}")
    variants = {"speculate": False}, {"speculate": False, "schema": SCHEMA}
    free, bound = best_replies(model, TASKS["Write a story"], *variants)
    kept = bound["tokens_per_second"] / free["tokens_per_second"]
    print(f"\nWith a JSON schema, decoding has {kept:.2f} of its speed.")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="?", help="a converted language model")
    add_folder_option(parser)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    path = arguments.model or arguments.folder / "language-q4_0.circle"
    if not arguments.model and not path.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        roundel.quantize(roundel.convert(HUB_NAME), to="q4_0").save(path)
    finish(second_turn(path, arguments.threads) + decoding(path, arguments.threads))


if __name__ == "__main__":
    main()
