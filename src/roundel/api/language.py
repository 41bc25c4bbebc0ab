"""Implements `roundel.convert`, and text generation and evaluation for language models."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from roundel.api.model import AnyModel, Model, as_path, load, source_of
from roundel.errors import OptionError
from roundel.files import PathLike
from roundel.llm import scoring
from roundel.llm.chat import Messages
from roundel.llm.checkpoint import names_checkpoint
from roundel.llm.decoding.json_schema import Schema, SchemaConstraint
from roundel.llm.decoding.sampling import Sampler, SamplingSettings
from roundel.llm.decoding.stop_strings import StopStrings
from roundel.llm.decoding.tool_calls import Tools, tool_names
from roundel.llm.generation import Generation
from roundel.llm.predictor import Predictor
from roundel.llm.prompts import prompt_tokens
from roundel.llm.scoring import TextComparison
from roundel.progress import Progress

__all__ = ["Generation", "LanguageModel", "TextComparison", "convert", "diff_text", "generate"]


def convert(
    model: PathLike,
    output: PathLike | None = None,
    *,
    weights: bool = False,
    context: int | None = None,
    seed: int = 0,
    to: str | None = None,
    kv_cache: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Returns the model in a file, in a checkpoint's folder or on the Hugging Face hub.

    The model is also saved to `output`, if that is given. `context` is a language model's context
    length in tokens. `weights` is as for `Model.save`, and `seed` as for `load`.

    With `to`, which is "q4_0" or "q8_0", a language model is quantized as it is read, so that its
    float weights are never in memory together. `kv_cache` is then as for `quantize`.
    """
    name = as_path(model, "a path, or a name on the hub")
    if names_checkpoint(name):
        from roundel.llm.conversion import convert_checkpoint

        converted = Model(
            convert_checkpoint(name, context, to=to, kv_cache=kv_cache, progress=progress)
        )
    else:
        converted = load(name, seed=seed)
        if context is not None:
            raise OptionError(
                f"a context is set when a checkpoint is converted, and {name} is none"
            )
        if to is not None or kv_cache is not None:
            raise OptionError(
                f"only a language model's checkpoint is quantized as it is converted, "
                f"and {name} is none",
                remedy="use roundel quantize",
            )
    if output is not None:
        if not weights:
            _expect_source_survives(name, as_path(output, "a path"))
        converted.save(output, weights=weights)
    return converted


def _expect_source_survives(source: str, output: str) -> None:
    """Checks that a recipe without weights does not replace the only file that has them."""
    with suppress(OSError):
        if output.lower().endswith(".recipe") and Path(output).samefile(source):
            raise OptionError(
                f"writing a recipe without weights to {output} would destroy its source",
                remedy="choose another name, or give weights=True",
            )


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
