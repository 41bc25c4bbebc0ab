"""Checks partitioning, its files, and running the connected parts."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.formats.partition.table import PartitionTable, read_table
from roundel.formats.source import ModelFile
from roundel.ir import Model, Tensor
from roundel.passes.surgery.partition import partitioned
from tests.support.engines import interpret
from tests.support.models.control_flow import accumulator
from tests.support.sketch import F32, Sketch

TABLE = "[partition]\nbackends=cpu,npu\ndefault=cpu\ncomply=opcode\n\n[OPCODE]\nABS=npu\n"
X = np.float32([1, -2, 3])


def diamond(names=("x", "neg", "abs", "y")):
    s = Sketch(dtype=F32)
    x = s.input(F32, [3])
    negated = s.add("NEG", x)
    size = s.add("ABS", negated)
    y = s.add("ADD", size, x)
    renamed = zip((x, negated, size, y), names, strict=True)
    return Model((s.graph(y).rewired({t: replace(t, name=name) for t, name in renamed}),))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    roundel.Model(diamond()).save("m.circle")
    Path("m.part").write_text(TABLE)
    return tmp_path


def run(model, inputs):
    return roundel.Session(model, engine="reference").run(*inputs)


def run_one_by_one(path, inputs):
    """As ONE's driver does: each part's file on its own, with values passed by name."""
    listing = json.loads(path.read_text("utf-8"))
    values = dict(zip(listing["source"]["inputs"], inputs, strict=True))
    for part in listing["parts"]:
        results = run(path.parent / part["file"], [values[name] for name in part["inputs"]])
        values.update(zip(part["outputs"], results, strict=True))
    return [values[name] for name in listing["source"]["outputs"]]


def assert_parts_give(path, inputs, expected):
    for results in (
        run_one_by_one(path, inputs),
        run(path, inputs),
        run(path.with_suffix(".ini"), inputs),
    ):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)


def test_the_files_are_ones(folder):
    path = roundel.partition("m.circle", "m.part")
    assert json.loads(path.read_text()) == {
        "source": {"file": "m.circle", "inputs": ["x"], "outputs": ["y"]},
        "parts": [
            {"file": "m.00001_cpu.circle", "inputs": ["x"], "outputs": ["neg"]},
            {"file": "m.00002_npu.circle", "inputs": ["neg"], "outputs": ["abs"]},
            {"file": "m.00003_cpu.circle", "inputs": ["abs", "x"], "outputs": ["y"]},
        ],
    }
    ini = Path("m.conn.ini").read_text()
    assert ini.startswith(
        "[source]\nfile=m.circle\ni1=x\no1=y\n\n[models]\nm1=m.00001_cpu.circle\n"
    )
    assert ini.endswith("[m.00003_cpu.circle]\nfile=m.00003_cpu.circle\ni1=abs\ni2=x\no1=y\n")
    assert_parts_give(path, [X], [abs(X) + X])
    np.testing.assert_array_equal(roundel.Session(path).run(x=X), [abs(X) + X])


@pytest.mark.parametrize("names", [["t"] * 4, ["", "a\n[b]", " #=;% ", "é;x=1"]])
def test_any_names_connect(folder, names):
    path = roundel.partition(roundel.Model(diamond(names)), "m.part", "new/parts")
    assert_parts_give(path, [X], [abs(X) + X])


def test_ports_that_no_node_touches_stay(folder):
    s = Sketch(dtype=F32)
    x, _, passed = (s.input(F32, [3]) for _ in range(3))
    y = s.add("ABS", s.add("NEG", x))
    model = roundel.Model(s.model(y, passed, Tensor.constant("c", X * 5), y, x))
    path = roundel.partition(model, "m.part", ".")
    assert_parts_give(path, [X, X * 2, X * 3], [abs(X), X * 3, X * 5, abs(X), X])


def test_weights_are_decoded_in_the_part_that_reads_them(folder):
    s = Sketch(dtype=F32)
    weights = s.add("NEG", s.add("DEQUANTIZE", np.float16([1, 2, 3]), dtype=F32))
    model = s.model(s.add("MUL", s.add("ABS", s.input(F32, [3])), weights))
    parts = partitioned(model, read_table("m.part")).parts
    operators = [[node.op for node in part.model.main.nodes] for part in parts]
    assert operators == [["ABS"], ["DEQUANTIZE", "NEG", "MUL"]]


def test_dynamic_dimensions_cross(folder):
    model = roundel.load("m.circle").with_input_shapes([[-1]])
    assert_parts_give(roundel.partition(model, "m.part", "."), [X[:2]], [(abs(X) + X)[:2]])


def test_nodes_that_share_variables_stay_together(folder):
    model = roundel.Model(accumulator())
    session = roundel.Session(roundel.partition(model, "m.part", "."), engine="reference")
    assert [session.run(X[:2])[1].tolist() for _ in range(2)] == [[11, 18], [12, 16]]
    Path("m.part").write_text(TABLE.replace("ABS", "ADD"))
    with pytest.raises(roundel.OptionError, match="ADD 'after:0' to npu, but they must be in one"):
        roundel.partition(model, "m.part", ".")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 2)), max_size=14))
def test_the_parts_of_any_graph_run_in_order(steps):
    s, rules = Sketch(dtype=F32), {}
    tensors = [s.given(X), s.given(X * 3)]
    for near, far, backend in steps:
        tensors.append(s.add("SUB", tensors[~near % len(tensors)], tensors[far % len(tensors)]))
        rules[tensors[-1].name] = "abc"[backend]
    model = s.model(*tensors[1::2], tensors[-1])
    values = {"input0": X, "input1": X * 3}
    for backend, part in partitioned(model, PartitionTable("a", True, rules)).parts:
        assert {rules[node.outputs[0].name] for node in part.main.nodes} <= {backend}
        results = interpret(part, [values[tensor.name] for tensor in part.main.inputs])
        values.update(zip((tensor.name for tensor in part.main.outputs), results, strict=True))
    expected = interpret(model, s.values)
    np.testing.assert_array_equal([values[t.name] for t in model.main.outputs], expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "; rules\n[Partition]\n  Backends = cpu; npu\n  DEFAULT = CPU # most\n[opcode]\nabs = NPU",
        TABLE.replace("default=cpu", "default=npu") + "_=cpu\n",
    ],
)
def test_a_table_may_be_typed_in_many_ways(folder, text):
    Path("typed.part").write_bytes(text.encode())
    assert read_table("typed.part") == read_table("m.part")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ABS=npu", "ABS=gpu", "'gpu', that of 'abs', is not listed; choose from cpu, npu"),
        ("ABS=npu", "ABS npu", "line 7 is not KEY=VALUE"),
        ("ABS=npu", "ABS=npu\nABS=cpu", "line 8 gives 'ABS' again"),
        ("cpu,npu", "cpu,../npu", "cannot name a backend"),
        ("default=cpu", "", "no default"),
        ("=opcode", "=opname", r"the rules are in \[OPCODE\]"),
        ("[OPCODE]", "[OPCODES]", "unknown section 'opcodes'"),
        ("[partition]", "", r"before any \[section\]"),
    ],
)
def test_mistakes_in_a_table_are_named(folder, old, new, message):
    Path("m.part").write_text(TABLE.replace(old, new))
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.partition("m.circle", "m.part", "parts")
    assert not Path("parts").exists()


def test_a_misspelled_rule_warns(folder):
    Path("m.part").write_text(TABLE + "CONV2D=npu\nMUL=npu")
    with pytest.warns(
        UserWarning, match="'CONV2D', so its rule does nothing; did you mean 'CONV_2D"
    ):
        roundel.partition("m.circle", "m.part")


def test_a_failure_leaves_the_folder_as_it_was(folder):
    Path("m.00001_cpu.circle").write_text("old")
    Path("m.conn.json").mkdir()
    before = sorted(folder.iterdir())
    with pytest.raises(roundel.FileError, match=r"m\.conn\.json: it is not a regular file"):
        roundel.partition("m.circle", "m.part")
    assert (sorted(folder.iterdir()), Path("m.00001_cpu.circle").read_text()) == (before, "old")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["parts"].pop(1), "nothing gives 'abs'"),
        (lambda c: c["parts"].append(c["parts"][1]), "lists 'm.00002_npu.circle' 2 times"),
        (lambda c: c["source"]["inputs"].append("abs"), "both .* give 'abs'"),
        (lambda c: c["parts"][0].update(file="../m.circle"), "outside its folder"),
        (lambda c: c["parts"][0].update(file="gone.circle"), "no such file"),
        (lambda c: c["parts"][0].update(inputs=["x", "z"]), "lacks the listed input 'z'"),
        (lambda c: c["parts"][0].update(inputs=[1]), "a name in place of 1"),
        (lambda c: c.pop("source"), "no `source`"),
    ],
)
def test_wrong_connections_are_refused(folder, change, message):
    path = roundel.partition("m.circle", "m.part", "parts")
    connections = json.loads(path.read_text())
    change(connections)
    path.write_text(json.dumps(connections))
    with pytest.raises(roundel.RoundelError, match=message):
        roundel.load(path)


def test_the_order_of_the_list_is_free_and_the_digest_covers_the_parts(folder):
    path = roundel.partition("m.circle", "m.part")
    connections = json.loads(path.read_text())
    connections["parts"].reverse()
    path.write_text(json.dumps(connections, sort_keys=True))
    np.testing.assert_array_equal(run(path, [X]), [abs(X) + X])
    before = ModelFile(path).digest
    Path("m.00002_npu.circle").write_bytes(Path("m.00002_npu.circle").read_bytes() + b"\0")
    assert ModelFile(path).digest != before


def test_the_command_overrides_the_table(cli, folder):
    report = cli("partition m.circle --part m.part -o out --backends npu,dsp --default dsp --json")
    assert [part["backend"] for part in report.json["parts"]] == ["dsp", "npu", "dsp"]
    assert roundel.load(report.json["connections"]).outputs == roundel.load("m.circle").outputs


@pytest.mark.filterwarnings("ignore:no operator is named 'WWW'")
def test_ones_cases_have_their_counts_and_values(corpus, tmp_path, rng):
    cases = json.loads((corpus / "partition" / "index.json").read_text())
    assert cases
    for name, case in cases.items():
        (recipe,) = corpus.glob(f"recipes/*/{case['recipe']}.recipe")
        model = roundel.load(recipe)
        path = roundel.partition(model, corpus / "partition" / f"{name}.part", tmp_path / name)
        assert case["parts"] in (None, len(json.loads(path.read_text())["parts"])), name
        inputs = [rng.uniform(0.5, 2, port.shape).astype(port.dtype) for port in model.inputs]
        assert_parts_give(path, inputs, run(model, inputs))
