"""Builds the steps of a `tokenizer.json` that checkpoints and GGUF files have in common."""

from typing import Any

Definition = dict[str, Any]
#: SentencePiece writes a space as this character.
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


def replacement(old: str, new: str) -> Definition:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def regex_split(pattern: str) -> Definition:
    """Returns a pre-tokenizer that makes each match a word of its own."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentencepiece_decoder(*, strips_prefix: bool) -> Definition:
    """`strips_prefix` removes the space that encoding puts before a text."""
    steps = [replacement(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}
