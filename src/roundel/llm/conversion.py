"""Converts a language model to a Circle model with its tokenizer, and quantizes it on the way."""

from dataclasses import replace

from roundel.errors import OptionError, UnsupportedError, located
from roundel.ir import Model
from roundel.llm.architecture import read_architecture
from roundel.llm.gguf.location import names_gguf
from roundel.llm.gguf.source import GgufSource
from roundel.llm.graph import build_graph
from roundel.llm.quantizing import wants_int8_cache, with_int8_cache_where_harmless
from roundel.llm.sources.base import Source
from roundel.llm.sources.hugging_face import HuggingFaceSource
from roundel.llm.weights import WeightReader
from roundel.options import one_of
from roundel.progress import Progress, stages_of
from roundel.quantization.weight_only.ggml import BLOCK
from roundel.quantization.weight_only.request import BINARY_BITS, BLOCK_TYPES, WeightOnlyRequest


def convert_checkpoint(
    location: str,
    context: int | None = None,
    *,
    to: str | None = None,
    kv_cache: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """`location` is a folder, a GGUF file, or a name on the Hugging Face hub."""
    with located(location):
        source: Source = (GgufSource if names_gguf(location) else HuggingFaceSource)(location)
        return convert_source(source, context, to=to, kv_cache=kv_cache, progress=progress)


def convert_source(
    source: Source,
    context: int | None = None,
    *,
    to: str | None = None,
    kv_cache: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Checks the options and the settings first, since the weights may need a download."""
    request, int8_cache, stages = _request(to), wants_int8_cache(kv_cache), stages_of(progress)
    architecture = read_architecture(source.config, context)
    language = source.language(architecture.context)
    weights = WeightReader(source, request, stages(0, 0.9))
    decoder = build_graph(architecture, weights)
    description = f"A {source.config.text('model_type')} language model"
    language = replace(language, recurrent_state=decoder.recurrent_state)
    model = Model((decoder.graph,), description, metadata=language.entries)
    if weights.has_quantized_matrices:
        return with_int8_cache_where_harmless(model) if int8_cache else model
    if request:
        raise UnsupportedError(
            f"there is nothing for {request.to} to encode: it needs rows of a multiple of {BLOCK}",
            remedy="convert the model as it is, and quantize it to w4 or w8",
        )
    if kv_cache is not None and int8_cache:
        raise OptionError("an int8 KV cache is for quantized models", remedy="add --to q4_0")
    return model


def _request(to: str | None) -> WeightOnlyRequest | None:
    if to is None:
        return None
    if str(to).lower() in BINARY_BITS:
        raise OptionError(
            f"{to} is calibrated on the whole float model",
            remedy="convert it first, then use roundel quantize",
        )
    return WeightOnlyRequest(one_of("the type to convert to", to, list(BLOCK_TYPES)))
