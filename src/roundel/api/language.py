"""Implements text generation and evaluation for language models."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundel.api.model import AnyModel, as_path, source_of
from roundel.files import PathLike
from roundel.llm import scoring
from roundel.llm.chat import Messages
from roundel.llm.decoding.json_schema import Schema, SchemaConstraint
from roundel.llm.decoding.sampling import Sampler, SamplingSettings
from roundel.llm.decoding.stop_strings import StopStrings
from roundel.llm.decoding.tool_calls import Tools, tool_names
from roundel.llm.generation import Generation
from roundel.llm.predictor import Predictor
from roundel.llm.prompts import prompt_tokens
from roundel.llm.scoring import TextComparison
from roundel.progress import Progress

__all__ = ["Generation", "LanguageModel", "TextComparison", "diff_text", "generate"]


class LanguageModel:
    """A converted language model, made ready to run. The arguments are those of `Session`."""

    #: How many tokens a prompt and its reply may have together.
    context: int

    def __init__(
        self,
        model: AnyModel,
        threads: int = 1,
        *,
        engine: str = "native",
        target: str | None = None,
    ) -> None:
        self._predictor = Predictor(
            source_of(model, mapped=True), threads=threads, engine=engine, target=target
        )
        self.context = self._predictor.language.context

    def generate(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = 256,
        stop: str | Sequence[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        schema: Schema | None = None,
        tools: Tools | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        speculate: bool = True,
        **variables: object,
    ) -> Generation:
        """Returns the reply to a text or a list of messages: iterate over it, or read `text`.

        `raw` continues the text as it is, without the chat template. Sampling settings that are not
        given are the checkpoint's, and `temperature=0` always takes the likeliest token. `schema`
        is a JSON schema that the reply must fit. `tools`, `documents` and any other keywords, such
        as `enable_thinking`, go to the chat template.
        """
        predictor = self._predictor
        given = SamplingSettings(temperature, top_k, top_p, min_p, repetition_penalty)
        sampler = Sampler(given.with_defaults(predictor.language.sampling), seed)
        names = tool_names(tools)
        for name, value in (("tools", tools), ("documents", documents)):
            if value:
                variables[name] = value
        return Generation(
            predictor,
            prompt_tokens(predictor, prompt, system, raw, variables),
            sampler,
            max_tokens=max_tokens,
            stop=StopStrings(stop),
            constraint=None if schema is None else SchemaConstraint(schema, predictor.token_trie),
            tool_names=names,
            speculate=speculate,
        )

    def perplexity(
        self,
        text: PathLike,
        *,
        window: int | None = None,
        limit: int | None = None,
        progress: Progress | None = None,
    ) -> float:
        """Returns the perplexity on a text file.

        The text is read in windows of `window` tokens, 512 by default. `limit` keeps only the first
        windows.
        """
        path = as_path(text, "the path of a text file")
        return scoring.perplexity(
            self._predictor, path, window=window, limit=limit, progress=progress
        )


def generate(
    model: AnyModel,
    prompt: str | Messages,
    *,
    threads: int = 1,
    target: str | None = None,
    **options: Any,
) -> Generation:
    """Opens the model for one reply. The options are those of `LanguageModel.generate`."""
    return LanguageModel(model, threads, target=target).generate(prompt, **options)


def diff_text(
    first: AnyModel,
    second: AnyModel,
    text: PathLike,
    *,
    window: int | None = None,
    limit: int | None = None,
    progress: Progress | None = None,
) -> TextComparison:
    """Compares two language models' perplexities and predictions on a text file."""
    path = as_path(text, "the path of a text file")
    a, b = (Predictor(source_of(model, mapped=True)) for model in (first, second))
    return scoring.compare_text(a, b, path, window=window, limit=limit, progress=progress)
