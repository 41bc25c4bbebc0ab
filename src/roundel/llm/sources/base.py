"""Defines the interface through which a conversion reads a language model."""

from collections.abc import Mapping
from typing import Protocol

from roundel.ir import Tensor
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.settings import JsonSettings


class Source(Protocol):
    """A model's settings, tokenizer and tensors. It reads a tensor only when that is asked for.

    Tensors have the names of their family's entry in `llm.models.table`. Whatever the file's own
    conventions, a matrix is [outputs, inputs], a norm's weight is the factor itself, and RoPE pairs
    the two halves of a head.
    """

    @property
    def config(self) -> JsonSettings:
        """The settings, as the `config.json` of `transformers` would have them."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each tensor. The conversion refuses any that its graph does not use."""

    def language(self, context: int) -> LanguageMetadata:
        """Returns the tokenizer, the chat template and the settings for generation."""

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Returns a range of a tensor's first axis as a constant, and keeps no copy of it.

        That is float32, or for a matrix any quantized form that FULLY_CONNECTED and GATHER take.
        """
