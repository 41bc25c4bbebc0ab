"""Data in each form that users keep it, and the errors when it does not suit the model."""

import itertools
import tracemalloc
import zipfile

import numpy as np
import pytest

from roundel.data import Data, open_data
from roundel.data.hdf5 import pack_list
from roundel.errors import FileError, InputError, OptionError, RoundelError
from roundel.formats.arrays import read_arrays
from tests.support.models.packages import write_zip
from tests.support.models.with_metadata import BATCH, LENGTH, port
from tests.support.tools import package

X = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
IDS = np.arange(20, dtype=np.int32).reshape(5, 4)


ONE = [port(1, 2, 3)]
TWO = [port(1, 2, 3, name="serving_default_image:0"), port(1, 4, dtype="int32", name="ids")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, ports=ONE, **options):
    """Returns a stack for each input, and checks that a second pass and the count agree."""
    dataset = open_data(Data(source, **options), ports)
    samples, again = list(dataset), list(dataset)
    np.testing.assert_equal(samples, again)
    assert dataset.count == len(samples)
    return [np.stack(column) for column in zip(*(s.arrays for s in samples), strict=True)]


def assert_gives(source, *expected, **options):
    stacks = read(source, ONE if len(expected) == 1 else TWO, **options)
    for stack, wanted in zip(stacks, expected, strict=True):
        np.testing.assert_array_equal(stack, wanted[:, None], strict=True)


def labels_of(source, ports=ONE):
    return [label for sample in open_data(source, ports) for label in sample.labels]


def reusing_its_buffer():
    buffer = np.empty((1, 2, 3), np.float32)
    for x in X:
        buffer[:] = x
        yield [buffer]


