"""A checkpoint's files give the tokens of `transformers` 5.27, whose results these are."""

import json
from pathlib import Path

import pytest

import roundel
from roundel.llm.chat import render_chat
from roundel.llm.checkpoint import TOOL_TEMPLATE, Checkpoint
from roundel.llm.decoding.sampling import SamplingSettings
from roundel.llm.metadata import SETTINGS_ENTRY, TOKENIZER_ENTRY, LanguageMetadata
from roundel.llm.tokenizer import Tokenizer
from roundel.llm.tokenizer_files import read_language
from tests.support.models.tokenizers import (
    added_token,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
)

LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
SPACE, A, B, SPACE_A, SPACE_B = range(259, 264)


@pytest.fixture
def read(tmp_path):
    def language(definition, options, family="llama", **files):
        files |= {"tokenizer": definition, "tokenizer_config": options}
        for name, content in (files | {"config": {"model_type": family}}).items():
            Path(tmp_path, f"{name}.json").write_text(json.dumps(content))
        checkpoint = Checkpoint(str(tmp_path))
        found = read_language(checkpoint, checkpoint.settings("config.json"), 64)
        assert LanguageMetadata.read(found.entries) == found
        return found

    return language


def tokens(language, text):
    return Tokenizer(language.tokenizer_json()).encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("llama", LLAMA, [SPACE_A, 2, B]),
        ("llama", LLAMA | {"legacy": True}, [SPACE_A, 2, SPACE_B]),
        ("llama", LLAMA | {"legacy": True, "add_prefix_space": False}, [A, 2, B]),
        ("gemma3_text", {}, [A, 2, B]),
        # These keep the file's own steps.
        ("llama", {"legacy": False}, [SPACE_A, 2, SPACE_B]),
        ("phi3", LLAMA | {"legacy": False}, [SPACE_A, 2, SPACE_B]),
    ],
)
def test_a_class_places_the_first_space(read, family, options, expected):
    assert tokens(read(sentencepiece_tokenizer(), options, family), "a</s>b") == expected


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("gpt2", {}, [*b"a", 257, *b"!a"]),
        ("gpt2", {"add_prefix_space": True}, [256, 257, *b"!a"]),
        ("qwen2", {"tokenizer_class": "GPT2Tokenizer"}, [*b"a12", 259]),
        ("llama", LLAMA, [*b"a", 257, *b"!a"]),
    ],
)
def test_a_class_splits_the_words(read, family, options, expected):
    assert tokens(read(byte_level_tokenizer(), options, family), "a12!a") == expected


def test_a_template_gets_the_defaults_of_the_class_and_every_named_token(read):
    template = "{{ bos_token }} {{ sep_token }} {{ image_token }} [{{ unk_token }}] {{ documents }}"
    options = {"sep_token": "<sep>", "image_token": "<img>", "unk_token": None}
    language = read(sentencepiece_tokenizer(), LLAMA | options | {"chat_template": template})
    assert render_chat(language, []) == "<s> <sep> <img> [] None"
    assert (tokens(language, "<sep><img>"), language.stop_tokens) == ([265, 266], (2,))


def test_tokens_that_only_the_settings_list_are_added(read):
    listed = {"264": added_token("<y>", special=False, rstrip=True), "263": added_token("<x>")}
    language = read(byte_level_tokenizer(), {"added_tokens_decoder": listed})
    assert tokens(language, "<x><y> b") == [263, 264, *b"b"]
    assert Tokenizer(language.tokenizer_json()).decode([263, 264]) == "<y>"
    assert tokens(read(byte_level_tokenizer(), {}, added_tokens={"<z>": 263}), "<z>") == [263]


@pytest.mark.parametrize(("more", "end"), [({}, "<s>"), ({"added_tokens_decoder": {}}, "</s>")])
def test_the_special_tokens_map_wins_only_in_an_old_checkpoint(read, more, end):
    options, older = {"eos_token": "</s>", **more}, {"eos_token": added_token("<s>")}
    language = read(byte_level_tokenizer(), options, special_tokens_map=older)
    assert language.special_tokens == {"eos_token": end}


def test_tools_may_have_a_template_of_their_own(read, tmp_path):
    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "{{ tools }}"}]
    language = read(byte_level_tokenizer(), {"chat_template": listed})
    assert [render_chat(language, [], given) for given in ({}, {"tools": [1]})] == ["a", "[1]"]
    (tmp_path / TOOL_TEMPLATE).parent.mkdir()
    (tmp_path / TOOL_TEMPLATE).write_text("file")
    assert read(byte_level_tokenizer(), {}).tool_template == "file"


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"temperature": 0.5, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 1, "top_k": 50, "top_p": 0.9}),
        ({"do_sample": True, "top_k": -1, "temperature": 0.6}, {"temperature": 0.6, "top_k": 0}),
    ],
)
def test_the_checkpoints_sampling_settings_are_kept(read, generation, expected):
    assert read(byte_level_tokenizer(), {}, generation_config=generation).sampling.given == expected


def test_a_bad_sampling_setting_is_blamed_on_its_file(read):
    with pytest.raises(roundel.ModelError, match=r"generation_config\.json: top_p is 'x'"):
        read(byte_level_tokenizer(), {}, generation_config={"do_sample": True, "top_p": "x"})


def test_metadata_of_version_1_still_opens():
    stored = b"""{"version": 1, "context": 8, "stop_tokens": [2], "chat_template": null,
        "special_tokens": {"bos_token": "<s>"}}"""
    found = LanguageMetadata.read([(SETTINGS_ENTRY, stored), (TOKENIZER_ENTRY, b"")])
    assert found == LanguageMetadata(8, (2,), "", {"bos_token": "<s>"}, b"", SamplingSettings())
