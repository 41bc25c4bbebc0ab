"""Converts a Hugging Face checkpoint to a Circle model, with its tokenizer attached."""

import json

from roundel.errors import located
from roundel.ir import Model
from roundel.llm.architecture import read_architecture
from roundel.llm.checkpoint import Checkpoint
from roundel.llm.graph import build_graph
from roundel.llm.metadata import LanguageMetadata, pack_tokenizer
from roundel.llm.settings import JsonSettings
from roundel.llm.tokenizer import Tokenizer

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def convert_checkpoint(source: str, context: int | None = None) -> Model:
    """`source` is a folder, or a name on the Hugging Face hub."""
    with located(source):
        checkpoint = Checkpoint(source)
        config = checkpoint.settings("config.json")
        architecture = read_architecture(config, context)
        language = _language(checkpoint, config, architecture.context)
        graph = build_graph(architecture, checkpoint)
    description = f"A {config.text('model_type')} language model"
    return Model((graph,), description, metadata=language.entries)


def _language(checkpoint: Checkpoint, config: JsonSettings, context: int) -> LanguageMetadata:
    definition = json.dumps(checkpoint.settings("tokenizer.json").entries, separators=(",", ":"))
    tokenizer = Tokenizer(definition)
    options = checkpoint.settings("tokenizer_config.json", optional=True)
    special = _special_tokens(checkpoint.settings("special_tokens_map.json", optional=True))
    special |= _special_tokens(options)
    generation = checkpoint.settings("generation_config.json", optional=True)
    stops = {*config.tokens("eos_token_id"), *generation.tokens("eos_token_id")}
    if "eos_token" in special and (end := tokenizer.token(special["eos_token"])) is not None:
        stops.add(end)
    template = _chat_template(checkpoint, options)
    return LanguageMetadata(
        context, tuple(sorted(stops)), template, special, pack_tokenizer(definition)
    )


def _special_tokens(options: JsonSettings) -> dict[str, str]:
    def piece(name: str) -> str:
        described = isinstance(options.get(name), dict)
        return options.section(name).text("content") if described else options.text(name)

    return {name: piece(name) for name in _SPECIAL_TOKENS if options.get(name)}


def _chat_template(checkpoint: Checkpoint, options: JsonSettings) -> str:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    if not isinstance(listed := options.get("chat_template"), list):
        return options.text("chat_template", "")
    named = (JsonSettings(options.name, entry) for entry in listed if isinstance(entry, dict))
    return next((entry.text("template") for entry in named if entry.get("name") == "default"), "")
