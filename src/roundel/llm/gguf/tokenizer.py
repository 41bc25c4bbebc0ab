"""Makes a `tokenizer.json`, and the rest of a model's metadata, from a GGUF file's vocabulary."""

import json
from typing import Any

from roundel.errors import ModelError, UnsupportedError
from roundel.llm.gguf.pre_tokenizers import PRE_TOKENIZERS
from roundel.llm.metadata import LanguageMetadata, pack_tokenizer, read_sampling
from roundel.llm.settings import JsonSettings
from roundel.llm.tokenizer import Tokenizer
from roundel.llm.tokenizer_steps import (
    SPACE_MARK,
    Definition,
    regex_split,
    replacement,
    sentencepiece_decoder,
)

_KEY = "tokenizer.ggml."
#: GGUF's numbers for the types of token.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
#: The template's variables, by GGUF's names for them.
_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
#: Few files list more than one stop token, so llama.cpp too knows these by their text.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>"),
)
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
#: No longer piece of a SentencePiece vocabulary is made by merging, which bounds the time to load.
_LONGEST_MERGE = 512


class _Vocabulary:
    def __init__(self, keys: JsonSettings) -> None:
        self.keys = keys
        self.pieces: list[str] = [
            piece or f"[EMPTY_{n}]" for n, piece in enumerate(self.listed("tokens", str))
        ]
        self.tokens = {piece: token for token, piece in enumerate(self.pieces)}
        if len(self.tokens) < len(self.pieces):
            twice = next(p for n, p in enumerate(self.pieces) if self.tokens[p] != n)
            raise ModelError(f"{keys.name}: the vocabulary has {twice!r:.40} twice")
        self.types: list[int] = self.for_each_token("token_type", _NORMAL, int)

    def listed(self, key: str, *types: type) -> list[Any]:
        values = self.keys.get(key)
        # All the entries of a list in GGUF have one type.
        if not isinstance(values, list) or any(type(first) not in types for first in values[:1]):
            self.keys.reject(key, f"a list of {'texts' if str in types else 'numbers'}")
        return values

    def for_each_token(self, key: str, default: float, *types: type) -> list[Any]:
        if self.keys.get(key) is None:
            return [default] * len(self.pieces)
        if len(values := self.listed(key, *types)) != len(self.pieces):
            self.keys.reject(key, f"a list of {len(self.pieces)} numbers")
        return values

    def named(self, role: str) -> str | None:
        """The piece of a token such as `bos`. As in llama.cpp, a number past the end is none."""
        token = self.keys.get(f"{role}_token_id")
        return self.pieces[token] if type(token) is int and 0 <= token < len(self.pieces) else None


def read_language(metadata: JsonSettings, context: int) -> LanguageMetadata:
    own = {k.removeprefix(_KEY): v for k, v in metadata.entries.items() if k.startswith(_KEY)}
    keys = JsonSettings(f"{metadata.name} of the tokenizer", own)
    if (model := keys.text("model")) not in ("gpt2", "llama"):
        raise UnsupportedError(
            f"the tokenizer {model!r:.40} is not supported",
            remedy="Roundel has gpt2, which is byte-level BPE, and llama, which is SentencePiece",
        )
    if model == "llama":
        vocabulary = _Vocabulary(keys.with_defaults(_SENTENCEPIECE_DEFAULTS))
        is_phi3 = metadata.get("general.architecture") == "phi3"
        definition = _sentencepiece(vocabulary, strips_spaces=is_phi3)
    else:
        definition = _byte_level(vocabulary := _Vocabulary(keys))
    text = json.dumps({"version": "1.0", **definition}, separators=(",", ":"))
    # This refuses merges that do not fit the vocabulary.
    Tokenizer(text)
    ends = [*map(vocabulary.named, ("eos", "eot", "eom")), *_END_TOKENS]
    sampling = {name: metadata.get(f"general.sampling.{k}") for name, k in _SAMPLING_KEYS.items()}
    return LanguageMetadata(
        context,
        tuple(sorted({vocabulary.tokens[piece] for piece in ends if piece in vocabulary.tokens})),
        metadata.text("tokenizer.chat_template", ""),
        {name: piece for role, name in _VARIABLES.items() if (piece := vocabulary.named(role))},
        pack_tokenizer(text),
        read_sampling(JsonSettings(metadata.name, sampling)),
        metadata.text("tokenizer.chat_template.tool_use", ""),
    )


