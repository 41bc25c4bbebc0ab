"""The JavaScript module's interface, in Node."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh64_intdigest

import roundel
from roundel.formats.package.compiled import CompiledFile
from roundel.ir import DType, Symbol, Tensor
from tests.support.models.control_flow import accumulator, repeated_dense
from tests.support.sketch import F32, Sketch
from tests.support.web import JavaScriptError, assert_web_agrees, compiled

HOSTILE = '\ufeff</script>`${process.exit(9)}`"\\ {0} $& é\u2028'
OPEN = "const s = await Session.open(source); const floats = (n) => new Float32Array(n);"
ROWS, COLUMNS = Symbol("rows").dim, Symbol("columns").dim


def error_of(js, body, **given):
    with pytest.raises(JavaScriptError) as caught:
        js(body, **given)
    return str(caught.value)


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """Gathers rows of a table with three columns. Its names would harm code that pasted them."""
    s = Sketch(dtype=F32)
    table = s.input(F32, [ROWS, 3], name="__proto__")
    indices = s.input(DType.INT32, [COLUMNS], name="data")
    model = s.model(s.add("GATHER", table, indices, name=HOSTILE))
    return compiled(model, tmp_path_factory.mktemp("lookup") / "with space #1")


def test_inputs_go_by_position_or_by_name_and_names_stay_text(js, lookup):
    body = """
        const [table, indices] = [floats(6).map((_, n) => n), Int32Array.of(1)];
        const named = [["data", indices], ["__proto__", { data: table, shape: [2, 3] }]];
        const mappings = [new Map(named), Object.fromEntries(named)];
        const runs = [s.run(table, indices), ...mappings.map((mapping) => s.run(mapping))];
        s.run(floats(6), indices);
        const steps = s.profile(table, indices);
        return [runs, s.inputs[0], s.outputs[0].name, runs[0][0].name, steps];"""
    runs, port, *names, (step,) = js(OPEN + body, source=lookup)
    assert [rows.tolist() for (rows,) in runs] == [[[3, 4, 5]]] * 3
    assert names == [HOSTILE] * 2
    unquantized = {"scale": None, "zeroPoint": 0}
    assert port == {"name": "__proto__", "dtype": "float32", "shape": ["rows", 3], **unquantized}
    assert "GATHER" in step["label"]
    assert 0 <= step["milliseconds"] < 60_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", 'takes "__proto__" (float32[rows, 3]), "data" (int32[columns]), but got 0 inputs'),
        ("{ data: one }", 'input "__proto__" (float32[rows, 3]) is missing'),
        ("{ x: one }", 'has no input "x"; it has "__proto__", "data"'),
        ("one, one", "takes Float32Array, but got Int32Array"),
        ("[1, 2, 3], one", "takes Float32Array, but got Array"),
        ("null, one", "takes Float32Array, but got Null"),
        ("floats(4), one", "got 4 values, but needs 6 for the shape [2, 3]"),
        ("{ data: floats(3), shape: [3] }, one", "cannot have the shape [3]"),
        ("{ data: floats(3), shape: [-1, -3] }, one", "whole numbers, none negative"),
        ("{ data: floats(4), shape: [2, 2] }, one", "cannot take inputs of shape [2, 2], [1]"),
        ("{ data: floats(0), shape: [0, 2 ** 32 + 3] }, one", "cannot take inputs of shape"),
        ("floats(3), Int32Array.of(77)", "77"),
    ],
)
def test_a_wrong_input_is_explained_and_the_session_goes_on(js, lookup, arguments, message):
    body = f"""
        const one = Int32Array.of(0);
        s.run(floats(3), one);
        try {{ s.run({arguments}); }} catch (error) {{
            const [output] = s.run(floats(3).fill(5), one);
            return [error instanceof RoundelError, error.kind, error.message, output];
        }}"""
    is_ours, kind, text, output = js(OPEN + body, source=lookup)
    assert (is_ours, kind, output.tolist()) == (True, "input", [[5, 5, 5]])
    assert message in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source + '/nothing'", "(file): cannot read"),
        ("7", "(option): give the package as"),
        ("new Uint8Array(0)", "(file): this is not a compiled package"),
        (
            "source, { floatIo: true }",
            '(option): there is no option "floatIo"; choose from floatIO',
        ),
        ("source, { signature: 'x' }", '(option): the model has no signature "x"'),
        ("source, { target: 'avx2' }", 'no code for "avx2" on this engine, but only for simd128'),
    ],
)
def test_a_wrong_source_or_option_is_explained(js, lookup, arguments, message):
    assert message in error_of(js, f"await Session.open({arguments})", source=lookup)


def test_a_package_opens_from_a_file_url_and_from_unaligned_bytes(js, lookup):
    content = np.frombuffer(b"?" + (lookup / "model.roundel").read_bytes(), np.uint8)
    body = """
        const bytes = content.data.subarray(1);
        const sources = [url, new URL(`${url}/model.roundel`), bytes, new Response(bytes)];
        return Promise.all(sources.map(async (one) => (await Session.open(one)).target));"""
    assert js(body, url=lookup.as_uri(), content=content) == ["simd128"] * 4


def test_damage_to_any_part_is_refused(js, tmp_path):
    path = compiled(accumulator(), tmp_path / "p") / "model.roundel"
    content, file = path.read_bytes(), CompiledFile(path, "p")
    (code,) = file.index.instruction_sets
    program = file.program(code.programs[0])
    blobs = code.support, code.programs[0].program, program.code, program.variables[0].initial
    index_offset, *_ = struct.unpack("<q", content[-32:-24])
    places = [index_offset, -32, -17, -16, -1, *(b.offset + b.size - 1 for b in blobs if b.size)]

    def refusal(changed):
        return error_of(js, "await Session.open(x.data)", x=np.frombuffer(changed, np.uint8))

    for place in places:
        changed = bytearray(content)
        changed[place] ^= 0x40
        assert "(file): the package is damaged" in refusal(changed)
    for length in (9, 40, len(content) // 2, len(content) - 1):
        assert "(file): the package is damaged" in refusal(content[:length])
    assert "format has version 9" in refusal(content[:8] + b"\x09" + content[9:])


def test_a_package_for_another_platform_is_refused(js, tmp_path):
    options = {"platform": "aarch64-linux", "target": "neon", "threads": 1}
    package = roundel.compile(roundel.Model(repeated_dense(2)), tmp_path / "p", **options)
    message = "is compiled for aarch64-linux; compile it with --platform wasm32"
    assert message in error_of(js, OPEN, source=package)


def test_the_checksum_is_xxh64(js, sdk, rng):
    content = np.r_[rng.integers(0, 256, 5000, np.uint8), np.full(200, 255, np.uint8)]
    lengths = [*range(70), 5000, 5200]
    body = """
        const { checksum } = await import(url);
        return lengths.map((n) => `${BigInt.asUintN(64, checksum(x.data.subarray(0, n)))}`);"""
    got = js(body, url=(sdk / "checksum.js").as_uri(), x=content, lengths=lengths)
    assert got == [str(xxh64_intdigest(content[:length])) for length in lengths]


def test_signatures_share_state_until_a_reset(js, tmp_path):
    body = """
        const add = await Session.open(source, { signature: "add" });
        const peek = () => [...add.signature("peek").run()[0].data];
        const totals = [peek()];
        for (const n of [1, 5]) add.run({ x: Float32Array.of(n, -n) });
        totals.push(peek());
        add.reset();
        return [add.signatures, [...totals, peek()]];"""
    package = compiled(accumulator(), tmp_path / "p")
    assert js(body, source=package) == [["add", "peek"], [[10, 20], [16, 14], [10, 20]]]


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
def test_quantized_ports_take_and_give_floats(js, tmp_path, dtype):
    s = Sketch(dtype=dtype)
    model = s.model(s.weighted("FULLY_CONNECTED", s.operand([ROWS, 7]), [5, 7], bias=False))
    x, package = 3 * s.random(F32, [9, 7]), compiled(model, tmp_path / "p")
    x[0, :2] = np.inf, -1e30
    ((got,),) = js.run(package, [[x]], floatIO=True)
    (expected,) = roundel.Session(roundel.Model(model), engine="reference", float_io=True).run(x)
    np.testing.assert_array_equal(got, expected, strict=True)
    assert "{ floatIO: true }" in error_of(js, OPEN + "s.run(x)", source=package, x=x)


def test_loops_broadcasts_and_sizes_that_depend_on_data(js, tmp_path):
    assert_web_agrees(js, tmp_path / "loop", repeated_dense(3), [np.float32([[1, 2, 3, 4]])])
    s = Sketch(dtype=F32)
    a, b = s.operand([ROWS, 2]), s.operand([COLUMNS, 2])
    model = s.model(s.add("WHERE", s.add("LESS", a, b, dtype=DType.BOOL), dtype=DType.INT64))
    rows = (3, 3), (40_000, 40_000), (1, 5), (0, 0), (2, 2)
    assert_web_agrees(
        js, tmp_path / "p", model, *([s.random(F32, [n, 2]) for n in r] for r in rows)
    )


@pytest.mark.parametrize("placeholder", [(), (1, 1)])
def test_an_output_whose_declared_shape_is_a_placeholder(js, tmp_path, placeholder):
    s = Sketch(dtype=F32)
    x, multiples = s.operand([3, 2]), s.given(np.int32([2, 4]))
    (tiled,) = s.add_all("TILE", [x, multiples], [Tensor("tiled", F32, placeholder)])
    model, inputs = s.case(tiled, s.add("NEG", x))
    assert_web_agrees(js, tmp_path / "web", model, inputs)
    shape = js(OPEN + "return s.outputs[0].shape", source=tmp_path / "web")
    assert list(map(type, shape)) == [str, str]
    native = roundel.compile(roundel.Model(model), tmp_path / "native", target="host", threads=1)
    assert [y.shape for y in roundel.Session(native).run(*inputs)] == [(6, 8), (3, 2)]


def test_memory_grows_with_the_shapes_and_no_further(js, tmp_path):
    s = Sketch(dtype=F32)
    x = s.operand([ROWS])
    outer = s.add("MUL", s.add("EXPAND_DIMS", x, np.int32(1)), x)
    model = s.model(s.add("REDUCE_MAX", s.add("CUMSUM", outer, np.int32(0)), np.int32([0, 1])))
    body = """
        const sizes = Array.from({ length: 30 }, (_, n) => 20 * (n + 1));
        const results = [...sizes, 3].map((n) => s.run(floats(n).fill(2))[0].data[0]);
        let refusal;
        try { s.run(floats(1e5)); } catch (error) { refusal = error.message; }
        return [results, s.memoryBytes, refusal, s.run(floats(1).fill(3))[0].data[0]];"""
    results, size, refusal, after = js(OPEN + body, source=compiled(model, tmp_path / "p"))
    assert (results, after) == ([4 * n for n in (*range(20, 601, 20), 3)], 9)
    assert 4 * 600**2 < size < 10 << 20
    assert "to stay within 1 GiB" in refusal


def test_the_heap_reuses_freed_blocks_and_reports_exhaustion(js, sdk):
    body = """
        const heap = new (await import(url)).Heap();
        const [a, b, c] = [100, 100, 100].map((size) => heap.allocate(size));
        for (const address of [b, a]) heap.release(address);
        if (heap.allocate(250) !== a || heap.allocate(1) !== c + 128) return;
        heap.allocate(2 ** 32);"""
    assert "(memory): there is no memory" in error_of(js, body, url=(sdk / "heap.js").as_uri())


def test_the_declarations_name_each_member_of_a_session(js, sdk, lookup):
    body = "return [...Object.keys(s), ...Object.getOwnPropertyNames(Session.prototype), 'open']"
    declared = re.search(
        r"class Session \{(.*?)^\}", (sdk / "roundel.d.ts").read_text(), re.M | re.S
    )[1]
    names = re.findall(r"^  (?:\w+ )?(\w+)[:(]", declared, re.M)
    assert set(names) == set(js(OPEN + body, source=lookup))


def test_the_module_replaces_an_earlier_copy_but_no_file_of_a_project(cli):
    Path("package.json").write_text("{}")
    outcome = cli("sdk -o . --platform wasm32")
    assert outcome.status != 0
    assert "would replace package.json" in outcome.err
    assert Path("package.json").read_text() == "{}"
    assert not Path("roundel.js").exists()
    assert [cli("sdk -o roundel --platform wasm32").status for _ in range(2)] == [0, 0]
