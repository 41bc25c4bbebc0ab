"""Builds seed files for the readers of language models and of conversations."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf

import roundel
from fuzz.readers.case import Seed, as_json, written_files
from roundel.api.model import ir_of
from roundel.cli.language.history import History
from roundel.formats.documents import parse_json
from tests.support.models.gguf_files import GGUF_CASES, gguf_contents, write_gguf
from tests.support.models.llama import TEMPLATE, tiny_llama

_SIZES = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
_TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}{% for call in message.tool_calls or [] %}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}" + TEMPLATE
)
_SCHEMA = {
    "$defs": {"tag": {"anyOf": [{"enum": ["a", 1]}, {"type": "string", "pattern": "^b+$"}]}},
    "type": "object",
    "properties": {
        "tags": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/tag"}},
        "pair": {"type": "array", "minItems": 1, "prefixItems": [{"allOf": [{"const": 2}]}]},
        "size": {"type": "number", "minimum": 0.5, "maximum": 9},
    },
    "required": ["tags", "pair"],
}
_TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
_MESSAGES = [
    {"role": "system", "content": "Hm"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
]


def _reply(model: roundel.Model) -> str:
    return roundel.LanguageModel(model, engine="reference").generate("Hi", max_tokens=2).text


def _convert_and_reply(name: str) -> str:
    """An int8 KV cache would first be tried in compiled code, which is slow."""
    return _reply(roundel.convert(Path.cwd() / name, kv_cache="float32"))


def checkpoints(_thorough: bool) -> list[Seed]:
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    tiny_llama(".", shards=2, rope_scaling=scaling, **_SIZES)
    Path("chat_template.jinja").write_text(TEMPLATE)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 5, "eos_token_id": [257, 258]}
    Path("generation_config.json").write_bytes(as_json(sampling))
    checkpoint, converted = written_files("*"), ir_of(roundel.convert(Path.cwd()))

    def reply_as_stored() -> None:
        metadata = tuple((name, Path(f"{name}").read_bytes()) for name, _ in converted.metadata)
        _reply(roundel.Model(replace(converted, metadata=metadata)))

    from_folder = Seed(checkpoint, partial(_convert_and_reply, "."))
    entries = {f"{name}": content for name, content in converted.metadata}
    return [from_folder, from_folder, Seed(entries, reply_as_stored)]


def gguf_files(thorough: bool) -> list[Seed]:
    """Returns a file of each family, with one matrix in blocks."""
    seeds = []
    for case in GGUF_CASES if thorough else ["gpt2"]:
        architecture, metadata, tensors = gguf_contents(case)
        name = "blk.0.ffn_up.weight"
        tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType.Q4_0), "Q4_0"
        write_gguf("m.gguf", architecture, metadata, tensors)
        seeds.append(Seed(written_files("m.gguf"), partial(_convert_and_reply, "m.gguf")))
    return seeds


def conversations(_thorough: bool) -> list[Seed]:
    """Returns a JSON schema, a list of tools and a chat's history."""
    tiny_llama(".", template=_TOOL_TEMPLATE, **_SIZES)
    model = roundel.LanguageModel(roundel.convert(Path.cwd()), engine="reference")

    def reply_with(option: str) -> str:
        value = parse_json(Path(f"{option}.json").read_bytes())
        return model.generate("Hi", max_tokens=2, **{option: value}).text

    def go_on() -> str:
        history = History(Path("chat.json"), None)
        history.set([*history.messages, {"role": "user", "content": "So"}])
        return model.generate(history.messages, max_tokens=1, tools=_TOOLS).text

    schema = Seed({"schema.json": as_json(_SCHEMA)}, partial(reply_with, "schema"))
    tools = Seed({"tools.json": as_json(_TOOLS)}, partial(reply_with, "tools"))
    history = Seed({"chat.json": as_json({"version": 1, "messages": _MESSAGES})}, go_on)
    return [schema, schema, tools, history]
