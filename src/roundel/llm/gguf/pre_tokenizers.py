"""Lists how byte-level BPE splits a text into words, which a GGUF file gives only as a name."""

from typing import NamedTuple

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


class PreTokenizer(NamedTuple):
    #: Each regular expression splits the pieces that the one before it left.
    patterns: tuple[str, ...]
    #: Whether a word that is in the vocabulary is one token, whatever the merges would give.
    ignores_merges: bool = False
    #: Whether a text starts with BOS, if the file does not say.
    adds_bos: bool = False


def _words(number: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), ignores_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_words(_DIGIT),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTIONS}?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
