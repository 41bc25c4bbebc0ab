"""Every row of docs/from-one.md works."""

import json
import re
from pathlib import Path

import numpy as np

import roundel
from roundel.compat.onecc.plan import TOOLS
from roundel.ir import DType, Tensor
from tests.support.onecc import SAMPLES, ops
from tests.support.pytorch import save_state_dict
from tests.support.sketch import F32, Sketch

PAGE = (Path(__file__).parents[2] / "docs" / "from-one.md").read_text()
TABLES = PAGE[: PAGE.index("## Where")]
ROWS = re.findall(r"^\| (`.*?) \| `(.*?)` \|", TABLES, re.M)
CONFIGURATION = """[onecc]
one-optimize=True
[one-optimize]
input_path=model.circle
output_path=configured.circle
"""


def paired_model():
    sketch = Sketch(dtype=F32)

    def pair(x):
        for code, dtype in (("ONNXQuantizeLinear", DType.UINT8), ("ONNXDequantizeLinear", F32)):
            made = Tensor(f"{x.name}/{code}", dtype, x.shape)
            (x,) = sketch.add_all(code, [x, np.float32([0.1]), np.uint8([9])], [made], axis=0)
        return x

    (y,) = sketch.add_all("RELU", [pair(sketch.operand([1, 4]))], [Tensor("y", F32, (1, 4))])
    return sketch.model(pair(y))


def lay_out(desk):
    desk.add_onnx()
    desk.add_samples()
    save_state_dict()
    np.save("x.npy", SAMPLES[0])
    Path("model.cfg").write_text(CONFIGURATION)
    Path("model.part").write_text("[partition]\nbackends=cpu,npu\ndefault=cpu\n[OPCODE]\nRELU=npu")
    flow = {"workflows": ["w"], "w": {"cfg-reference": {"path": "model.cfg"}}}
    Path("flow.json").write_text(json.dumps(flow))
    desk.passes("quantize -i model.circle -o int8.circle -d data.h5 --quantized_dtype int8")
    roundel.Model(paired_model()).save("pairs.circle")


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def test_every_row_works(desk):
    lay_out(desk)
    assert len(ROWS) == len(re.findall(r"^\| (?!ONE)", TABLES, re.M))
    for _, line in ROWS:
        if not line.startswith("roundel "):
            assert len(eval(line, {"roundel": roundel, "x": SAMPLES[0]})) == len(
                ops("model.circle")
            )
            continue
        before = files()
        outcome = desk.roundel(line.removeprefix("roundel "))
        assert outcome.status == 0, (line, outcome.err)
        written = [path for path, time in files().items() if before.get(path) != time]
        assert written or outcome.out, line
        for path in written:
            if path.suffix in (".circle", ".tflite", ".recipe"):
                assert roundel.load(path).outputs, line
    assert len(desk.calls) == 3


def test_every_tool_has_a_row(corpus):
    reference = (corpus.parent / "reference" / "onecc.md").read_text().partition("## Other tools")
    others = re.findall(r"^\| `([\w-]+)", reference[2], re.M)
    listed = re.findall(r"`([\w-]+)", " ".join(tools for tools, _ in ROWS))
    assert len(others) > 15
    assert {*TOOLS, *others} <= set(listed)
