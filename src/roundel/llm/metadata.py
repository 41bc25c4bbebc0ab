"""Reads and writes a language model's metadata: its tokenizer, chat template and stop tokens.

`docs/language-models.md` gives the format.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from roundel.errors import FileError, ModelError, OptionError, UnsupportedError
from roundel.llm.decoding.sampling import SamplingSettings
from roundel.llm.settings import JsonSettings

VERSION = 2
SETTINGS_ENTRY = "roundel.language"
TOKENIZER_ENTRY = "roundel.tokenizer"
MAX_TOKENIZER_BYTES = 128 << 20

Entries = Iterable[tuple[str | None, bytes]]


@dataclass(frozen=True)
class LanguageMetadata:
    context: int
    stop_tokens: tuple[int, ...]
    #: Jinja text, or nothing for a model that only continues text.
    chat_template: str
    #: The template's variables, such as `bos_token`.
    special_tokens: dict[str, str]
    #: A `tokenizer.json`, compressed.
    packed_tokenizer: bytes = field(repr=False)
    #: The checkpoint's own settings, which are the defaults for a reply.
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    #: The template for a conversation with tools, if that has one of its own.
    tool_template: str = ""
    #: The variables that sum up all the tokens so far, and so cannot be rewound as a KV cache can.
    recurrent_state: tuple[str, ...] = ()

    @classmethod
    def read(cls, entries: Entries) -> "LanguageMetadata":
        named = dict(entries)
        if SETTINGS_ENTRY not in named or TOKENIZER_ENTRY not in named:
            raise ModelError(
                "the model has no tokenizer",
                remedy="make a language model with: roundel convert OWNER/MODEL model.circle",
            )
        settings = JsonSettings.parse(f"the metadata {SETTINGS_ENTRY}", named[SETTINGS_ENTRY])
        if (version := settings.count("version")) > VERSION:
            raise UnsupportedError(
                f"{settings.name} has version {version}, but this Roundel reads up to {VERSION}",
                remedy="upgrade Roundel",
            )
        special = settings.section("special_tokens")
        recurrent = settings.get("recurrent_state", [])
        if not isinstance(recurrent, list) or not all(isinstance(name, str) for name in recurrent):
            settings.reject("recurrent_state", "a list of names")
        return cls(
            settings.count("context"),
            tuple(settings.tokens("stop_tokens")),
            settings.text("chat_template", ""),
            {name: special.text(name) for name in special.entries},
            named[TOKENIZER_ENTRY],
            read_sampling(settings.section("sampling")),
            settings.text("tool_template", ""),
            tuple(recurrent),
        )

    @property
    def entries(self) -> tuple[tuple[str, bytes], ...]:
        settings = {
            "version": VERSION,
            "context": self.context,
            "stop_tokens": self.stop_tokens,
            "chat_template": self.chat_template or None,
            "special_tokens": self.special_tokens,
            "sampling": self.sampling.given,
            "tool_template": self.tool_template or None,
            "recurrent_state": self.recurrent_state,
        }
        text = json.dumps(settings).encode()
        return (SETTINGS_ENTRY, text), (TOKENIZER_ENTRY, self.packed_tokenizer)

    def tokenizer_json(self) -> str:
        stream = zlib.decompressobj()
        try:
            text = stream.decompress(self.packed_tokenizer, MAX_TOKENIZER_BYTES).decode()
        except (zlib.error, UnicodeDecodeError) as error:
            raise FileError(f"the model's tokenizer is damaged: {error}") from error
        if not stream.eof:
            raise FileError(
                "the model's tokenizer is cut short, "
                f"or over the limit of {MAX_TOKENIZER_BYTES >> 20} MiB"
            )
        return text


def read_sampling(settings: JsonSettings) -> SamplingSettings:
    # Some servers write -1 for no limit.
    if settings.get("top_k") == -1:
        settings = settings.updated({"top_k": 0})
    try:
        return SamplingSettings(*(settings.get(entry.name) for entry in fields(SamplingSettings)))
    except OptionError as error:
        raise ModelError(f"{settings.name}: {error}") from error


def pack_tokenizer(text: str) -> bytes:
    return zlib.compress(text.encode())


def is_language_model(entries: Entries) -> bool:
    return any(name == SETTINGS_ENTRY for name, _ in entries)
