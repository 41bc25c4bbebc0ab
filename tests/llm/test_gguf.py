"""GGUF files give their checkpoints' results, keep their blocks, and are refused if damaged."""

import json
import struct
import time

import gguf
import numpy as np
import pytest

import roundel
from roundel.errors import FileError, ModelError, RoundelError, UnsupportedError
from roundel.llm.gguf import opening
from roundel.llm.gguf.source import GgufSource
from roundel.llm.gguf.tokenizer import read_language
from roundel.llm.settings import JsonSettings
from roundel.llm.tokenizer import Tokenizer
from tests.support.models.families import TOKENS, write_checkpoint
from tests.support.models.gguf_files import GGUF_CASES, checkpoint_of, gguf_contents, write_gguf
from tests.support.models.llama import END, inputs_for


def logits_of(model):
    return roundel.Session(model, engine="reference").run(*inputs_for(TOKENS))[0]


def llama_file(folder, keys=(), tensors=(), **options):
    architecture, metadata, own = gguf_contents("llama")
    contents = metadata | dict(keys), own | dict(tensors)
    return write_gguf(folder / "model.gguf", architecture, *contents, **options)


@pytest.mark.parametrize("case", GGUF_CASES)
def test_each_family_computes_what_its_checkpoint_does(tmp_path, case):
    expected = logits_of(roundel.convert(write_checkpoint(tmp_path, *checkpoint_of(case))))
    path = write_gguf(tmp_path / "model.gguf", *gguf_contents(case))
    np.testing.assert_allclose(logits_of(roundel.convert(path)), expected, atol=2e-5)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q4_0", "Q5_1"])
def test_any_rows_of_the_queries_are_read_in_the_checkpoints_order(tmp_path, kind):
    name, ggml_type = "model.layers.0.self_attn.q_proj.weight", gguf.GGMLQuantizationType[kind]
    stored = gguf.quantize(gguf_contents("llama")[2]["blk.0.attn_q.weight"], ggml_type)
    source = GgufSource(str(llama_file(tmp_path, tensors={"blk.0.attn_q.weight": (stored, kind)})))
    expected = gguf.quantize(checkpoint_of("llama")[1][name], ggml_type)
    rows = source.read(name, 5, 43).decoded.value
    np.testing.assert_array_equal(rows, gguf.dequantize(expected, ggml_type)[5:43], strict=True)


def test_blocks_reach_a_circle_file_bit_for_bit(tmp_path):
    kinds = {"ffn_up": "Q4_0", "ffn_gate": "Q8_0", "ffn_down": "Q5_0", "attn_v": "Q4_1"}
    floats, tensors = gguf_contents("llama")[2], {}
    for module, kind in kinds.items():
        name = f"blk.0.{module}.weight"
        tensors[name] = gguf.quantize(floats[name], gguf.GGMLQuantizationType[kind]), kind
    path = llama_file(tmp_path, tensors=tensors)
    roundel.convert(path, tmp_path / "model.circle", kv_cache="float32")
    saved = roundel.load(tmp_path / "model.circle")._ir.main.tensors
    blocks = {(t.dtype.name, t.data.tobytes()) for t in saved if t.dtype.startswith("ggml")}
    assert blocks == {(f"GGML_{kind}", data.tobytes()) for data, kind in tensors.values()}


