"""ONE's own configuration files and workflows, on stand-in models."""

import json
import re
import shutil
from pathlib import Path

from roundel.compat.onecc.presets import preset
from tests.support.onecc import read

#: The command lines of ONE's tests, where they are more than the file. `{}` stands for it.
LINES = {
    "014.cfg": "import tflite -C {}",
    "015.cfg": "import bcq -C {}",
    "047.cfg": "-C {} -b dummyV2",
    "048.cfg": "-C {} -b dummyV2",
    "050.cfg": "-C {} -b dummyV2",
    "051.cfg": "-C {} -b dummyV2",
    "053.cfg": "-C {} -b dummyV2",
    "057.cfg": "profile -C {} -b dummyV3 -- overwritten",
    "061.cfg": "-C {} -T lily",
    "neg_030.cfg": "-C {} -b dummy",
    "neg_031.workflow.json": "-W {} -b dummy",
    "neg_034.cfg": "-C {} --backend dummyV2",
    "neg_035.cfg": "-C {} --backend dummy",
    "neg_036.workflow.json": "-W {} -b dummy",
}
#: ONE's words for each cause, and Roundel's.
CAUSES = {
    "must have 'one-pack' section": r"no section \[one-pack\]",
    "section is required": r"no section \[onecc\]",
    "arguments are unrecognized": "no key 'wrong_opt'",
    "key in workflow file": "no key 'workflows'",
    "key listed in": "no key 'SIMPLE_WORKFLOW'",
    "should have either": "neither `steps` nor `cfg-reference`",
    "are exclusive key": "both `steps` and `cfg-reference`",
    "Each step should have": "did you mean '(one-cmd|commands)'",
    "not have a cycle": "in a cycle",
    "Invalid group option": "cannot name a preset",
    "the command for dummyV2": "no command for the backend 'dummyV2'",
    "used simultaneously": "both backend and backends",
    "command of given backend": "no command for the backend",
    "only with 'config' option": "-b goes with -C only",
}
#: Each has a target in place of a command, which only the vendor's command schema could make.
NEED_SCHEMAS = {"063.cfg", "066.cfg", "067.cfg", "069.cfg", "neg_038.cfg"}
#: The fault that it is about lies in a vendor's target file.
NEEDS_TARGET_FILE = {"neg_039.cfg"}
#: Whatever the index says, it has no cycle: ONE's test of that name runs the file of neg_021.
HAS_NO_FAULT = {"neg_022.workflow.json"}
CALLS = {
    "042.cfg": ["dummyEnv-compile [dummy_env.bin] 256KB"],
    "049.cfg": ["dummy-profile [dummy.bin]", "dummyV2-profile [dummyV2.bin]"],
    "050.cfg": ["dummyV2-profile [dummyV2.bin]"],
    "057.cfg": ["dummyV3-profile [overwritten]"],
    "061.cfg": ["dummy-compile [--target][lily][-o][onecc_061.tvn][inception_v3.onecc_061.circle]"],
}


def check_products(desk, case, text):
    for output in re.findall(r"output_path\W+([\w.]+)", text):
        assert read(output).main.nodes
        assert Path(f"{output}.log").stat().st_size
    assert bool(desk.calls) == ("dummy" in text)
    assert desk.calls == CALLS.get(case, desk.calls)
    assert Path("inception_v3.alt.tflite").exists() == (case == "035.workflow.json")


def test_each_file_runs_or_fails_for_its_cause(corpus, desk):
    for suffix in ("pb", "tflite", "circle"):
        shutil.copy(f"model.{suffix}", f"inception_v3.{suffix}")
    desk.add_onnx("test_onnx_model.onnx")
    desk.add_onnx("onnx_conv2d_conv2d.onnx")
    desk.add_samples("inception_v3_test_data.h5", "datalist.txt")
    index = json.loads((corpus / "onecc" / "index.json").read_text())
    names = sorted(Path(shutil.copy(path, ".")).name for path in corpus.glob("onecc/onecc_*"))
    assert len(names) == 66
    before = set(Path().iterdir())
    for name in (name for name in names if name.removeprefix("onecc_") not in NEEDS_TARGET_FILE):
        case = name.removeprefix("onecc_")
        line = LINES.get(case, "-C {}" if name.endswith(".cfg") else "-W {}").format(name)
        causes = " ".join(index.get(name, {}).get("error", ()))
        if case in NEED_SCHEMAS:
            assert "command schemas, which Roundel does not read" in desk.fails(line), name
        elif causes and case not in HAS_NO_FAULT:
            (ours,) = (ours for theirs, ours in CAUSES.items() if theirs in causes)
            assert re.search(ours, desk.fails(line)), name
        else:
            desk.passes(line)
            check_products(desk, case, Path(name).read_text())
        for product in set(Path().iterdir()) - before:
            product.unlink()


def test_o1_has_ones_passes(corpus):
    table = (corpus.parent / "reference" / "passes.md").read_text()
    marked = re.findall(r"^\| ([a-z0-9_]+) \|.*\| O1 \|", table, re.M)
    assert (sorted(preset("O1")), len(marked)) == (sorted(marked), 61)
