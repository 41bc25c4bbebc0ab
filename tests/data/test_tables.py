"""CSV and TSV files, as people and programs save them."""

from pathlib import Path

import numpy as np
import pytest

from roundel.data import Data, open_data
from roundel.errors import RoundelError
from tests.support.models.with_metadata import BATCH, LENGTH, port

CLEAN = "a,b,c,label\n0.5,1.25,-2,1\n3,4,5.5,0\n"
ROWS = [[0.5, 1.25, -2], [3, 4, 5.5]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, shape=(1, 3), encoding="utf-8", **options):
    Path("d.csv").write_bytes(text.encode(encoding))
    samples = list(open_data(Data("d.csv", **options), [port(*shape)]))
    return [s.arrays[0][0].tolist() for s in samples], [n for s in samples for n in s.labels]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", ").replace("label", '"Class"'),
        CLEAN.replace("\n", ",\n\n"),
        CLEAN.replace("label", "y"),
        "Readings\n\n" + CLEAN,
        "# " + CLEAN,
        CLEAN.replace("-", "\N{MINUS SIGN}"),
        ",0,1,2,target\n0,0.5,1.25,-2,1\n1,3,4,5.5,0\n",
        "label,400,410,420\ndog,0.5,1.25,-2\ncat,3,4,5.5\n",
    ],
)
def test_forms_of_one_table(text):
    assert read(text) == (ROWS, [1, 0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(encoding):
    assert read(CLEAN.replace("a,", "Température,"), encoding=encoding) == (ROWS, [1, 0])


def test_the_label_column_is_never_guessed():
    bare = CLEAN.partition("\n")[2]
    with pytest.raises(RoundelError, match="name it with --label-column"):
        read(bare)
    assert read(bare, label_column="last") == read(bare, label_column=4) == (ROWS, [1, 0])
    species = "a,b,c,species\n0.5,1.25,-2,cat\n3,4,5.5,dog\n"
    assert read(species, label_column="species", classes=["dog", "cat"]) == (ROWS, [1, 0])
    assert read("x,y,z\n0.5,1.25,-2\n3,4,5.5\n") == (ROWS, [])


def test_rows_are_samples_or_steps_of_time():
    text = "0.5,1.25,-2\n3,4,5.5\n"
    assert read(text, (BATCH, 3))[0] == ROWS
    assert read(text, (1, 2, 3))[0] == read(text, (1, LENGTH, 3))[0] == [ROWS]
    assert read("1.5\n2\n3\n", (1, 3))[0] == [[1.5, 2, 3]]
    assert read("1.5,2,3,4\n", (1, 2, 2))[0] == [[[1.5, 2], [3, 4]]]
    for name in ("run", "walk"):
        Path("moves", name).mkdir(parents=True)
        Path("moves", name, "0.csv").write_text(text)
    assert [sample.labels for sample in open_data("moves", [port(1, 2, 3)])] == [(0,), (1,)]


def test_later_tables_follow_the_first_ones_columns():
    Path("1.csv").write_text("a,b,c\n0.5,1.25,-2\n")
    Path("2.csv").write_text("c,a,b\n5.5,3,4\n")
    assert [s.arrays[0][0].tolist() for s in open_data(["1.csv", "2.csv"], [port(1, 3)])] == ROWS


def test_pixels_in_a_table_need_a_scale():
    with pytest.raises(RoundelError, match="whose scale is not known"):
        read("0,255\n", (1, 1, 2, 1))
    assert read("0,255\n", (1, 1, 2, 1), deviation=255)[0] == [[[[0], [1]]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no rows"),
        ("a,b,c\n", "it has no rows of numbers"),
        ("a,b,c\n1,,3\n", "line 2, column 'b' is empty"),
        ("1,NA,3\n4,5,6\n", "line 1, column 2 holds 'NA'"),
        ("1,x,3\n4,5,6\n", "line 1, column 2 holds 'x'"),
        ("1,2,3\n1,2,3,4\n", "line 2 has 4 cells"),
        ('1,"1,234",3\n', "holds '1,234', which is not a plain number"),
        ("0,1,2\n4,5,6\n", "may be a header or a sample"),
        ("1,2\n3,4\n", "2 rows of 2 numbers, but input"),
        ("a,b,c,label\n1,2,3,dog\n1,2,3,Dog\n", r"'Dog' and 'dog' one class\? Their"),
        (CLEAN.replace("\n", "\nm,m,s,\n", 1), "line 2, column 'a' holds 'm'"),
        (CLEAN + "1,2,3,?\n", "some of its labels are numbers, but one is '.'"),
    ],
)
def test_bad_tables(text, message):
    with pytest.raises(RoundelError, match=message):
        read(text)


def test_a_list_may_be_utf_16():
    np.save("é.npy", np.float32(ROWS[:1]))
    Path("d.txt").write_text("é.npy\n", "utf-16")
    assert [s.arrays[0].tolist() for s in open_data("d.txt", [port(1, 3)])] == [ROWS[:1]]
