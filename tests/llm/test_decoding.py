"""The parts of the decoding loop that need no model."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.llm.decoding.json_schema import SchemaConstraint, token_trie
from roundel.llm.decoding.prefix_cache import common_prefix_length
from roundel.llm.decoding.sampling import Sampler, SamplingSettings
from roundel.llm.decoding.stop_strings import StopStrings
from roundel.llm.decoding.tool_calls import assistant_message
from roundel.llm.tokenizer import Tokenizer
from tests.support.models.tokenizers import sentencepiece_tokenizer

TEXTS = st.text("abc", min_size=1, max_size=4)
CALL = '{"name": "add", "arguments": {"a": "}"}}'


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 3}, 3),
        ({"top_k": 9999}, 6),
        ({"min_p": 0.3}, 4),
        # Top-p goes by the probabilities that top-k leaves, and not by those that min-p does.
        ({"top_k": 3, "top_p": 0.7}, 2),
        ({"min_p": 0.6, "top_p": 0.7}, 3),
        ({"min_p": 0.1, "top_p": 0.5}, 2),
    ],
)
def test_draws_are_from_the_tokens_that_every_cut_off_keeps(options, kept):
    places, logits = [599, 0, 255, 256, 300, 7], np.full(600, -np.inf, np.float32)
    shares = np.array([0.3, 0.25, 0.2, 0.12, 0.08, 0.05])
    logits[places] = np.log(shares)
    sampler, draws = Sampler(SamplingSettings(1, **options), 0), 1000
    counts = np.bincount([sampler.pick(logits) for _ in range(draws)], minlength=600)[places[:kept]]
    assert counts.sum() == draws
    np.testing.assert_allclose(counts / draws, shares[:kept] / shares[:kept].sum(), atol=0.04)


@pytest.mark.parametrize(
    ("logits", "picked"), [([3, 1.6], 1), ([3, 1.4], 0), ([-1, -1.9], 1), ([-1, -2.1], 0)]
)
def test_a_repeated_token_is_penalized_once_whatever_its_sign(logits, picked):
    sampler = Sampler(SamplingSettings(repetition_penalty=2), None)
    assert [sampler.pick(np.float32(logits), [0] * n) for n in (0, 1, 3)] == [0, picked, picked]


@settings(max_examples=100)
@given(st.lists(TEXTS, max_size=6), TEXTS)
def test_a_stop_string_ends_the_text_however_it_is_cut(pieces, string):
    stop = StopStrings([string, "never"])
    shown = "".join(stop.release(piece) for piece in pieces if not stop.found)
    before, found, _ = "".join(pieces).partition(string)
    assert (shown + stop.held, stop.found) == (before, bool(found))
    assert string.startswith(stop.held)


@pytest.mark.parametrize("length", [0, 1, 127, 128, 129, 256])
def test_the_common_prefix(length):
    shared = list(range(length))
    for first, second in (([], []), ([], [1]), ([1] * 200, [2] * 200)):
        assert common_prefix_length(shared + first, shared + second) == length


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"So:\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "So:", 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"<think>{CALL}</think>\n{CALL}", f"<think>{CALL}</think>", 1),
        (CALL.replace("add", "other"), None, 0),
        (CALL[:-1], None, 0),
    ],
    ids=range(6),
)
def test_calls_of_tools_are_found_in_each_familys_markers(text, content, count):
    message = assistant_message(text, {"add"})
    assert message["content"] == (text if content is None else content)
    assert [call["function"] for call in message.get("tool_calls", [])] == [
        json.loads(CALL)
    ] * count


def test_a_schema_works_with_a_sentencepiece_vocabulary(rng):
    definition = json.dumps(sentencepiece_tokenizer())
    constraint = SchemaConstraint({"const": {"a": ["ab é", 1]}}, token_trie(definition, 272, [2]))
    tokens = []
    while not constraint.is_complete:
        tokens.append(int(constraint.mask(rng.normal(size=272)).argmax()))
        constraint.advance(tokens[-1])
    assert json.loads(Tokenizer(definition).decode(tokens)) == {"a": ["ab é", 1]}
