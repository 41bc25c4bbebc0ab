"""Prefix reuse, speculation, schemas, tools and the `chat` command, on a tiny random Llama."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.cli.main import main
from roundel.ir import DType, Model, Symbol, Tensor
from roundel.llm.decoding.sampling import Sampler, SamplingSettings
from roundel.llm.predictor import Predictor
from roundel.ops import make_node
from roundel.ops.core.builder import GraphBuilder
from roundel.ops.core.value import int32s
from tests.support.models.llama import END, REPLY, START, USER, tiny_llama

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}T:{{ tool.name }}{% endfor %}"
    "{% for document in documents or [] %}D:{{ document.text }}{% endfor %}"
    "{% for m in messages %}{{ '<|reply|>' if m.role == 'assistant' else '<|user|>' }}"
    "{{ m.content or '' }}{% for call in m.tool_calls %}C:{{ call.function.name }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|reply|>{% endif %}"
    "{% if enable_thinking is false %}!{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "size": {"enum": [1, 20]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
TOOLS = [{"name": "add"}]
CALL = b'<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its greedy replies are lower-case letters, so they are tokenized as they were written."""
    from safetensors.numpy import save_file

    folder = tmp_path_factory.mktemp("llama")
    made = tiny_llama(folder, template=TEMPLATE, tie_word_embeddings=False)
    head = made.weights["lm_head.weight"]
    head[: ord("a")] = head[ord("z") + 1 :] = 0
    save_file(made.weights, folder / "model.safetensors")
    roundel.convert(folder, folder / "llama.circle")
    return folder / "llama.circle"


@pytest.fixture
def model(path):
    return roundel.LanguageModel(path)


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def cli(path, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(command, *words, typed=b"", stream=io.TextIOWrapper):
        monkeypatch.setattr(sys, "stdin", stream(io.BytesIO(typed), "utf-8"))
        monkeypatch.setattr(sys, "argv", ["roundel", command, str(path), *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


def user(text):
    return {"role": "user", "content": text}


def linked_list(rest):
    node = {"type": "object", "properties": {"next": rest}, "required": ["next"]}
    return {"$defs": {"node": node | {"additionalProperties": False}}, "$ref": "#/$defs/node"}


def saved():
    return [message["content"] for message in json.loads(Path("c.json").read_text())["messages"]]


def script(monkeypatch, *tokens):
    """Makes the model write these tokens. An exception among them is raised."""
    picks = iter(tokens)

    def pick(*_):
        if isinstance(token := next(picks), int):
            return token
        raise token

    monkeypatch.setattr(Sampler, "pick", pick)


def runs_of(predictor, monkeypatch):
    """Returns a list that gains the length of each run."""
    lengths, run = [], predictor.session.run

    def counting(*inputs):
        lengths.append(inputs[0].size)
        return run(*inputs)

    monkeypatch.setattr(predictor.session, "run", counting)
    return lengths


def test_a_second_turn_runs_only_its_new_tokens(model, path, monkeypatch):
    first = model.generate("x" * 130, max_tokens=6)
    messages = [user("x" * 130), first.message, user("Go on")]
    runs = runs_of(model._predictor, monkeypatch)
    second, fresh = model.generate(messages, max_tokens=8), roundel.generate(path, messages)
    assert second.text == fresh.text[:8]
    assert (second.reused_tokens, fresh.reused_tokens, runs[0]) == (138, 0, 8)


def test_any_prefix_is_reused_and_the_logits_are_a_fresh_starts(model, path, rng):
    predictor, fresh, tokens = model._predictor, roundel.LanguageModel(path)._predictor, []
    for kept, added, count in [(0, 140, 1), (70, 3, 4), (73, 0, 1), (1, 131, 8), (20, 0, 2)]:
        tokens = tokens[:kept] + rng.integers(1, 256, added).tolist()
        fresh.clear()
        expected = [fresh.next_logits(tokens[: len(tokens) - n]) for n in range(count)]
        np.testing.assert_array_equal(predictor.last_logits(tokens, count), expected[::-1])


def test_scoring_empties_the_cache(model, tmp_path):
    (tmp_path / "text.txt").write_text("Some other text")
    before = model.generate("Hello", max_tokens=8).text
    model.perplexity(tmp_path / "text.txt")
    assert model.generate("Hello", max_tokens=8).text == before


def summing_model(language):
    """Its logit is the sum of all the tokens so far, which it keeps in a recurrent variable."""
    builder, length = GraphBuilder(), Symbol("seq").dim
    add = builder.add
    tokens, positions = (builder.input(DType.INT32, [1, length], name=name) for name in "tp")
    wanted = builder.input(DType.INT32, [Symbol("count").dim], name="wanted")
    handle, before = Tensor("sum", DType.RESOURCE, ()), Tensor("before", DType.INT32, (1, 1))
    builder.add_unchecked(make_node("VAR_HANDLE", [], handle, shared_name="sum"))
    builder.add_unchecked(make_node("READ_VARIABLE", [handle], before))
    goes_on = add("MINIMUM", add("GATHER", positions, int32s([0]), axis=1), int32s([1]))
    sums = add("ADD", add("CUMSUM", tokens, np.int32(1)), add("MUL", before, goes_on))
    total = add("REDUCE_MAX", sums, int32s([1]), keep_dims=True)
    builder.add_unchecked(make_node("ASSIGN_VARIABLE", [handle, total]))
    column = add("RESHAPE", add("GATHER", sums, wanted, axis=1), int32s([1, -1, 1]))
    graph = builder.graph(add("CAST", column, dtype=DType.FLOAT32))
    return Model((graph,), metadata=language.entries)


def test_recurrent_state_resumes_from_a_snapshot(model, monkeypatch):
    language = replace(model._predictor.language, context=999, recurrent_state=("sum",))
    predictor = Predictor(summing_model(language))
    runs, prompt = runs_of(predictor, monkeypatch), list(range(1, 201))
    for tokens, expected in [
        (prompt, [128, 71, 1]),
        ([*prompt, 5], [1]),
        ([*prompt, 5, 6, 7, 8], [2, 1]),
        ([*prompt, 9, 9], [2, 1]),
        ([*prompt, 9, 9], [1]),
        (prompt[:150], [21, 1]),
        (prompt[1:9], [7, 1]),
    ]:
        runs.clear()
        assert (predictor.next_logits(tokens), runs) == (sum(tokens), expected)
    assert not predictor.can_speculate
    with pytest.raises(roundel.ModelError, match="variable 'other'"):
        Predictor(summing_model(replace(language, recurrent_state=("other",))))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.05, "seed": 1}, {"max_tokens": 99}])
