"""How class folders are numbered, and when Roundel refuses to guess."""

from pathlib import Path

import pytest

import roundel
from roundel.errors import InputError
from tests.support.models.with_metadata import colour_classifier, described, saved
from tests.support.tools import package

RED, GREEN, BLUE = "red", "lime", "blue"


@pytest.fixture(autouse=True)
def _model(desk):
    saved(colour_classifier(), "m.circle")


def paint(folder, colours):
    for name, colour in colours.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        if colour:
            package("PIL.Image").new("RGB", (4, 4), colour).save(Path(folder, name, "0.png"))


def run(desk, flags="", model="m.circle"):
    return desk.roundel(f"run {model} -d d --std 255 --engine reference --json {flags}")


def test_reports_show_the_numbers_and_a_stray_file_costs_no_labels(desk):
    paint("d", {"ant": RED, "bee/deep/er": GREEN, "cat": BLUE, ".cache": RED, "": "white"})
    Path("d/labels.csv").write_text("ant\nbee\ncat\n")
    for command in ("run", "diff m.circle", "quantize -o q.circle", "train -o t.circle"):
        line = f"{command} m.circle -d d --std 255"
        shown = desk.roundel(line)
        assert "Classes: ant=0, bee=1, cat=2" in shown.out
        assert "In no class folder" in shown.out
        assert shown.err == ""
        assert desk.roundel(f"{line} --json").json["classes"] == {"ant": 0, "bee": 1, "cat": 2}
    report = run(desk).json
    assert (report["accuracy"], len(report["outputs"])) == (1, 4)


@pytest.mark.parametrize(
    ("colours", "question", "answer"),
    [
        ({"1": RED, "10": GREEN, "2": BLUE}, "by their own numbers", "sorted"),
        ({"0": RED, "2": BLUE}, "by their own numbers", "numbers"),
        ({"c1": RED, "c2": GREEN, "c10": BLUE}, "as a file manager lists them", "c1,c2,c10"),
        ({"Zebra": RED, "ant": GREEN, "bee": BLUE}, "as a file manager lists them", "sorted"),
        ({"a": RED, "b": None, "c": BLUE}, "without the empty folders", "sorted"),
        ({"a": RED, "c": BLUE}, "has 2 classes but the model has 3", "a=0,c=2"),
        ({"a": RED, "c": BLUE}, "has 2 classes but the model has 3", "names.txt"),
        ({"x/a": RED, "x/b": RED, "y/a": GREEN, "y/b": GREEN}, "which folders", "sorted"),
    ],
)
def test_where_conventions_disagree_it_asks(desk, colours, question, answer):
    paint("d", colours)
    Path("names.txt").write_text("a\r\nb\r\nc\r\n", "utf-8-sig")
    asked = run(desk)
    assert (asked.status, asked.out) == (1, "")
    assert question in asked.err
    assert run(desk, f"--classes {answer}").json["accuracy"] == 1
    assert run(desk, "--classes none").json["accuracy"] is None


def test_a_class_that_the_list_lacks_is_named(desk):
    paint("d", {"ant": RED, "bees": GREEN})
    assert "the class 'bees' has no number" in run(desk, "--classes ant,bee,cat").err


def test_the_models_own_labels_give_the_numbers(desk):
    paint("d", {"ant": BLUE, "cat": RED})
    saved(described(colour_classifier(), labels=["cat", "bee", "ant"]), "labelled.tflite")
    report = run(desk, model="labelled.tflite").json
    assert (report["accuracy"], report["classes"]) == (1, {"cat": 0, "ant": 2})


def test_calibration_needs_no_classes(desk):
    paint("d", {"indoors": RED, "outdoors": BLUE})
    report = desk.roundel("quantize m.circle -o q.circle -d d --std 255 --json").json
    assert report["accuracy"] is None
    assert "the data has 2 classes but the model has 3" in report["data_notes"][0]


def test_folders_that_come_together_are_numbered_together(desk):
    paint("d", {"a": RED, "b": GREEN})
    paint("e", {"c": BLUE})
    assert run(desk, "-d e").json["accuracy"] == 1


@pytest.mark.parametrize("held_out", [{"b": GREEN, "c": BLUE}, {"c": BLUE}])
def test_validation_keeps_the_numbers_of_training(held_out):
    paint("d", {"a": RED, "b": GREEN, "c": BLUE})
    paint("v", held_out)
    data, validation = (roundel.Data(name, deviation=255) for name in "dv")
    result = roundel.train("m.circle", data, validation=validation, epochs=1, engine="reference")
    assert result.history[0]["validation_accuracy"] == 1
    assert data.class_numbers == validation.class_numbers == {"a": 0, "b": 1, "c": 2}
    paint("v", {"z": RED})
    with pytest.raises(InputError, match="validation: the class 'z' has no number"):
        roundel.train("m.circle", data, validation=validation, engine="reference")


def test_links_are_followed_once(desk):
    paint("d", {"a": RED, "b": GREEN, "c": None})
    paint("elsewhere", {"": BLUE})
    Path("d/c/linked").symlink_to(Path("elsewhere").resolve())
    Path("d/a/loop").symlink_to(Path("d").resolve())
    report = run(desk).json
    assert (report["accuracy"], len(report["outputs"])) == (1, 3)
