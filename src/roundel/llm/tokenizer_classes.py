"""Rewrites a `tokenizer.json` as the tokenizer classes of `transformers` do.

A class keeps the file's vocabulary and merges, but has its own steps around them, which follow
`legacy` and `add_prefix_space`, and its own default special tokens.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from roundel.llm.gguf.pre_tokenizers import PRE_TOKENIZERS
from roundel.llm.settings import JsonSettings
from roundel.llm.tokenizer_steps import (
    SPACE_MARK,
    Definition,
    regex_split,
    replacement,
    sentencepiece_decoder,
)

_END_OF_TEXT = "<|endoftext|>"


def _byte_level(options: JsonSettings, *, use_regex: bool) -> Definition:
    flags = {"add_prefix_space": options.flag("add_prefix_space"), "use_regex": use_regex}
    return {"type": "ByteLevel", "trim_offsets": True, **flags}


def _llama(options: JsonSettings) -> Definition:
    scheme = "never"
    if options.get("add_prefix_space") is None or options.flag("add_prefix_space"):
        # A legacy tokenizer puts a space after every special token too.
        scheme = "always" if options.flag("legacy") else "first"
    spaces = {
        "type": "Metaspace",
        "replacement": SPACE_MARK,
        "prepend_scheme": scheme,
        "split": False,
    }
    decoder = sentencepiece_decoder(strips_prefix=scheme != "never")
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}


def _gemma(options: JsonSettings) -> Definition:
    # No space is left for its class's pre-tokenizer to split at.
    normalizer, decoder = replacement(" ", SPACE_MARK), sentencepiece_decoder(strips_prefix=False)
    return {"normalizer": normalizer, "pre_tokenizer": None, "decoder": decoder}


def _gpt2(options: JsonSettings) -> Definition:
    level = _byte_level(options, use_regex=True)
    return {"normalizer": None, "pre_tokenizer": level, "decoder": level}


def _qwen2(options: JsonSettings) -> Definition:
    level = _byte_level(options, use_regex=False)
    steps = [*map(regex_split, PRE_TOKENIZERS["qwen2"].patterns), level]
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": level,
    }


class TokenizerClass(NamedTuple):
    #: Returns the entries that replace the file's.
    steps: Callable[[JsonSettings], Definition]
    is_byte_level: bool
    special_tokens: dict[str, str]

    def apply(self, definition: Definition, options: JsonSettings) -> None:
        definition |= self.steps(options)
        definition["model"] |= {"byte_fallback": not self.is_byte_level, "ignore_merges": False}


def _tokens(**pieces: str) -> dict[str, str]:
    return {f"{name}_token": piece for name, piece in pieces.items()}


_CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, False, _tokens(bos="<s>", eos="</s>", unk="<unk>")),
    "GemmaTokenizer": TokenizerClass(
        _gemma, False, _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "GPT2Tokenizer": TokenizerClass(
        _gpt2, True, _tokens(bos=_END_OF_TEXT, eos=_END_OF_TEXT, unk=_END_OF_TEXT)
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2, True, _tokens(eos=_END_OF_TEXT, unk=_END_OF_TEXT, pad=_END_OF_TEXT)
    ),
}
#: By `model_type`: the class of a checkpoint that names none.
_DEFAULT_CLASS = {
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}
#: By `model_type`: the class that is used whatever the checkpoint names. "" keeps the file's steps.
_FORCED_CLASS = {"mistral": "", "phi3": "", "qwen2": "Qwen2Tokenizer"}


def tokenizer_class(
    definition: Definition, config: JsonSettings, options: JsonSettings
) -> TokenizerClass | None:
    """Returns the class that `AutoTokenizer` would choose, unless it cannot suit the vocabulary."""
    family = config.text("model_type", "")
    named = options.text("tokenizer_class", config.text("tokenizer_class", ""))
    name = _FORCED_CLASS.get(family, named or _DEFAULT_CLASS.get(family, ""))
    chosen = _CLASSES.get(name.removesuffix("Fast"))
    steps = json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
    if chosen is None or chosen.is_byte_level != ('"ByteLevel"' in steps):
        return None
    return chosen if "merges" in definition["model"] else None
