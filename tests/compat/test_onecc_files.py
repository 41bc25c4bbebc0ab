"""ONE's configuration files and workflows: what they run, and what is said when they are wrong."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import roundel
from roundel.compat.onecc.plan import Overrides, plan_configuration
from tests.support.onecc import ops, read

OPTIMIZE = """[onecc]
one-optimize=True
[one-optimize]
input_path=model.circle
output_path=out.circle
fuse_activation_function=True
"""
FUSED = ["CONV_2D", "MAX_POOL_2D", "FULLY_CONNECTED"]
UNFUSED = ["CONV_2D", "RELU", *FUSED[1:]]
BACKENDS = """[onecc]
one-codegen=True
[one-codegen]
backends=dummy, dummyV2
dummy=-o a.bin
dummyV2=-O b.bin
"""


def cfg(text):
    Path("a.cfg").write_bytes(text.encode())
    return "-C a.cfg"


def workflow(document):
    Path("w.json").write_text(document if isinstance(document, str) else json.dumps(document))
    return "-W w.json"


def inferring(word, **more):
    step = {"one-cmd": "one-infer", "commands": {"driver": "npu-infer", "command": word}}
    return {"steps": ["s"], "s": step, **more}


def test_steps_run_in_the_fixed_order_and_leave_logs(desk):
    Path("m.part").write_text("[partition]\nbackends=cpu,npu\ndefault=cpu\n[OPCODE]\nCONV_2D=npu")
    sections = {
        "one-infer": "driver=npu-infer\ncommand=third",
        "one-partition": "part_file=m.part\ninput_file=b.circle",
        "one-profile": "backend=npu\ncommand=second",
        "one-codegen": "backend=npu\ncommand=first",
        "one-pack": "input_path=c.circle\noutput_path=deep/packages",
        "one-quantize": "input_path=b.circle\noutput_path=c.circle",
        "one-optimize": "input_path=a.circle\noutput_path=b.circle",
        "one-import-tflite": "input_path=model.tflite\noutput_path=a.circle",
    }
    text = "[onecc]\ninclude=O1\n" + "".join(f"{name}=yes\n" for name in sections)
    outcome = desk.passes(cfg(text + "".join(f"[{n}]\n{keys}\n" for n, keys in sections.items())))
    assert desk.calls == ["npu-compile [first]", "npu-profile [second]", "npu-infer [third]"]
    assert "the samples are random" in outcome.err
    assert (ops("b.circle"), ops("b.00001_npu.circle")) == (FUSED, ["CONV_2D"])
    assert roundel.load("deep/packages/c").inputs[0].dtype == "uint8"
    assert Path("deep/packages/c/c.circle").read_bytes() == Path("c.circle").read_bytes()
    logs = {str(path) for path in Path().rglob("*.log")}
    assert logs == {
        f"{n}.log" for n in ("a.circle", "b.circle", "c.circle", "m.part", "deep/packages")
    }
    assert "fuse_activation_function: 1 rewrite\n" in Path("b.circle.log").read_text()


def test_a_failing_step_stops_the_run_keeps_the_old_file_and_is_logged(desk):
    Path("out.circle").write_text("old")
    text = OPTIMIZE.replace("[onecc]", "[onecc]\none-infer=1") + "change_outputs=rellu\n"
    error = desk.fails(cfg(text + "[one-infer]\ndriver=npu-infer"))
    assert "a.cfg: [one-optimize]" in error
    assert "did you mean 'relu'" in Path("out.circle.log").read_text()
    assert (Path("out.circle").read_text(), desk.calls) == ("old", [])


def test_a_mistake_in_a_late_step_shows_before_the_first_runs(desk):
    desk.fails(cfg(OPTIMIZE.replace("[onecc]", "[onecc]\none-infer=1") + "[one-infer]\ndrivr=x"))
    assert not Path("out.circle").exists()


@pytest.mark.parametrize("off", ["no", "off", "False", "FALSE", "0", "n", ""])
def test_every_way_to_say_off_overrides_the_preset(desk, off):
    desk.passes(cfg(OPTIMIZE.replace("function=True", f"function={off}")) + " -O1")
    assert ops("out.circle") == UNFUSED


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + OPTIMIZE.replace("\n", "\r\n\r\n"),
        OPTIMIZE.replace("\n", "  ; why\n\t").replace("=", " : "),
        OPTIMIZE.replace("one-optimize", "One-Optimize").replace("fuse_a", "Fuse-A"),
        OPTIMIZE.replace("out.circle", '"out.circle"')
        .replace("True", "'True'")
        .replace("onecc", "one-build"),
        "[DEFAULT]\nstem=out\n" + OPTIMIZE.replace("=out.", "=%(stem)s."),
        OPTIMIZE.replace("=out.", "=%(stem)s.") + "stem=out",
    ],
)
def test_a_file_as_people_save_it(desk, text):
    assert desk.passes(cfg(text)).err == ""
    assert ops("out.circle") == FUSED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input_path", "inptu_path", "no key 'inptu_path'; did you mean 'input_path'?"),
        ("activation", "activaton", "did you mean 'fuse_activation_function'?"),
        ("[one-optimize]", "[one-optimise]", "did you mean 'one-optimize'?"),
        ("one-optimize=", "one-optimise=", "did you mean 'one-optimize'?"),
        ("[onecc]", "[onec]", "is 'onec' meant to be 'onecc'?"),
        ("[onecc]", "[Enviroment]\n[onecc]", "did you mean 'environment'?"),
        ("function=True", "function=maybe", "'maybe' is neither on nor off"),
        ("output_path=out.circle", "output_path=", "it needs output_path"),
        ("[onecc]", "[onecc]\ninclude=O7", "there is no preset O7"),
        ("=out.", "=%(stme)s.", "refers to 'stme', which is no key"),
        ("=out.", "=%(output_path)s.", "refers to itself"),
        ("=out.", "=o\0.", "NUL"),
        ("=out.", "=nowhere/out.", "cannot write nowhere/out.circle"),
        ("=model.", "=nothing.", "cannot read nothing.circle"),
        ("function=True", "function=True\nINPUT_PATH=b", "gives 'INPUT_PATH' twice"),
    ],
)
def test_a_mistake_is_named(desk, old, new, message):
    assert message in desk.fails(cfg(OPTIMIZE.replace(old, new)))


def test_references_cannot_grow_without_limit(desk):
    levels = "".join(f"k{n}={f'%(k{n + 1})s' * 50}\n" for n in range(9))
    assert "limit" in desk.fails(cfg(f"{OPTIMIZE}change_outputs=%(k0)s\n{levels}k9=x"))


@given(st.lists(st.tuples(st.integers(0, len(OPTIMIZE + BACKENDS)), st.text("[]=:%()\n -\0é"))))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_damage_is_planned_or_refused(tmp_path_factory, edits):
    text = OPTIMIZE.replace("[onecc]", BACKENDS[:24]) + BACKENDS[24:]
    for place, inserted in edits[:3]:
        text = text[:place] + inserted + text[place + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged.cfg"
    path.write_text(text)
    try:
        assert len(plan_configuration(path, Overrides())) <= 2
    except roundel.RoundelError as error:
        assert str(error).startswith(str(path))  # noqa: PT017


def test_a_preset_of_the_users_own(desk):
    Path("optimization").mkdir()
    Path("optimization/Omine.cfg").write_text("[one-optimize]\nchange_outputs=relu")
    desk.passes(cfg(OPTIMIZE) + " -Omine")
    assert ops("out.circle") == ["CONV_2D"]


def test_the_command_line_wins_over_the_section(desk):
    line = cfg(OPTIMIZE.replace("[one-optimize]", "[mine]"))
    desk.passes(f"optimize {line} -S mine -o other.tflite")
    assert (ops("other.tflite"), Path("out.circle").exists()) == (FUSED, False)


@pytest.mark.parametrize(
    ("line", "calls"),
    [
        ("-C a.cfg", ["dummy-compile [-o][a.bin]", "dummyV2-compile [-O][b.bin]"]),
        ("-C a.cfg -b dummyV2", ["dummyV2-compile [-O][b.bin]"]),
        ("codegen -C a.cfg -b dummy -- -b 'x y'", ["dummy-compile [-b][x y]"]),
        ("codegen -b npu -o x --fast y", ["npu-compile [-o][x][--fast][y]"]),
        ("profile -b npu -- --help", ["npu-profile [--help]"]),
        ("infer -d npu-infer -- a -- b", ["npu-infer [a][--][b]"]),
    ],
)
def test_backends(desk, line, calls):
    cfg(BACKENDS)
    desk.passes(line)
    assert desk.calls == calls


def test_no_shell_reads_a_command_and_the_environment_lasts_only_for_the_run(desk):
    text = (
        "[Environment]\nSPM_SIZE=1KB\nTWICE=%(SPM_SIZE)s\n[backend]\ntarget=rose\n"
        + BACKENDS.replace(", dummyV2", "")
    )
    desk.passes(cfg(text.replace("-o a.bin", "*.cfg $HOME `id` >x\n  100%% 'a b'")))
    words = "[--target][rose][*.cfg][$HOME][`id`][>x][100%]['a][b']"
    assert desk.calls == [f"dummy-compile {words} 1KB"]
    assert "SPM_SIZE" not in os.environ


def test_a_misspelt_backend_is_named_but_one_off_the_list_is_not(desk):
    assert "no key 'dumy'; did you mean 'dummy'?" in desk.fails(
        cfg(BACKENDS.replace("dummy=", "dumy="))
    )
    assert "did you mean 'target'?" in desk.fails(cfg(BACKENDS + "traget=rose"))
    assert desk.passes(cfg(BACKENDS + "dummyV3=x")).err == ""


def test_a_log_that_cannot_be_written_does_not_undo_the_work(desk):
    Path("out.circle.log").mkdir()
    assert "warning: cannot write" in desk.passes(cfg(OPTIMIZE)).err
    assert ops("out.circle") == FUSED


def test_a_script_runs_after_the_driver(desk):
    Path("after.py").write_text("import sys; print(open('calls.txt').read().strip(), sys.argv[1:])")
    outcome = desk.passes("infer -d npu-infer --post-process 'after.py 1' x")
    assert outcome.out == "npu-infer [x] ['1']\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("codegen -b npu fail", 1, "npu-compile failed with status 3"),
        ("codegen -b absent x", 1, "'absent-compile' is not installed; put its folder on the PATH"),
        ("codegen -b npu", 2, "no command for the backend 'npu'"),
        ("codegen -C a.cfg -- x", 1, "choose one for the command with -b"),
        ("-C a.cfg -b dummy -T rose", 1, "-b and -T cannot be used together"),
        ("", 2, "give one of -C FILE, -W FILE and a command"),
        ("import tflight", 2, "did you mean 'import tflite'?"),
        ("optimize -i a -o b --fuse_gelue", 2, "did you mean '--fuse_gelu'?"),
        ("optimize -i a", 2, "it needs output_path"),
        ("optimize -i", 2, "expected one argument"),
        ("-C absent.cfg", 1, "cannot read absent.cfg"),
        ("-C model.circle", 1, "model.circle: it is not text"),
    ],
)
def test_a_command_that_cannot_run(desk, line, status, message):
    cfg(BACKENDS)
    assert message in desk.fails(line, status)


def test_workflows_wait_for_those_that_they_name(desk):
    document = {
        "workflows": ["c", "b", "a", "file"],
        "c": inferring("3", **{"run-after": ["b", "a"]}),
        "b": inferring("2", **{"run-after": ["a"]}),
        "a": inferring("1"),
        "file": {"cfg-reference": {"path": "a.cfg"}},
    }
    cfg(OPTIMIZE)
    desk.passes(workflow(document))
    assert desk.calls == [f"npu-infer [{n}]" for n in (1, 2, 3)]
    assert ops("out.circle") == FUSED


def test_a_workflow_takes_jsons_own_values(desk):
    paths = {"input_path": "model.circle", "output_path": "q.circle"}
    forcing = {"input_path": "q.circle", "output_path": "f.circle", "force_quantparam": True}
    forcing |= {"tensor_name": ["pool", "scores"], "scale": [0.5, 2], "zero_point": [1, "2"]}
    steps = {
        name: {"one-cmd": "one-quantize", "commands": c}
        for name, c in zip("qf", (paths, forcing), strict=True)
    }
    desk.passes(workflow({"workflows": ["w"], "w": {"steps": ["q", "f"], **steps}}))
    (scores,) = read("f.circle").main.outputs
    assert (scores.scale, scores.zero_point) == (2, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"workflows"', '"workflow"', "is 'workflow' meant to be 'workflows'?"),
        ('"steps"', '"stpes"', "did you mean 'steps'?"),
        ('"steps"', '"run-afer": [], "steps"', "did you mean 'run-after'?"),
        ('"steps"', '"run-after": ["w"], "steps"', "cycle: w -> w"),
        ('"steps"', '"run-after": ["v"], "steps"', "no listed workflow 'v'"),
        ("one-infer", "one-infre", "did you mean 'one-infer'?"),
        ("driver", "drivre", "workflow 'w': step 's': there is no key 'drivre'"),
        ('"1"', '["1"]', "command: it takes one value"),
        ('"1"', "{}", "a value should be text"),
        ('"1"', '"1",', "no comma after a last item"),
        ('"1"', '\n// why\n"1"', "JSON has no comments"),
        pytest.param('"1"', "[" * 100_000, "not valid JSON", id="deep"),
        ('["w"]', "[1]", "`workflows` should be a list of names"),
    ],
)
def test_a_mistake_in_a_workflow_is_named(desk, old, new, message):
    text = json.dumps({"workflows": ["w"], "w": inferring("1")})
    assert message in desk.fails(workflow(text.replace(old, new)))
    assert desk.calls == []