def _byte_level(vocabulary: _Vocabulary) -> Definition:
    keys = vocabulary.keys
    if (pre_tokenizer := PRE_TOKENIZERS.get(name := keys.text("pre", "default"))) is None:
        # A file that names none was converted without the rule, so any guess may give wrong tokens.
        raise UnsupportedError(
            f"the pre-tokenizer {name!r:.40} is not supported",
            remedy=f"convert the checkpoint itself. Roundel has {', '.join(PRE_TOKENIZERS)}",
        )
    splits = map(regex_split, pre_tokenizer.patterns)
    flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    byte_level = {"type": "ByteLevel", **flags}
    return {
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "post_processor": _post_processor(vocabulary, adds_bos=pre_tokenizer.adds_bos),
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocabulary.tokens,
            "merges": [merge.split(" ", 1) for merge in vocabulary.listed("merges", str)],
            "ignore_merges": pre_tokenizer.ignores_merges,
        },
    }


def _sentencepiece(vocabulary: _Vocabulary, *, strips_spaces: bool) -> Definition:
    normalizers = [replacement(" ", SPACE_MARK)]
    if adds_prefix := vocabulary.keys.flag("add_space_prefix", default=True):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
    added = _added_tokens(vocabulary)
    # Phi-3's markers swallow the spaces after them, which GGUF cannot say.
    for token in added if strips_spaces else ():
        token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "post_processor": _post_processor(vocabulary, adds_bos=True),
        "decoder": sentencepiece_decoder(strips_prefix=adds_prefix),
        "model": {
            "type": "BPE",
            "vocab": vocabulary.tokens,
            "merges": _merges_by_score(vocabulary),
            "unk_token": vocabulary.named("unknown"),
            "byte_fallback": True,
        },
    }


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece of the highest score."""
    scores, tokens = vocabulary.for_each_token("scores", 0, float, int), vocabulary.tokens
    normal = (token for token, kind in enumerate(vocabulary.types) if kind == _NORMAL)
    pieces = (vocabulary.pieces[token] for token in sorted(normal, key=lambda n: -scores[n]))
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        if len(piece) <= _LONGEST_MERGE
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in tokens and piece[cut:] in tokens
    ]


def _added_tokens(vocabulary: _Vocabulary) -> list[Definition]:
    """Lists the tokens that are matched in a text before it is split."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": token, "content": piece, "special": is_special, **flags}
        for token, (piece, kind) in enumerate(zip(vocabulary.pieces, vocabulary.types, strict=True))
        if (is_special := kind in (_UNKNOWN, _CONTROL) or piece in _END_TOKENS)
        or kind == _USER_DEFINED
    ]


def _post_processor(vocabulary: _Vocabulary, *, adds_bos: bool) -> Definition:
    def added(role: str, *, default: bool) -> list[str]:
        piece = vocabulary.named(role)
        return (
            [piece] if piece and vocabulary.keys.flag(f"add_{role}_token", default=default) else []
        )

    def special(pieces: list[str]) -> list[Definition]:
        return [{"SpecialToken": {"id": piece, "type_id": 0}} for piece in pieces]

    before, after = added("bos", default=adds_bos), added("eos", default=False)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*special(before), first, *special(after)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": {
            piece: {"id": piece, "ids": [vocabulary.tokens[piece]], "tokens": [piece]}
            for piece in before + after
        },
    }
