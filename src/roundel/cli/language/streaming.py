"""Prints a reply as it comes, and sums it up."""

import json
import re
import sys
from typing import TYPE_CHECKING

from roundel.cli.console import counted, printable

if TYPE_CHECKING:
    from roundel.api.language import Generation

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STOP_NOTES = {
    "max_tokens": "Stopped by --max-tokens.",
    "context": "Stopped at the end of the model's context.",
}


def stream(reply: "Generation", *, is_json: bool) -> None:
    try:
        for piece in reply:
            print(terminal_safe(piece, is_json=is_json), end="", flush=True)
    finally:
        print(flush=True)


def terminal_safe(text: str, *, is_json: bool = False) -> str:
    """Escapes terminal control codes, and replaces characters that stdout cannot encode."""

    def escaped(found: re.Match[str]) -> str:
        return json.dumps(found[0])[1:-1] if is_json else printable(found[0])

    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL_CODE.sub(escaped, text).encode(encoding, "replace").decode(encoding)


def summary(reply: "Generation") -> str:
    def throughput(count: int, rate: float | None) -> str:
        return counted(count, "token") + (f" at {rate:,.1f} tokens/s" if rate else "")

    return (
        f"Prompt: {throughput(len(reply.prompt_tokens), reply.prompt_tokens_per_second)}. "
        f"Generation: {throughput(len(reply.tokens), reply.tokens_per_second)}. "
        + STOP_NOTES.get(reply.stop_reason or "", "")
    ).rstrip()