def test_speculation_saves_runs_and_changes_nothing(model, monkeypatch, options):
    plain = model.generate("Hi", speculate=False, **options).to_json()
    runs = runs_of(model._predictor, monkeypatch)
    reply = model.generate("Hi", **options).to_json()
    assert (reply["tokens"], reply["stop_reason"]) == (plain["tokens"], plain["stop_reason"])
    assert len(runs) + reply["speculated_tokens"] == len(reply["tokens"])
    assert reply["speculated_tokens"] > plain["speculated_tokens"] == 0
    assert sum(runs) > len(reply["tokens"]), "no guess failed, which proves too little"


def test_a_stop_string_ends_the_reply_unseen(model, monkeypatch):
    script(monkeypatch, *b"a<b<end", *b"a<e", END, *b"a", USER)
    replies = [model.generate("Hi", stop=stop) for stop in ("<end", "<end", ["x", "<|user|>"])]
    assert [(list(reply), reply.stop_reason) for reply in replies] == [
        (["a", "<b"], "stop"),
        (["a", "<e"], "end"),
        (["a"], "stop"),
    ]


def test_the_checkpoints_settings_are_the_defaults(model, monkeypatch):
    def text(**options):
        return model.generate("Hi", max_tokens=30, **options).text

    own = {"temperature": 2, "top_k": 5, "repetition_penalty": 1.5}
    expected = [text(), text(**own, seed=1), text(**own | {"top_k": 2}, seed=1)]
    language = replace(model._predictor.language, sampling=SamplingSettings(**own))
    monkeypatch.setattr(model._predictor, "language", language)
    assert [text(temperature=0), text(seed=1), text(top_k=2, seed=1)] == expected
    assert len(set(expected)) == 3


def test_variables_tools_and_documents_reach_the_template(model):
    reply = model.generate("a", tools=TOOLS, documents=[{"text": "d"}], enable_thinking=False)
    assert reply.prompt_tokens == (START, *b"T:addD:d", USER, *b"a", REPLY, *b"!")


def test_a_template_does_not_double_the_prompts_start_token(model, monkeypatch):
    template = "{{ bos_token }}{{ messages[0].content }}"
    language = replace(model._predictor.language, chat_template=template)
    monkeypatch.setattr(model._predictor, "language", language)
    assert model.generate("<s>a").prompt_tokens == (START, *b"a")
    with pytest.raises(roundel.OptionError, match="no place for tools"):
        model.generate("a", tools=TOOLS)


