"""An nnpackage loads as one model, cannot reach outside itself, and is packed for onert."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest

import roundel
from roundel.formats.source import ModelFile
from roundel.ir import DType, Graph, Model, Node, Quantization, Record, Symbol, Tensor
from tests.support.engines import assert_agree, litert_reference
from tests.support.models.packages import CHAIN, binary, package_files, write_folder, write_zip
from tests.support.recipes import as_circle, built
from tests.support.sketch import F32
from tests.support.tools import package

A, B = np.float32([[1, 2]]), np.float32([[10, 20]])


@pytest.fixture(params=[write_folder, write_zip])
def store(request, tmp_path):
    return lambda files: request.param(tmp_path / "pkg", files)


def assert_runs_the_chain(model):
    assert_agree(roundel.Session(model).run(A, B), [(A + B) ** 2, A + B])


def test_connected_models_run_in_the_order_of_their_connections(store, tmp_path):
    path = store(package_files())
    assert_runs_the_chain(path)
    assert [port.name for port in roundel.load(path).outputs] == ["z", "model1/z"]
    roundel.load(path).save(tmp_path / "joined.tflite")
    outputs = litert_reference((tmp_path / "joined.tflite").read_bytes(), [A, B])
    assert_agree(outputs, [(A + B) ** 2, A + B])


def test_an_unconnected_package_is_its_first_model_whole(store):
    manifest = {"models": ["add.circle", "npu.tvn"], "model-types": ["circle", "tvn"]}
    model = replace(binary("ADD"), metadata=(("note", b"1"),))
    assert as_circle(ModelFile(store(package_files(manifest, add=model))).model) == as_circle(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"),
        lambda text: text.upper(),
        lambda text: text.decode().encode("utf-16"),
        lambda text: text.replace(b'"add', b'".\\\\add').replace(b"1:0:", b" 1 : 0 : "),
    ],
    ids=["bom-crlf", "upper-case", "utf-16", "typed"],
)
def test_a_manifest_as_users_save_it(store, change):
    files = package_files()
    files["Metadata/manifest"] = change(files.pop("metadata/MANIFEST"))
    assert_runs_the_chain(store(files))


def test_a_zip_of_the_folder_itself(tmp_path):
    files = {f"pkg/{name}": content for name, content in package_files().items()}
    assert_runs_the_chain(write_zip(tmp_path / "a.zip", {"__MACOSX/pkg/._add.circle": b""} | files))


def test_cached_code_follows_the_manifest_and_every_model(store):
    assert_runs_the_chain(store(package_files()))
    changed = store(package_files(add=binary("MUL")))
    assert_agree(roundel.Session(changed).run(A, B), [(A * B) ** 2, A * B])
    changed = store(package_files(CHAIN | {"pkg-outputs": ["1:0:0"]}))
    assert_agree(roundel.Session(changed).run(A, B), [A + B])


def test_the_dynamic_dimensions_of_different_models_stay_apart(store):
    x, y = (Tensor(name, F32, (Symbol("n").dim, 2)) for name in "xy")
    double = Model((Graph((x,), (y,), (Node("ADD", (x, x), (y,)),)),))
    manifest = {"models": ["add.circle"] * 2, "pkg-outputs": ["0:0:0", "1:0:0"]}
    long = np.ones((3, 2), np.float32)
    outputs = roundel.Session(store(package_files(manifest, add=double))).run(A, long)
    assert_agree(outputs, [2 * A, 2 * long])


def test_subgraphs_are_renumbered(store):
    def branching(op):
        x = 'operand { name: "x" shape { dim: [1, 2] } } input: "x"'
        y = 'operand { name: "y" shape { dim: [1, 2] } } output: "y"'
        return built(f"""
            {x} {y} operand {{ name: "c" type: BOOL filler {{ tag: "explicit" arg: "F" }} }}
            operation {{ type: "If" input: ["c", "x"] output: "y"
                         if_options {{ then_subgraph_index: 1 else_subgraph_index: 2 }} }}
            graph {{ {x} {y} operation {{ type: "Neg" input: "x" output: "y" }} }}
            graph {{ {x} {y} operation {{ type: "{op}" input: ["x", "x"] output: "y" }} }}
        """)

    manifest = {"models": CHAIN["models"], "model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}]}
    path = store(package_files(manifest, add=branching("Add"), mul=branching("Mul")))
    assert_agree(litert_reference(ModelFile(path).model, [B]), [(B + B) ** 2])


def test_variables_tables_and_blockwise_scales_stay_with_their_model(store):
    scales = Tensor.constant("scales", np.float16([1]))
    details = Record("BlockwiseQuantization", {"scales": 0, "zero_points": -1})
    blocks = Tensor.constant("w", np.int8([1]), replace(Quantization.of(1), details=details))
    variable, table = (Tensor(name, DType.RESOURCE, ()) for name in "vt")
    nodes = (
        Node("VAR_HANDLE", (), (variable,), Record("VarHandleOptions", {"shared_name": b"v"})),
        Node("HASHTABLE", (), (table,), Record("HashtableOptions", {"table_id": 7})),
    )
    model = Model((Graph((), (blocks,), nodes, "", (scales, blocks)),))
    manifest = {"models": ["add.circle"] * 2, "pkg-outputs": ["0:0:0", "1:0:0"]}
    main = ModelFile(store(package_files(manifest, add=model))).model.main
    assert len({str(node.options) for node in main.nodes}) == 4
    found = [main.tensors[t.quantization.details.fields["scales"]].name for t in main.outputs]
    assert found == ["scales", "model1/scales"]


def _link(source, *targets):
    return {"model-connect": [*CHAIN["model-connect"], {"from": source, "to": list(targets)}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": []}, "MANIFEST: `models` should list"),
        ({"models": "add.circle"}, "MANIFEST: `models` should be a list"),
        ({"MODELS": ["add.circle"]}, "gives 'MODELS' twice"),
        ({"models": ["add.circle"] * 300}, "300 models; the limit is 256"),
        ({"models": ["add.circle", "no.circle"]}, "'no.circle', but the package has no such"),
        ({"models": ["metadata"]}, "'metadata', but the package has no such"),
        ({"models": ["metadata/MANIFEST"]}, "MANIFEST: it is not a TFLite or Circle model"),
        ({"models": ["/out.circle"]}, "outside the package"),
        ({"model-types": ["circle", "tvn"]}, "'add.circle' has the type 'tvn'"),
        ({"pkg-inputs": ["1:0:0"]}, r"nothing feeds input 1:0:1 \('y' .* of 'add.circle'\)"),
        ({"pkg-inputs": ["1:0:0", "0:0:0"]}, "input 0:0:0 .* is given a value twice"),
        ({"pkg-outputs": ["2:0:0"]}, "names model 2, but there are 2"),
        ({"pkg-outputs": ["0:0:1"]}, "names output 1 of 'mul.circle', which has fewer"),
        ({"pkg-outputs": ["0:1:0"]}, "not in subgraph 0"),
        ({"pkg-outputs": [0]}, "0 is not MODEL:SUBGRAPH:POSITION"),
        ({"model-connect": ["1:0:0"]}, "should have an object with `to`"),
        (_link("0:0:0", "1:0:0"), "cycle: 'mul.circle' -> 'add.circle' -> 'mul.circle'"),
        (_link("0:0:0", "0:0:0"), "input 0:0:0 .* is fed by two outputs"),
    ],
)
def test_a_wrong_manifest_is_named(store, tmp_path, change, message):
    (tmp_path / "out.circle").write_bytes(as_circle(binary("ADD")))
    with pytest.raises(roundel.RoundelError, match=f"pkg: .*{message}"):
        roundel.load(store(package_files(CHAIN | change)))


@pytest.mark.parametrize(
    ("text", "message"),
    [(b'{"a": 1\n "b": 2}', "line 2 column 2"), (b"[" * 10**5, "recursion")],
    ids=["comma", "deep"],
)
def test_a_manifest_that_is_not_json_is_named(store, text, message):
    with pytest.raises(roundel.FileError, match=f"MANIFEST: it is not valid JSON: .*{message}"):
        roundel.load(store(package_files(text)))


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        (binary("MUL", F32), "types"),
        (binary("MUL", DType.INT8, (2, 1), Quantization.of(1)), "shapes"),
        (binary("MUL", DType.INT8, (1, 2), Quantization.of(2)), "scales or zero points"),
        (binary("MUL", DType.INT8, (1, 2), Quantization.of(1, 5)), "scales or zero points"),
    ],
)
def test_endpoints_that_do_not_fit_are_named(store, model, difference):
    files = package_files(add=binary("ADD", DType.INT8, (1, 2), Quantization.of(1)), mul=model)
    message = f"'z' .* of 'add.circle'.* cannot feed .*'x' .* of 'mul.circle'.*their {difference}"
    with pytest.raises(roundel.ModelError, match=message):
        roundel.load(store(files))


def test_a_link_may_not_leave_the_folder(tmp_path):
    folder = write_folder(tmp_path / "pkg", package_files())
    (folder / "add.circle").rename(folder / "inside")
    (folder / "add.circle").symlink_to("inside")
    assert_runs_the_chain(folder)
    (folder / "inside").rename(tmp_path / "outside")
    (folder / "inside").symlink_to(tmp_path / "outside")
    with pytest.raises(roundel.FileError, match="a link that leads outside the package"):
        roundel.load(folder)


def test_a_zip_cannot_unpack_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("roundel.formats.package.members.UNPACKED_ALLOWANCE", 1000)
    assert_runs_the_chain(write_zip(tmp_path / "a.zip", package_files() | {"x": bytes(10**6)}))
    with pytest.raises(roundel.FileError, match="it unpacks to over"):
        roundel.load(write_zip(tmp_path / "a.zip", package_files() | {"add.circle": bytes(10**6)}))
    with pytest.raises(roundel.FileError, match="compressed by method 12"):
        roundel.load(write_zip(tmp_path / "a.zip", package_files(), zipfile.ZIP_BZIP2))


@pytest.fixture
def parts(tmp_path):
    roundel.Model(binary("MUL")).save(tmp_path / "mul.tflite")
    return [tmp_path / "mul.tflite", roundel.Model(binary("ADD"))]


def pack_the_chain(parts, path):
    links = [("1:0:0", "0:0:0"), ("1:0", "0:1")]
    roundel.pack(parts, path, connections=links, pkg_outputs=CHAIN["pkg-outputs"])


@pytest.mark.parametrize("name", ["pkg", "pkg.ZIP"])
def test_a_packed_package_loads_and_can_be_packed_again(tmp_path, parts, name):
    roundel.pack(parts[0], tmp_path / name)
    assert_agree(roundel.Session(tmp_path / name).run(A, B), [A * B])
    pack_the_chain(parts, tmp_path / name)
    assert_runs_the_chain(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {name, "mul.tflite"}


def test_onert_opens_what_is_packed(tmp_path, parts):
    onert = package("onert")
    roundel.pack(parts[1], tmp_path / "one")
    assert_agree(onert.infer.session(str(tmp_path / "one")).infer([A, B]), [A + B])
    roundel.pack(parts[::-1], tmp_path / "two.zip", connections=[("0:0", "1:0")])
    with zipfile.ZipFile(tmp_path / "two.zip") as archive:
        archive.extractall(tmp_path / "two")
    # Its Python `infer` crashes on any connected package, ONE's own included, so stop before that.
    session = onert.infer.session(str(tmp_path / "two")).session
    session.prepare()
    assert (session.input_size(), session.output_size()) == (3, 1)


def test_packing_never_costs_what_was_there(tmp_path, parts, monkeypatch):
    def interrupted(_):
        yield b"half"
        raise KeyboardInterrupt

    pack_the_chain(parts, tmp_path / "pkg")
    with pytest.raises(roundel.ModelError, match="cycle"):
        roundel.pack(parts, tmp_path / "pkg", connections=[("0:0", "0:0")])
    with monkeypatch.context() as patch:
        patch.setattr("roundel.formats.package.writer._pieces", interrupted)
        with pytest.raises(KeyboardInterrupt):
            roundel.pack(parts, tmp_path / "pkg")
    (tmp_path / "pkg" / "notes.txt").write_text("mine")
    for occupied in ("pkg", "mul.tflite"):
        with pytest.raises(roundel.FileError, match="holds more than a manifest and its models"):
            roundel.pack(parts, tmp_path / occupied)
    assert_runs_the_chain(tmp_path / "pkg")
    assert {path.name for path in tmp_path.iterdir()} == {"pkg", "mul.tflite"}


def test_ones_own_packages(corpus):
    folder = corpus / "packages"
    for name in ("add", "one_op_in_tflite", "if_dynamic"):
        (inner,) = (folder / name).glob("*.tflite")
        assert as_circle(ModelFile(folder / name).model) == as_circle(ModelFile(inner).model)
    with pytest.raises(roundel.FileError, match="not valid JSON: Expecting ',' delimiter: line 3"):
        roundel.load(folder / "add_invalid_manifest")
    with np.load(folder / "two_tflites.npz") as arrays:
        outputs = roundel.Session(folder / "two_tflites").run(arrays["in0_0"])
        assert_agree(outputs, [arrays["out0_0"]])