def test_any_part_of_a_split_model_opens_it(tmp_path):
    expected = logits_of(llama_file(tmp_path))
    llama_file(tmp_path, split_max_tensors=5)
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    np.testing.assert_array_equal(logits_of(second), expected)
    third.unlink()
    with pytest.raises(FileError, match=third.name):
        roundel.load(first)
    with pytest.raises(FileError, match="is part 1 of 3"):
        roundel.load(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_on_the_hub_is_fetched_with_all_its_parts(tmp_path, monkeypatch):
    llama_file(tmp_path, split_max_tensors=8)
    asked = []

    def download(repository, file):
        asked.append((repository, file))
        return tmp_path / file.removeprefix("F32/")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    roundel.convert("Owner/Model-GGUF/F32/model-00001-of-00002.gguf")
    assert asked == [("Owner/Model-GGUF", f"F32/model-0000{n}-of-00002.gguf") for n in (1, 2)]


def test_a_conversion_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    if not opening.leases.AVAILABLE:
        pytest.skip("only Linux tells that nobody is writing a file")
    path, conversions, convert = llama_file(tmp_path), [], opening._converted
    monkeypatch.setattr(opening, "_converted", lambda name: conversions.append(1) or convert(name))
    while opening._key([path]) is None:
        path.touch()
        time.sleep(0.11)
    assert [roundel.LanguageModel(path, engine="reference").context for _ in "ab"] == [128, 128]
    assert len(conversions) == 1
    llama_file(tmp_path, {"llama.context_length": 100})
    assert roundel.LanguageModel(path, engine="reference").context == 100


def test_commands_take_a_gguf_file(tmp_path, cli):
    llama_file(tmp_path)
    circle = roundel.convert(write_checkpoint(tmp_path, *checkpoint_of("llama")))
    reply = json.loads(cli("generate model.gguf Hi --max-tokens 4 --json").out)
    assert reply["prompt_tokens"][0] == 256
    logits = roundel.Session(circle, engine="reference").run(*inputs_for(reply["prompt_tokens"]))
    assert reply["tokens"][0] == logits[0][0, -1].argmax() != END
    assert json.loads(cli("inspect model.gguf --json").out)["format"] == "gguf"


def language_of(**keys):
    entries = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    language = read_language(JsonSettings("the file", entries), 8)
    return language, Tokenizer(language.tokenizer_json())


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", "</s>", "<end_of_turn>", *fallbacks, *scores]
    language, tokenizer = language_of(
        model="llama",
        tokens=tokens,
        scores=[0] * 260 + [*scores.values()],
        token_type=[2, 3, 3, 4] + [6] * 256 + [1] * len(scores),
    )
    encoded = tokenizer.encode("abc é<end_of_turn>")
    assert " ".join(tokens[n] for n in encoded) == "<s> ▁a bc ▁ <0xC3> <0xA9> <end_of_turn>"
    assert tokenizer.decode(encoded) == "abc é"
    assert language.stop_tokens == (2, 3)
    assert language.special_tokens["bos_token"] == "<s>"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-2", ["11", "11"]), ("llama-bpe", ["<s>", "111", "1"]), ("qwen2", ["1"] * 4)],
)
def test_the_pre_tokenizer_decides_the_words(name, expected):
    tokens = ["<s>", "1", "11", "111"]
    keys = {"tokens": tokens, "token_type": [3, 1, 1, 1], "merges": ["1 1"], "bos_token_id": 0}
    _, tokenizer = language_of(model="gpt2", pre=name, **keys)
    assert [tokens[n] for n in tokenizer.encode("1111")] == expected


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({"tokenizer.ggml.pre": "novel"}, {}, UnsupportedError, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.model": "t5"}, {}, UnsupportedError, "tokenizer 't5'"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, ModelError, "tokenizer cannot be read"),
        ({"general.architecture": "mamba"}, {}, UnsupportedError, "architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, UnsupportedError, "expert_count is 8"),
        ({"llama.block_count": 2**31 - 1}, {}, ModelError, "block_count"),
        ({"llama.attention.head_count": [4, 2]}, {}, ModelError, "the same for all layers"),
        ({}, {"blk.0.extra.weight": np.ones(4, "f4")}, UnsupportedError, "'blk.0.extra.weight'"),
        ({}, {"x.weight": (np.ones((1, 66), "u1"), "IQ2_XXS")}, UnsupportedError, "is IQ2_XXS"),
    ],
)
def test_what_is_not_implemented_is_named(tmp_path, keys, tensors, error, message):
    with pytest.raises(error, match=message):
        roundel.load(llama_file(tmp_path, keys, tensors))


@pytest.mark.parametrize(
    ("after", "skipped", "number", "message"),
    [
        (b"GGUF", 4, 2**62, "tensors, but the limit"),
        (b"GGUF", 12, 2**62, "keys, but the limit"),
        (b"GGUF", 20, 2**64 - 1, "its header needs"),
        (b"ggml.tokens", 8, 2**62, "entries in a list"),
        (b"ggml.tokens", 16, 2**63, "its header needs"),
        (b"ggml.token_type", 8, 2**20, "its header needs"),
        (b"token_embd.weight", 12, 2**63, "'token_embd.weight' needs"),
        (b"token_embd.weight", 24, 2**64 - 32, "'token_embd.weight' needs"),
        (b"attn_q.weight", 24, 0, "overlap"),
    ],
)
def test_a_wrong_count_or_offset_is_named(tmp_path, after, skipped, number, message):
    content = bytearray((path := llama_file(tmp_path)).read_bytes())
    struct.pack_into("<Q", content, content.index(after) + len(after) + skipped, number)
    path.write_bytes(content)
    with pytest.raises(FileError, match=f"damaged or cut short.*{message}"):
        roundel.load(path)


def test_a_truncated_file_is_refused(tmp_path):
    content = (path := llama_file(tmp_path)).read_bytes()
    for length in np.geomspace(4, len(content) - 1, 40, dtype=int):
        path.write_bytes(content[:length])
        with pytest.raises(FileError, match="cut short"):
            roundel.load(path)


def test_a_damaged_header_gives_a_model_or_a_clear_error(tmp_path):
    content, rng = (path := llama_file(tmp_path)).read_bytes(), np.random.default_rng(0)
    refused = 0
    for place in rng.integers(4, content.index(b"ggml.tokens"), 40):
        path.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            roundel.convert(path)
        except RoundelError:
            refused += 1
    assert refused > 20