SOURCES = {
    "stack": lambda: X,
    "stack with the batch axis": lambda: X[:, None],
    "float64": lambda: X.astype(">f8"),
    "mapping": lambda: {"x": X, "other": IDS},
    "arrays": lambda: list(X),
    "input lists": lambda: [[x[None]] for x in X],
    "mappings": lambda: ({"input": x} for x in X),
    "nested lists": X.tolist,
    "batches": lambda: iter([X[:3], X[3:]]),
    "a generator": reusing_its_buffer,
    "a generator function": lambda: reusing_its_buffer,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_python_sources(make):
    assert_gives(make(), X)


@pytest.mark.parametrize("layout", [X, X[:, None], np.asfortranarray(X), X.astype(">f8")])
def test_array_files(layout):
    np.save("x.npy", layout)
    np.savez_compressed("x.npz", y=np.arange(5), x=layout)
    np.savez("named.npz", extra=IDS, input=layout)
    for path in ("x.npy", "x.npz", "named.npz"):
        assert_gives(path, X)
    assert_gives(["x.npy", "x.npz"], np.concatenate([X, X]))


def test_several_inputs():
    np.savez("named.npz", ids=IDS, image=X)
    np.savez("ordered.npz", X, IDS)
    np.save("x.npy", X)
    np.save("ids.npy", IDS.astype(np.int64))
    for source in ("named.npz", "ordered.npz", ["x.npy", "ids.npy"], zip(X, IDS, strict=True)):
        assert_gives(source, X, IDS)
    with pytest.raises(InputError, match=r"different numbers of samples: \[5, 4\]"):
        read({"image": X, "ids": IDS[1:]}, TWO)
    with pytest.raises(InputError, match="one array, but the model takes 2 inputs"):
        read("x.npy", TWO)


def test_inputs_of_one_shape_are_not_guessed_from_their_order():
    twins = [port(1, 2, 3, name="left"), port(1, 2, 3, name="right")]
    with pytest.raises(InputError, match="it has the arrays 'r', 'l'; give arrays named 'left'"):
        read({"r": X, "l": X}, twins)


@pytest.mark.parametrize(
    ("wanted", "given", "samples"),
    [
        ((1, 2, 3), (2, 3), [(1, 2, 3)]),
        ((1, 2, 3, 1), (2, 2, 3), [(1, 2, 3, 1)] * 2),
        ((BATCH, 3), (2, 3), [(1, 3)] * 2),
        ((BATCH, 3), (2, 4, 3), [(4, 3)] * 2),
        ((BATCH, LENGTH), (2, 7), [(1, 7)] * 2),
        ((LENGTH,), (7,), [(7,)]),
        ((2, 3), (6, 3), [(2, 3)] * 3),
        ((1, 1), (3,), [(1, 1)] * 3),
        ((), (3,), [()] * 3),
    ],
)
def test_how_a_stack_is_split(wanted, given, samples):
    stack = np.arange(np.prod(given), dtype=np.float32).reshape(given)
    arrays = [sample.arrays[0] for sample in open_data(stack, [port(*wanted)])]
    assert [array.shape for array in arrays] == samples
    np.testing.assert_array_equal(np.ravel(arrays), stack.ravel())


def test_rows_that_do_not_fill_a_batch_are_mentioned():
    with pytest.warns(UserWarning, match="the last 1 rows do not fill a batch of 2"):
        assert labels_of({"x": X, "y": [4, 3, 2, 1, 0]}, [port(2, 2, 3)]) == [4, 3, 2, 1]


def test_labels():
    y = np.array([2, 0, 1, 1, 2])
    for form in (y, y[:, None], np.eye(3)[y], y.astype(float)):
        np.savez("d.npz", x=X, y=form)
        assert labels_of("d.npz") == list(y)
    assert labels_of(zip(X, y, strict=True)) == list(y)
    assert labels_of([(X[:3], y[:3]), (X[3:], y[3:])]) == list(y)
    assert labels_of({"x": X, "y": y + 0.5}) == labels_of({"x": X, "y": X}) == []
    with pytest.raises(InputError, match="4 labels for 5 samples"):
        labels_of({"x": X, "y": y[1:]})


def test_integers_are_never_taken_for_reals():
    pixels = X.astype(np.uint8)
    with pytest.raises(InputError, match=r"uint8 data, whose scale is not known; give the mean"):
        read(pixels)
    assert_gives(pixels, X, mean=0)
    assert_gives(pixels, (X - [1, 2, 3]).astype("f") / 4, mean=[1, 2, 3], deviation=4)
    with pytest.raises(InputError, match="does not have 2 channels"):
        read(pixels, mean=[1, 2])


def test_quantized_inputs():
    ports = [port(4, dtype="int8", scale=0.5, zero_point=-3)]
    assert read(np.array([0.25, -0.25, 1, 900]), ports)[0].tolist() == [[-2, -4, -1, 127]]
    assert read(np.array([-128, 0, 5, 127], np.int8), ports)[0].tolist() == [[-128, 0, 5, 127]]
    with pytest.raises(InputError, match="uint8 data, whose scale is not known"):
        read(np.zeros(4, np.uint8), ports)
    too_large = np.array([0.0, 100, 200, 255])
    with pytest.raises(InputError, match=r"holds -62.5 to 65, and 75% of the data .* --mean 0"):
        read(too_large, ports)
    with pytest.warns(UserWarning, match="is clipped"):
        assert read(too_large, ports, mean=0)[0].tolist() == [[-3, 127, 127, 127]]
    with_an_outlier = np.array([np.zeros(4)] * 3 + [too_large])
    assert read(with_an_outlier, ports)[0][3].tolist() == [-3, 127, 127, 127]


def test_plain_integers_must_fit():
    ports = [port(2, dtype="int32")]
    assert read([[3, 4], [5.0, 6.0]], ports)[0].tolist() == [[3, 4], [5, 6]]
    for value in (0.5, 2**40):
        with pytest.raises(InputError, match=f"got {value}, which it cannot hold"):
            read(np.array([1, value]), ports)
    with pytest.raises(OptionError, match="the model takes plain integers"):
        read(np.array([1, 2]), ports, mean=1)


def test_text():
    (texts,) = read(["one", ["two"], (b"three", 1)], [port(1, dtype="string")])
    assert texts.tolist() == [[b"one"], [b"two"], [b"three"]]


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "-inf"), (1e99, "1e.99")])
def test_what_is_not_a_number_is_found(value, shown):
    x = X.astype(np.float64)
    x[3, 1, 2] = value
    np.savez("d.npz", x=x, names=list("abcde"))
    with pytest.raises(InputError, match=rf"d.npz, sample 3 \(d\): .* got {shown} at \[0, 1, 2\]"):
        read("d.npz")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no data; give some inputs .* --random"),
        ([], "the data has no samples"),
        (X[:0], "the data has no samples"),
        (7, "expected a path, arrays or an iterable"),
        ("", "expected the path"),
        ("absent.npy", "cannot read absent.npy"),
        (".", "the folder . has no files of data"),
        ([X[0], X[0].T], r"sample 1: input 'input' float32\[1, 2, 3\] got the shape \[3, 2\]"),
        ([[X[0], X[0]]], "sample 0: the model takes 1 input .*, but got 2"),
        ([X[0], None], "sample 1: expected an array, but got None"),
        ([[[1.0], [1.0, 2.0]]], "sample 0: a list cannot be made an array"),
        (X.astype(str), "got text data"),
        (X * 1j, "got complex64 data"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(RoundelError, match=message):
        read(source)


@pytest.mark.parametrize(
    "option",
    [{"format": "hdf"}, {"mean": "x"}, {"mean": []}, {"deviation": 0}, {"limit": 0}, {"resize": 0}],
    ids=str,
)
def test_bad_options(option):
    with pytest.raises(OptionError, match=next(iter(option))):
        Data(X, **option)


def test_an_iterator_is_read_only_as_far_as_needed():
    endless = (np.full((2, 3), float(n)) for n in itertools.count())
    dataset = open_data(endless, ONE)
    firsts = [[s.arrays[0].max() for s in dataset.first(count)] for count in (2, 4, 3)]
    assert firsts == [[0, 1], [0, 1, 2, 3], [0, 1, 2]]
    assert next(endless).max() == 4
    assert [s.name for s in dataset.first(10).spread(3)] == ["sample 0", "sample 4", "sample 6"]


def test_a_spread_covers_interleaved_classes():
    dataset = open_data([np.full((2, 3), float(n % 2)) for n in range(64)], ONE)
    assert sum(sample.arrays[0].max() for sample in dataset.spread(32)) == 16


def test_an_iterator_that_failed_does_not_seem_to_end():
    dataset = open_data(iter([X[0], X[0] * np.nan]), ONE)
    for _ in range(2):
        with pytest.raises(InputError, match="sample 1"):
            list(dataset)


def test_random_data_follows_ones_rule():
    ports = [port(900), port(900, dtype="int64"), port(900, dtype="bool")]
    floats, integers, flags = read(Data.random().source, ports)
    assert floats.shape == (3, 900)
    assert -5 <= floats.min() < -4.9 < 4.9 < floats.max() < 5
    assert (integers.min(), integers.max()) == (0, 100)
    assert 0.4 < flags.mean() < 0.6


@pytest.mark.parametrize("form", ["npz", "iterator", "h5py"])
def test_memory_does_not_grow_with_the_samples(form):
    shape = (128, 32768)
    source = (np.zeros(shape[1], np.float32) for _ in range(shape[0]))
    if form == "npz":
        np.savez_compressed(source := "big.npz", x=np.zeros(shape, np.float32))
    if form == "h5py":
        source = package("h5py").File("big.h5", "w").create_dataset("x", shape, "f")
    tracemalloc.start()
    try:
        dataset = open_data(source, [port(1, shape[1])])
        assert [sum(1 for _ in dataset) for _ in range(2)] == [128, 128]
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def raw(tmp_path):
    """Raw files for each input, and for both joined. Their numbers do not sort as text."""
    for folder in ("apart", "joined"):
        (tmp_path / folder).mkdir()
    for number, x, ids in zip(range(8, 13), X, IDS, strict=True):
        (tmp_path / f"apart/x{number}").write_bytes(x.tobytes())
        (tmp_path / f"apart/ids {number}").write_bytes(ids.tobytes())
        (tmp_path / f"joined/{number}.bin").write_bytes(x.tobytes() + ids.tobytes())
    (tmp_path / "joined/.DS_Store").write_bytes(b"?")
    (tmp_path / "list.txt").write_text(
        "".join(f'apart/x{n} "apart/ids {n}"\n' for n in range(8, 13))
    )
    return tmp_path


def test_raw_files(raw):
    assert_gives("joined", X, IDS)
    assert_gives("joined", X, IDS, format="dir")
    assert_gives("list.txt", X, IDS, format="filelist")
    lines = "".join(f" {n}.bin\t\r\n\r\n" for n in range(8, 13))
    (raw / "joined/list").write_text(f"# beside the list\r\n{lines}", "utf-8-sig", newline="")
    assert_gives("joined/list", X, IDS)
    with pytest.raises(InputError, match=r"8.bin: it has 40 bytes, but raw data for .* has 24"):
        read("joined")
    with pytest.raises(InputError, match="line 1: it names 2 files, but the model takes 1"):
        read("list.txt")
    with pytest.raises(FileError, match="or a list of files"):
        read("joined/8.bin")
    (raw / "apart/x10").unlink()
    with pytest.raises(FileError, match=r"list.txt, line 3: there is no file 'apart/x10'"):
        read("list.txt", TWO)


def test_a_folder_of_arrays(tmp_path):
    np.save("2.npy", X[0])
    np.savez("10.npz", x=X[1:])
    (tmp_path / "notes.txt").write_text("not data")
    assert_gives(tmp_path, X)


def test_hdf5(raw):
    h5py = package("h5py")
    assert pack_list("list.txt", "raw.h5", raw=True) == 5
    assert_gives("raw.h5", X, IDS)
    for number in range(12):
        np.save(f"{number}.npy", X[number % 5][None])
    (raw / "arrays.txt").write_text("\n".join(f"{number}.npy" for number in range(12)))
    pack_list("arrays.txt", "typed.data", raw=False)
    for source in ("arrays.txt", "typed.data"):
        assert_gives(source, X[np.arange(12) % 5])
    with h5py.File("raw.h5") as raw_file, h5py.File("typed.data", "r+") as typed:
        assert "rawData" in raw_file["value"].attrs
        assert raw_file["value/1/0"][()].tobytes() == X[1].tobytes()
        np.testing.assert_array_equal(typed["value/11/0"], X[1:2], strict=True)
        typed.move("value/7", "value/70")
    with pytest.raises(FileError, match="record 7: there is no such group"):
        read("typed.data")
    with pytest.raises(InputError, match="record 0: it has 2 inputs, but the model takes 1"):
        read("raw.h5")
    h5py.File("weights.h5", "w").close()
    with pytest.raises(FileError, match="has no group named value"):
        read("weights.h5")


def test_a_failed_packing_leaves_no_file(raw):
    package("h5py")
    with pytest.raises(FileError, match=r"is not a whole \.npy"):
        pack_list("list.txt", "out.h5", raw=False)
    assert not (raw / "out.h5").exists()


@pytest.mark.parametrize("delimiter", ", ;")
def test_a_table_of_numbers_is_not_taken_for_missing_files(delimiter):
    np.savetxt("table.txt", X.reshape(5, 6) - 1, delimiter=delimiter)
    with pytest.raises(FileError, match=r"line 1: it holds numbers.*--data-format csv"):
        read("table.txt")


@pytest.mark.parametrize("descr", ["('<f4',)", "'<f4', 1: 2", "{[]}"])
def test_a_header_that_numpy_trips_over(descr, tmp_path):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': ()}}".encode()
    (tmp_path / "d.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header)
    for reader in (read, read_arrays):
        with pytest.raises(FileError, match="not a whole"):
            reader("d.npy")


def test_an_archive_of_other_files_or_of_another_method(tmp_path):
    np.save("x.npy", X)
    write_zip("other.npz", {"x.txt": "1"})
    write_zip("bzip2.npz", {"x.npy": (tmp_path / "x.npy").read_bytes()}, zipfile.ZIP_BZIP2)
    for name, problem in (("other.npz", "not a whole"), ("bzip2.npz", "method 12")):
        with pytest.raises(FileError, match=f"{name}.*{problem}"):
            read_arrays(name)


@pytest.mark.parametrize("chunks", [None, (1, 1, 1)])
def test_hdf5_values_that_were_never_written_are_not_made_up(chunks):
    with package("h5py").File("d.h5", "w") as file:
        file.create_dataset("value/0/0", (10**8, 2, 3), "f", chunks=chunks)
    with pytest.raises(FileError, match="not written in full"):
        read("d.h5")


def test_a_list_from_windows(tmp_path):
    (tmp_path / "raw").mkdir()
    X[0].tofile("raw/0")
    (tmp_path / "list.txt").write_bytes(b"raw\\0\r\n")
    assert_gives("list.txt", X[:1])


def test_a_name_that_is_no_text_is_damage(tmp_path):
    names = np.array([0x41, 0x7FFFFFFF], "<u4").view("<U1")
    np.savez(tmp_path / "d.npz", x=np.zeros((2, 3), np.float32), names=names)
    with pytest.raises(FileError, match=r"d\.npz is not a whole"):
        list(open_data(tmp_path / "d.npz", [port(1, 3)]))
