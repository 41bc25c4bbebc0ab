"""Replies, perplexities and their commands, on a tiny random Llama."""

import json
import sys
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import roundel
from roundel.cli.main import main
from roundel.llm import chat, text
from roundel.llm.chat import render_chat
from roundel.llm.decoding.sampling import Sampler, SamplingSettings
from roundel.llm.metadata import LanguageMetadata
from roundel.llm.scoring import compare_text
from roundel.llm.tokenizer import Tokenizer
from tests.support.models.llama import END, REPLY, START, USER, byte_tokenizer, tiny_llama
from tests.support.models.networks import small_classifier

PROSE = "Naïve readers\nskip the notes — careful ones don't.\n" * 4
WORDS = st.lists(st.sampled_from("a é語🦙"), min_size=1, max_size=6).map("".join)
BYTES = Tokenizer(json.dumps(byte_tokenizer()))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Untied, since a random model with tied embeddings only repeats its last token."""
    made = tiny_llama(tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)
    # So that no greedy reply ends by chance.
    made.weights["lm_head.weight"][END] = 0
    save_file(made.weights, made.folder / "model.safetensors")
    roundel.convert(made.folder, made.folder / "llama.circle")
    (made.folder / "prose.txt").write_text(PROSE, "utf-8")
    return made


@pytest.fixture(scope="module")
def model(llama):
    return roundel.LanguageModel(llama.folder / "llama.circle")


@pytest.fixture
def cli(llama, monkeypatch, capfd):
    monkeypatch.chdir(llama.folder)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["roundel", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


def greedy(llama, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(llama.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def spelled(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def with_language(model, monkeypatch, **changes):
    predictor = model._predictor
    monkeypatch.setattr(predictor, "language", replace(predictor.language, **changes))


def test_a_greedy_reply_is_the_independent_llamas(llama, model):
    reply = model.generate("Hi", system="Be brief", max_tokens=24)
    assert reply.prompt_tokens == (START, *b"system:Be brief", USER, *b"Hi", REPLY)
    pieces = list(reply)
    expected = greedy(llama, reply.prompt_tokens, 24)
    assert len(set(expected)) > 8, "a constant reply proves nothing"
    assert (reply.tokens, reply.stop_reason) == (expected, "max_tokens")
    assert "".join(pieces) == reply.text == spelled(expected)
    assert min(reply.prompt_tokens_per_second, reply.tokens_per_second) > 0


def test_a_long_prompt_goes_in_chunks_and_the_reply_ends_with_the_context(llama, model):
    reply = model.generate(PROSE[:140], raw=True).to_json()
    prompt = [START, *PROSE[:140].encode()]
    assert (reply["prompt_tokens"], reply["stop_reason"]) == (prompt, "context")
    assert reply["tokens"] == greedy(llama, prompt, model.context - len(prompt))


def test_a_stop_token_ends_the_reply_unseen(model, monkeypatch):
    tokens = model.generate("Hi", max_tokens=5).to_json()["tokens"]
    with_language(model, monkeypatch, stop_tokens=(END, tokens[3]))
    reply = model.generate("Hi")
    assert (reply.text, reply.tokens, reply.stop_reason) == (spelled(tokens[:3]), tokens[:3], "end")


def test_replies_that_take_turns_do_not_disturb_each_other(model):
    alone = [model.generate(prompt, max_tokens=8).text for prompt in ("Hi", "Ho")]
    first, second = (model.generate(prompt, max_tokens=8) for prompt in ("Hi", "Ho"))
    next(first), next(second), next(first)
    assert [second.text, first.text] == alone[::-1]


def test_a_seed_repeats_its_reply(model):
    replies = [model.generate("Hi", max_tokens=12, seed=seed).text for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]


def test_messages_go_through_the_template(model):
    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": c} for role, c in zip(roles, "abc", strict=True)]
    expected = (START, USER, *b"aassistant:b", USER, *b"c", REPLY)
    assert model.generate(messages).prompt_tokens == expected


def test_a_model_without_a_template_continues_the_text(model, monkeypatch):
    with_language(model, monkeypatch, chat_template="")
    assert model.generate("Hi").prompt_tokens == (START, *b"Hi")
    with pytest.raises(roundel.OptionError, match="the model has none"):
        model.generate("Hi", system="Be brief")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 157, {}, "160 tokens.*context of 160.*--context"),
        ("\udc80", {}, "cannot be tokenized"),
        (5, {}, "must be text"),
        ([{"role": "user"}], {}, "must be text"),
        ("Hi", {"raw": True, "system": "Be brief"}, "the prompt is raw"),
        ("Hi", {"temperature": -1}, "temperature is -1"),
        ("Hi", {"temperature": float("nan")}, "temperature is nan"),
        ("Hi", {"top_p": 1.5}, "from 0 to 1"),
        ("Hi", {"max_tokens": 2.5}, "max_tokens is 2.5"),
        ("Hi", {"seed": -1}, "seed is -1"),
    ],
    ids=range(10),
)
def test_a_bad_request_is_refused_before_anything_runs(model, prompt, options, message):
    with pytest.raises(roundel.RoundelError, match=message):
        model.generate(prompt, **options)


def test_another_kind_of_model_is_refused(llama):
    classifier = small_classifier()[0]
    with pytest.raises(roundel.ModelError, match=r"no tokenizer.*roundel convert"):
        roundel.generate(roundel.Model(classifier), "Hi")
    dressed = replace(classifier, metadata=llama.model().metadata)
    with pytest.raises(roundel.ModelError, match="takes int32 tokens"):
        roundel.LanguageModel(roundel.Model(dressed), engine="reference")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if", "template fails"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "refuses the messages: no system role"),
        ("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "limit"),
    ],
)
def test_a_faulty_template_is_reported(monkeypatch, template, message):
    monkeypatch.setattr(chat, "MAX_STEPS", 1000)
    with pytest.raises(roundel.RoundelError, match=message):
        chat.render_chat(LanguageMetadata(8, (), template, {}, b""), [])


@settings(max_examples=100)
@given(WORDS, WORDS, st.binary(max_size=4))
def test_characters_come_whole_across_tokens(before, valid, anything):
    decoder, tokens = BYTES.stream(list(before.encode())), [*valid.encode(), 263, *anything]
    assert "".join(map(decoder.step, tokens)) + decoder.rest() == spelled(tokens)


def test_a_decoder_that_drops_a_first_space_keeps_the_others():
    pieces = ["▁one", "▁two", "<0xC3>", "<0xA9>"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    definition = {
        "version": "1.0",
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    decoder = Tokenizer(json.dumps(definition)).stream([0, 2, 3])
    assert list(map(decoder.step, [2, 3, 1, 0])) == ["", "é", " two", " one"]


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1, 0.7), (2, 0.3), (1, 0)])
def test_draws_follow_the_nucleus(temperature, top_p):
    places, logits = [599, 0, 255, 256, 300, 7], np.full(600, -np.inf, np.float32)
    logits[places] = np.log([0.3, 0.25, 0.2, 0.12, 0.08, 0.05])
    shares = np.exp(logits[places] / temperature)
    shares[1:] *= np.cumsum(shares)[:-1] < top_p * shares.sum()
    sampler, draws = Sampler(SamplingSettings(temperature, top_p=top_p), 0), 2000
    counts = np.bincount([sampler.pick(logits) for _ in range(draws)], minlength=600)
    assert counts[places][shares > 0].sum() == draws
    np.testing.assert_allclose(counts[places] / draws, shares / shares.sum(), atol=0.03)


def test_logits_that_are_not_numbers_are_reported():
    with pytest.raises(roundel.ModelError, match="logit nan"):
        Sampler(SamplingSettings(), None).pick(np.array([1, np.nan], np.float32))


def log_shares(llama, window):
    """For each byte of the prose but the first, from the bytes before it in its window."""
    tokens, step = list(PROSE.encode())[:-1], window - 1
    stretches = (tokens[start : start + step] for start in range(0, len(tokens), step))
    logits = np.concatenate([llama.logits([START, *stretch])[1:] for stretch in stretches])
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def expected_perplexity(logs):
    return np.exp(-logs[range(len(logs)), list(PROSE.encode())[1 : len(logs) + 1]].mean())


def test_perplexity_is_the_independent_llamas(llama, model, tmp_path):
    saved = tmp_path / "windows.txt"
    saved.write_text(PROSE, "utf-8-sig", newline="\r\n")
    assert model.perplexity(saved) == pytest.approx(expected_perplexity(log_shares(llama, 160)))
    first = expected_perplexity(log_shares(llama, 32)[:62])
    assert model.perplexity(saved, window=32, limit=2) == pytest.approx(first)


def test_diff_measures_two_models_on_a_text(llama, cli):
    other = tiny_llama("other", tie_word_embeddings=False, rope_theta=10)
    assert cli("convert", "other", "other.circle", "--context", "64")[0] == 0
    first, second = log_shares(llama, 64), log_shares(other, 64)
    status, out, _ = cli("diff", "llama.circle", "other.circle", "--text", "prose.txt", "--json")
    assert status == 0
    assert json.loads(out) == {
        "tokens": len(first),
        "window": 64,
        "perplexity": pytest.approx([expected_perplexity(first), expected_perplexity(second)]),
        "kl_divergence": pytest.approx((np.exp(first) * (first - second)).sum(1).mean(), 1e-4),
        "top1_match": np.mean(first.argmax(axis=1) == second.argmax(axis=1)),
    }
    _, out, _ = cli("diff", "llama.circle", "llama.circle", "--data", "prose.txt", "--limit", "1")
    assert "on 159 tokens" in out
    assert "100.0%" in out
    status, _, err = cli("diff", "llama.circle", "llama.circle", "--text", "prose.txt", "--layers")
    assert (status, "--layers does not apply" in err) == (2, True)


def test_models_with_different_tokens_are_not_compared(llama, model):
    other, definition = copy(model._predictor), byte_tokenizer()
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    other.tokenizer = Tokenizer(json.dumps(definition))
    other.language = replace(other.language, packed_tokenizer=b"")
    with pytest.raises(roundel.InputError, match="different tokens"):
        compare_text(model._predictor, other, llama.folder / "prose.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too little text"),
        (b" \n\n", "too little text"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
        (b"x" * 101, "over the limit"),
    ],
    ids=range(5),
)
def test_a_bad_text_is_refused(model, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 100)
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(roundel.RoundelError, match=rf"bad\.txt.*{message}"):
        model.perplexity(tmp_path / "bad.txt")


def test_the_command_streams_text_and_reports_its_pace(model, cli):
    words = ["--max-tokens", "40", "--temperature", "1.5", "--top-p", "0.9", "--seed", "3"]
    reply = model.generate("Hi", max_tokens=40, temperature=1.5, top_p=0.9, seed=3)
    assert (
        json.loads(cli("generate", "llama.circle", "Hi", *words, "--json")[1])["text"] == reply.text
    )
    status, out, err = cli("generate", "llama.circle", "Hi", *words)
    controls = {c for c in reply.text if c < " " and c not in "\n\t"}
    assert controls
    assert (status, controls & set(out)) == (0, set())
    assert all(c in out for c in reply.text if c.isprintable())
    assert err.startswith("Prompt: 5 tokens at ")
    assert err.endswith(" tokens/s. Stopped by --max-tokens.\n")
    status, out, err = cli("generate", "llama.circle", "x" * 200)
    assert (status, out) == (1, "")
    assert err.startswith("error: the prompt has 203 tokens")


def test_a_template_may_mark_its_replies_for_training():
    template = "a {%- generation %}\n{{ messages[0].content }}{% endgeneration -%} generation"
    language = LanguageMetadata(8, (), template, {}, b"")
    assert render_chat(language, [{"role": "user", "content": "b"}]) == "abgeneration"


def test_a_raw_prompt_gets_one_start_token_and_no_end_token():
    definition = byte_tokenizer()
    pieces = {token["id"]: token["content"] for token in definition["added_tokens"]}
    start, end = ({"SpecialToken": {"id": pieces[n], "type_id": 0}} for n in (START, END))
    text = {"Sequence": {"id": "A", "type_id": 0}}
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {p: {"id": p, "ids": [n], "tokens": [p]} for n, p in pieces.items()},
    }
    tokenizer = Tokenizer(json.dumps(definition))
    for prompt in ("hi", pieces[START] + "hi"):
        assert tokenizer.encode_start(prompt) == [START, *b"hi"]


def test_a_reply_ends_where_the_template_ends_a_turn(llama, monkeypatch):
    model = roundel.LanguageModel(llama.folder / "llama.circle")
    pieces = {token["id"]: token["content"] for token in byte_tokenizer()["added_tokens"]}
    template = "{% for m in messages %}{{ m.content }} " + pieces[USER] + "\n{% endfor %}"
    with_language(model, monkeypatch, chat_template=template, stop_tokens=(END,))
    picks = iter([*b"ok", USER, *b"more"])
    monkeypatch.setattr(Sampler, "pick", lambda *_: next(picks))
    reply = model.generate("Hi", max_tokens=6)
    assert (reply.text, reply.stop_reason) == ("ok", "end")
