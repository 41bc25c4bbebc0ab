"""PyTorch modules, programs and files convert, and a file's code runs only if it is trusted."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel import FileError, OptionError, RoundelError, UnsupportedError, extras
from roundel.formats.pytorch.pt2 import load_program
from tests.support.pytorch import save_state_dict
from tests.support.tools import package

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
TOUCH = "open('marker', 'w').close()"


class Marker:
    """Makes an empty file when it is unpickled, and becomes `value`."""

    def __init__(self, value="None"):
        self.value = value

    def __reduce__(self):
        return eval, (f"{TOUCH} or {self.value}",)


@pytest.fixture(scope="module")
def torch():
    package("onnxscript")
    return package("torch")


@pytest.fixture(scope="module")
def module(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()
            )
            self.layers[1].running_mean += 0.5
            self.offset = torch.arange(3.0)

        def forward(self, x, *, gain, flip=False):
            y = self.layers(x) * gain + self.offset
            return {"scores": -y if flip else y, "nothing": None, "extra": (y.reshape(-1), x)}

    torch.manual_seed(0)
    return Net()


def expected_of(torch, module, x, gain, flip=False):
    with torch.no_grad():
        result = module.eval()(torch.tensor(x), gain=torch.tensor(gain), flip=flip)
    return [t.numpy() for t in (result["scores"], *result["extra"])]


def assert_matches(torch, module, model, flip=False):
    session, rng = roundel.Session(model), np.random.default_rng(0)
    assert [port.name for port in session.inputs] == ["x", "gain"]
    assert [port.name for port in session.outputs] == ["scores", "extra_0", "extra_1"]
    for batch in (1, 5):
        inputs = rng.normal(size=(batch, 4)).astype(np.float32), np.float32([1, 2, 3])
        pairs = zip(session.run(*inputs), expected_of(torch, module, *inputs, flip), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def program(torch, module):
    shapes = {"x": {0: torch.export.Dim("batch")}, "gain": None, "flip": None}
    keywords = {"gain": torch.ones(3), "flip": False}
    return torch.export.export(module.eval(), (torch.ones(2, 4),), keywords, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def pt2(torch, program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def entries_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(f"model/{name}", content)
    return file.getvalue()


def saved(torch, value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_a_module_is_exported_in_eval_mode_and_left_as_it_was(torch, module, tmp_path):
    module.train().layers[0].eval()
    modes = [part.training for part in module.modules()]
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    roundel.convert(
        module,
        tmp_path / "net.circle",
        example=np.ones((1, 4), np.float32),
        example_kwargs={"gain": torch.ones(3), "flip": True},
        dynamic_shapes={"x": {0: "batch"}, "gain": None, "flip": None},
    )
    assert [part.training for part in module.modules()] == modes
    assert all(torch.equal(state[name], tensor) for name, tensor in module.state_dict().items())
    assert_matches(torch, module, tmp_path / "net.circle", flip=True)


def test_an_exported_program_is_a_model(torch, module, program):
    assert_matches(torch, module, program)


def test_a_pt2_file_is_a_model_whatever_its_name(torch, module, pt2, desk):
    Path("net.bin").write_bytes(pt2)
    assert desk.roundel("convert net.bin net.tflite").status == 0
    assert_matches(torch, module, "net.tflite")


def test_attention_with_a_learned_bias(torch):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(1, 2, 5, 5))

        def forward(self, x):
            q = x.reshape(-1, 5, 2, 4).transpose(1, 2)
            y = torch.nn.functional.scaled_dot_product_attention(q, q, q, self.bias * 2)
            return y.transpose(1, 2).reshape(-1, 5, 8)

    torch.manual_seed(0)
    module, x = Attention(), torch.randn(2, 5, 8)
    (y,) = roundel.Session(roundel.convert(module, example=x), engine="reference").run(x.numpy())
    np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)


def test_mistakes_are_named(torch, module, program):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(OptionError, match=r"example=\(x,\)"):
        roundel.Session(module)
    with pytest.raises(OptionError, match="has its inputs"):
        roundel.convert(program, example=torch.ones(2, 4))
    with pytest.raises(OptionError, match="only a PyTorch module"):
        roundel.convert("model.onnx", example=torch.ones(2, 4))
    with pytest.raises(UnsupportedError, match=r"cannot export.*data-dependent"):
        roundel.convert(branching := Branching(), example={"x": torch.ones(2)})
    assert branching.training


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm1d"])
def test_a_program_in_training_mode_is_refused(torch, layer):
    module = getattr(torch.nn, layer)(0.5 if layer == "Dropout" else 4)
    with pytest.raises(UnsupportedError, match=r"call eval\(\)"):
        roundel.convert(torch.export.export(module, (torch.ones(2, 4),)))


def test_a_missing_package_names_its_install_command(pt2, desk, monkeypatch):
    Path("net.pt2").write_bytes(pt2)
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "torch" else name)
    with pytest.raises(UnsupportedError, match=r'pip install "onnxscript.*" "torch>='):
        roundel.load("net.pt2")


def test_code_that_a_program_does_not_need_is_dropped(torch, module, pt2, desk, monkeypatch):
    entries = entries_of(pt2)
    program = json.loads(entries[PROGRAM])
    program["guards_code"] = [f"not {TOUCH}"]
    call = program["graph_module"]["module_call_graph"][0]["signature"]
    version, tree = json.loads(call["in_spec"])
    Path("marker_module.py").write_text(f"{TOUCH}\nfactory = list")
    monkeypatch.syspath_prepend(Path.cwd())
    keywords = tree["children_spec"][1]
    factory = {"default_factory_module": "marker_module", "default_factory_name": "factory"}
    context = factory | {"dict_context": json.loads(keywords["context"])}
    keywords |= {"type": "collections.defaultdict", "context": context}
    call["in_spec"] = json.dumps([version, tree])
    entries[PROGRAM] = json.dumps(program)
    entries["data/sample_inputs/model.pt"] = saved(torch, Marker("((), {})"))
    entries["data/aotinductor/model/model.so"] = b"not a library"
    Path("net.pt2").write_bytes(zipped(entries))
    assert_matches(torch, module, roundel.load("net.pt2"))
    assert not Path("marker").exists()


def test_pickled_weights_run_only_when_trusted(torch, module, pt2, desk):
    entries = entries_of(pt2)
    table = json.loads(entries[WEIGHTS])
    bias = table["config"]["layers.0.bias"]
    bias["use_pickle"] = True
    value = f"(t := __import__('torch')).nn.Parameter(t.tensor({module.layers[0].bias.tolist()}))"
    entries[f"data/weights/{bias['path_name']}"] = saved(torch, Marker(value))
    Path("net.pt2").write_bytes(zipped(entries | {WEIGHTS: json.dumps(table)}))
    assert "--trust-code" in desk.roundel("convert net.pt2 net.circle").err
    assert not Path("marker").exists()
    assert desk.roundel("convert net.pt2 net.circle --trust-code").status == 0
    assert Path("marker").exists()
    assert_matches(torch, module, "net.circle")


@pytest.mark.parametrize(
    ("entry", "old", "new"),
    [
        (PROGRAM, "Symbol(", f"{TOUCH} or Symbol("),
        (PROGRAM, "Symbol(", "Abs('1 + 1'), Symbol("),
        (PROGRAM, "torch.ops.aten.linear.default", "torch.os.system"),
        (PROGRAM, "torch.ops.aten.linear.default", "torch.ops.load_library.__call__"),
        (PROGRAM, "torch.ops.aten.linear.default", "torch.ops.aten.linear.op"),
        (PROGRAM, "torch.ops.aten.linear.default", "torch.ops.aten.save.default"),
        (PROGRAM, "torch.ops.aten.linear.default", "torch.ops.aten.from_file.default"),
        (PROGRAM, '"name": "gain"', f'"name": "gain={TOUCH}"'),
        (PROGRAM, "layers.0.bias", f'layers.0\\", {TOUCH} or \\"bias'),
        (PROGRAM, "layers.0.bias", "layers.__class__.bias"),
        ("data/constants/model_constants_config.json", "tensor_0", "opaque_obj_0"),
    ],
)
def test_code_in_a_program_is_refused(pt2, desk, entry, old, new):
    entries = entries_of(pt2) | {"data/constants/opaque_obj_0": pickle.dumps(Marker())}
    text = entries[entry].decode()
    assert old in text
    with pytest.raises(FileError, match="could run code; if you trust"):
        load_program(zipped(entries | {entry: text.replace(old, new)}))
    assert not Path("marker").exists()


def test_an_older_file_is_refused(torch, desk):
    with zipfile.ZipFile("old.bin", "w") as archive:
        archive.writestr("serialized_state_dict.pt", saved(torch, Marker()))
    with pytest.raises(FileError, match=r"before 2\.9.*--trust-code"):
        roundel.load("old.bin")
    assert not Path("marker").exists()


def test_damaged_pt2_files_are_refused(pt2, desk):
    entries = entries_of(pt2)
    weight = "data/weights/weight_0"
    damaged = [pt2[:size] for size in (3, 40, len(pt2) // 2, len(pt2) - 30)]
    damaged.append(pt2.replace(entries[weight], entries[weight][::-1]))
    damaged += [zipped(entries | {weight: content}) for content in (b"", bytes(8))]
    for name in (PROGRAM, WEIGHTS):
        wrong = (entries[name][:-9], b"{}", b"[" * 100_000, entries[name].replace(b"as_int", b"a"))
        damaged += [zipped(entries | {name: content}) for content in wrong]
    damaged += [
        zipped({n: c for n, c in entries.items() if n != lost}) for lost in (PROGRAM, weight)
    ]
    for content in damaged:
        Path("net.pt2").write_bytes(content)
        with pytest.raises(RoundelError, match=r"^net\.pt2"):
            roundel.load("net.pt2")


def assert_imported(torch, net):
    x = np.float32([[1, -2, 3, 4]])
    (y,) = roundel.Session("net.circle", engine="reference").run(x)
    assert y.any()
    np.testing.assert_allclose(y, net(torch.tensor(x)).detach(), atol=1e-6)
    Path("net.circle").unlink()


def test_onecc_imports_a_state_dict_in_a_section(torch, desk):
    net = save_state_dict()
    Path("net.cfg").write_text(
        "[onecc]\none-import-pytorch=True\n[one-import-pytorch]\ninput_path=net.pth\n"
        "python_path=net.py\ninput_shapes=1,4\ninput_types=float32\noutput_path=net.circle\n"
        "save_intermediate=True\n"
    )
    desk.passes("-C net.cfg")
    assert_imported(torch, net)
    assert roundel.load("net.onnx").inputs[0].shape == (1, 4)


def test_onecc_imports_a_pt2_file(torch, module, pt2, desk):
    Path("net.pt2").write_bytes(pt2)
    desk.passes("import pytorch -i net.pt2 -o net.circle")
    assert_matches(torch, module, "net.circle")


def test_onecc_runs_a_files_code_only_when_trusted(torch, desk, monkeypatch):
    net, line = save_state_dict(), "import pytorch -s 1,4 -t float32 -o net.circle -i"
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Net", type(net), raising=False)
        net.marker = Marker()
        torch.save(net, "whole.pth")
    del net.marker
    torch.jit.trace(net, torch.ones(1, 4)).save("script.pt")
    with zipfile.ZipFile("net.mar", "w") as archive:
        archive.write("script.pt")
        archive.writestr("MAR-INF/MANIFEST.json", '{"model": {"serializedFile": "script.pt"}}')
    for files in ("script.pt", "net.mar", "whole.pth -p net.py"):
        assert "--trust_code" in desk.fails(f"{line} {files}")
        assert not Path("marker").exists()
        desk.passes(f"{line} {files} --trust_code")
        assert_imported(torch, net)
    assert Path("marker").exists()

    for name, more in (("script.pt", ""), ("net.mar", ""), ("net.pth", "-p net.py")):
        Path(name).write_bytes(Path(name).read_bytes()[:-200])
        assert name in desk.fails(f"{line} {name} {more} --trust_code")
    assert "damaged" in desk.fails(f"{line} net.pth -p net.py")
    assert "input_types" in desk.fails("import pytorch -i net.pth -p net.py -o net.circle")