def test_a_random_models_reply_fits_the_schema(model):
    for seed in range(5):
        value = model.generate("Hi", schema=SCHEMA, temperature=2, seed=seed).parsed
        assert (list(value), value["size"] in (1, 20)) == (["name", "size"], True)
        assert len(value["name"]) <= 4
    recursive = linked_list({"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
    assert model.generate("Hi", schema=recursive, max_tokens=9).text == '{"next": '
    with pytest.raises(roundel.InputError, match=r"cut short.*--max-tokens"):
        _ = model.generate("Hi", schema=SCHEMA, max_tokens=3).parsed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "fit the schema.*minimum"),
        ({"schema": {"enum": []}}, "fit the schema"),
        ({"schema": SCHEMA | {"required": ["absent"]}}, "fit the schema.*absent"),
        ({"schema": {"not": {"type": "string"}}}, "fit the schema.*not"),
        ({"schema": {"const": {1}}}, "read as JSON"),
        ({"schema": linked_list({"$ref": "#/$defs/node"})}, "fit the schema.*without end"),
        ({"schema": "{}"}, "must be a JSON object"),
        ({"stop": [""]}, "none empty"),
        ({"top_k": 1.5}, "top_k is 1.5"),
        ({"min_p": 2}, "min_p is 2"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"tools": [{}]}, "with a name"),
        ({"enable_thinkin": False}, "did you mean 'enable_thinking'"),
        ({"enable_thinking": False, "raw": True}, "the prompt is raw"),
    ],
    ids=range(14),
)
def test_a_bad_option_is_refused_before_anything_runs(model, options, message):
    with pytest.raises(roundel.OptionError, match=message):
        model.generate("Hi", **options)


def test_a_conversation_past_the_context_loses_nothing(model):
    messages = [user("Hello"), model.generate("Hello", max_tokens=4).message]
    with pytest.raises(roundel.InputError, match=r"conversation has 214 tokens.*context of 160"):
        model.generate([*messages, user("x" * 200)])
    assert model.generate([*messages, user("x")]).to_json()["reused_tokens"] == 11


def test_generate_reads_standard_input_and_takes_the_options(cli):
    Path("schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    words = "--schema", "schema.json", "--var", "enable_thinking=False", "--top-k", "5", "--json"
    status, out, _ = cli("generate", *words, typed=b"\xef\xbb\xbfa\r\nb\r\n")
    report = json.loads(out)
    assert (status, report["prompt_tokens"]) == (0, [START, USER, *b"a\nb", REPLY, *b"!"])
    assert list(json.loads(report["text"])) == ["name", "size"]
    for words, message in [
        (["-"], "standard input has no prompt"),
        (["a", "--schema", "{,}"], "--schema: it is not valid JSON"),
        (["a", "--schema", "schema.json", "--max-tokens", "2"], "cut short"),
        (["a", "--var", "seed=1"], "seed is an option"),
    ]:
        status, _, err = cli("generate", *words)
        assert (status > 0, message in err) == (True, True), err


def test_chat_continues_its_history_and_keeps_it_past_the_context(cli, model):
    words = "--history", "c.json", "--max-tokens", "5", "--system", "Be brief"
    status, out, _ = cli("chat", *words, typed=b"One\\\r\nmore\r\n\nTwo\n/undo\n")
    first = model.generate("One\nmore", system="Be brief", max_tokens=5).text
    assert (status, out.split()[0], saved()) == (0, first, ["Be brief", "One\nmore", first])
    status, out, err = cli("chat", *words, "--json", typed=b"Three\n" + b"x" * 200)
    assert saved() == ["Be brief", "One\nmore", first, "Three", json.loads(out)["text"]]
    assert (status, "error: the conversation has" in err) == (1, True)


def test_on_a_terminal_a_chat_outlasts_an_error_and_an_interruption(cli, monkeypatch):
    script(monkeypatch, *b"a", END, *b"b", KeyboardInterrupt())
    typed = b"\n".join([b"x" * 100, b"y" * 100, b"/forget", b"/retry", b"/exit", b"unread"])
    status, _, err = cli("chat", "--history", "c.json", typed=typed, stream=Terminal)
    assert (status, "no room for a reply" in err, saved()) == (0, True, ["y" * 100, "b"])


def test_chat_passes_on_the_results_of_tools(cli, monkeypatch):
    script(monkeypatch, *CALL, *CALL, END, *b"ok", END)
    typed = b"Sum\n/tool 1\n/tool 2"
    _, out, _ = cli("chat", "--tools", json.dumps(TOOLS), "--json", typed=typed)
    first, second = map(json.loads, out.splitlines())
    assert first["tool_calls"] == [{"name": "add", "arguments": {"a": 1}}] * 2
    assert second["prompt_tokens"][-16:] == [REPLY, *b"C:addC:add", USER, *b"1", USER, *b"2", REPLY]


@pytest.mark.parametrize("content", ['{"a": 1}', '{"messages": [1]}', '{"version": 2}', "notes"])
def test_chat_leaves_another_file_alone(cli, content):
    Path("c.json").write_text(content)
    status, _, err = cli("chat", "--history", "c.json", typed=b"Hi")
    assert (status, "c.json" in err, Path("c.json").read_text()) == (1, True, content)
