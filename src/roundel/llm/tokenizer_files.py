"""Merges a checkpoint's tokenizer, template and generation files into a model's metadata.

Where the files overlap or disagree, the result is that of `transformers`.
"""

import json
from collections.abc import Iterable
from itertools import count, product
from typing import Any

from roundel.llm.checkpoint import TOOL_TEMPLATE, Checkpoint
from roundel.llm.decoding.sampling import SamplingSettings
from roundel.llm.metadata import LanguageMetadata, pack_tokenizer, read_sampling
from roundel.llm.settings import JsonSettings
from roundel.llm.tokenizer import Tokenizer
from roundel.llm.tokenizer_classes import tokenizer_class
from roundel.llm.tokenizer_steps import Definition

#: In the order in which those that the vocabulary lacks are added to it.
_NAMED_TOKENS = tuple(f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
#: What `transformers` samples with, where a checkpoint asks for sampling and says no more.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}

#: An entry of `added_tokens` in a `tokenizer.json`, without its number.
AddedToken = dict[str, Any]


def read_language(checkpoint: Checkpoint, config: JsonSettings, context: int) -> LanguageMetadata:
    definition = dict(checkpoint.settings("tokenizer.json").entries)
    original = Tokenizer(json.dumps(definition))
    options = checkpoint.settings("tokenizer_config.json", optional=True)
    overrides = JsonSettings("special_tokens_map.json", {})
    # Only a checkpoint from before `added_tokens_decoder` has its older files read.
    if is_old := "added_tokens_decoder" not in options.entries:
        overrides = checkpoint.settings(overrides.name, optional=True)
    defaults = {}
    if chosen := tokenizer_class(definition, config, options):
        chosen.apply(definition, options)
        defaults = chosen.special_tokens
    named = _named_tokens(JsonSettings("the tokenizer's class", defaults), options, overrides)
    special = {name: token["content"] for name, token in named.items()}
    implied = [*named.values(), *_extra_tokens(options, overrides)]
    listed = _old_tokens(checkpoint, original, implied) if is_old else _listed_tokens(options)
    for token in listed:
        token["special"] |= token["content"] in special.values()
    _add_tokens(definition, original, listed, implied)

    text = json.dumps(definition, separators=(",", ":"))
    tokenizer = Tokenizer(text)
    generation = checkpoint.settings("generation_config.json", optional=True)
    stops = {*config.tokens("eos_token_id"), *generation.tokens("eos_token_id")}
    if "eos_token" in special and (end := tokenizer.token(special["eos_token"])) is not None:
        stops.add(end)
    templates = _chat_templates(checkpoint, options)
    return LanguageMetadata(
        context,
        tuple(sorted(stops)),
        templates.get("default", ""),
        special,
        pack_tokenizer(text),
        _sampling(generation),
        templates.get("tool_use", ""),
    )


def _added_token(settings: JsonSettings, key: str, *, special: bool) -> AddedToken:
    """Reads an entry that is a token's text, or an object with its `content` and flags."""
    if not isinstance(settings.get(key), dict):
        settings = JsonSettings(settings.name, {key: {"content": settings.text(key)}})
    described = settings.section(key)
    token: AddedToken = {flag: described.flag(flag) for flag in _TOKEN_FLAGS}
    token["special"] |= special
    if described.get("normalized") is None:
        token["normalized"] = not token["special"]
    return {"content": described.text("content"), **token}


def _named_tokens(*sources: JsonSettings) -> dict[str, AddedToken]:
    """Returns the tokens that templates know by name. Later sources win, even with a null."""
    found: dict[str, AddedToken | None] = dict.fromkeys(_NAMED_TOKENS)
    for source in sources:
        for name, value in source.entries.items():
            if name in _NAMED_TOKENS or (name.endswith("_token") and isinstance(value, str)):
                found[name] = _added_token(source, name, special=True) if value else None
        if isinstance(source.get("extra_special_tokens"), dict):
            more = source.section("extra_special_tokens")
            found |= {name: _added_token(more, name, special=True) for name in more.entries}
    return {name: token for name, token in found.items() if token}


def _extra_tokens(*sources: JsonSettings) -> list[AddedToken]:
    """Returns the special tokens that have no name, from the first source that lists any."""
    for source, key in product(sources, ("extra_special_tokens", "additional_special_tokens")):
        if (listed := source.get(key)) and isinstance(listed, list):
            entries = (JsonSettings(source.name, {key: entry}) for entry in listed)
            return [_added_token(entry, key, special=True) for entry in entries]
    return []


def _listed_tokens(options: JsonSettings) -> list[AddedToken]:
    decoder = options.section("added_tokens_decoder")
    # The keys are numbers in decimal.
    in_order = sorted(decoder.entries, key=lambda number: (len(number), number))
    return [_added_token(decoder, number, special=False) for number in in_order]


def _old_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer, special: Iterable[AddedToken]
) -> list[AddedToken]:
    """Returns the tokens that only `added_tokens.json` has."""
    numbers = checkpoint.settings("added_tokens.json", optional=True)
    marked = {token["content"] for token in special}
    return [
        _added_token(JsonSettings(numbers.name, {piece: piece}), piece, special=piece in marked)
        for piece in sorted(numbers.entries, key=numbers.tokens)
        if tokenizer.token(piece) is None
    ]


def _add_tokens(
    definition: Definition,
    original: Tokenizer,
    listed: Iterable[AddedToken],
    implied: Iterable[AddedToken],
) -> None:
    """Adds tokens, with the next free numbers. Only `listed` ones replace the file's own flags."""
    tokens = {token["content"]: token for token in definition.get("added_tokens") or ()}
    tokens |= {token["content"]: token for token in listed}
    for token in implied:
        tokens.setdefault(token["content"], token)
    tokens.pop("", None)
    free = count(original.size)
    for piece, token in tokens.items():
        number = original.token(piece)
        token["id"] = next(free) if number is None else number
    definition["added_tokens"] = sorted(tokens.values(), key=lambda token: token["id"])


def _chat_templates(checkpoint: Checkpoint, options: JsonSettings) -> dict[str, str]:
    """Returns the templates by name. Files of their own come before `tokenizer_config.json`."""
    files = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}
    if own := {name: checkpoint.text(file) for name, file in files.items() if checkpoint.has(file)}:
        return own
    if not isinstance(listed := options.get("chat_template"), list):
        return {"default": options.text("chat_template", "")}
    named = (JsonSettings(options.name, entry) for entry in listed if isinstance(entry, dict))
    return {entry.text("name", ""): entry.text("template") for entry in named}


def _sampling(generation: JsonSettings) -> SamplingSettings:
    entries = {"repetition_penalty": generation.get("repetition_penalty")}
    if generation.flag("do_sample"):
        defaults = {key: generation.get(key, value) for key, value in _SAMPLING_DEFAULTS.items()}
        entries = {**generation.entries, **defaults}
    return read_sampling(JsonSettings(generation.name, entries))
