"""Builds the C library and `driver.c` with GCC, and calls the API through the driver."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from roundel.deploy.platforms import platform_named
from roundel.deploy.sdk import SHARED, SOURCES, STATIC, source_arguments
from tests.support.tools import program

DRIVER = Path(__file__).with_name("driver.c")
WARNINGS = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
OK, ERROR, NULL, INVALID_STATE, OUT_OF_MEMORY, SHORT_OUTPUT, DEPRECATED = range(7)
TYPES = {"float32": 0, "int32": 1, "uint8": 2, "bool": 3, "int64": 5, "int8": 6, "int16": 7}
TYPES |= {"float16": 100, "float64": 101, "uint16": 102, "uint32": 103, "uint64": 104}
TYPES |= {"complex64": 105, "complex128": 106}
DTYPES = {number: np.dtype(name) for name, number in TYPES.items()}
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
ALLOCATE_OUTPUTS, TRACE, CHANNELS_FIRST = 1, 1, 2
#: As in a program that was built with ONE's headers, which give these functions C++ linkage.
_MANGLED = [
    "-Dnnfw_set_config=_Z15nnfw_set_configP12nnfw_sessionPKcS2_",
    "-Dnnfw_get_config=_Z15nnfw_get_configP12nnfw_sessionPKcPcm",
    "-Dnnfw_get_output=_Z15nnfw_get_outputP12nnfw_sessionjP15nnfw_tensorinfoPPKv",
]


def checked(command, folder=None, **options):
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def build_for_host(folder):
    """Writes both libraries, and a driver that finds the shared one by LD_LIBRARY_PATH."""
    cc, sources = program("gcc"), source_arguments(platform_named(None))
    checked([cc, *WARNINGS, "-fPIC", "-fvisibility=hidden", "-c", *sources], folder)
    objects = sorted(path.name for path in folder.glob("*.o"))
    checked([cc, "-shared", f"-Wl,-soname,{SHARED}", *objects, "-o", SHARED, "-lm"], folder)
    checked([program("ar"), "rcs", STATIC, *objects], folder)
    # With lazy binding, a library may lack the functions that are not called.
    linking = [SHARED, "-Wl,-z,lazy", "-o", "driver"]
    checked([cc, *_MANGLED, f"-I{SOURCES / 'include'}", DRIVER, *linking], folder)


def build_static(folder, compiler, platform, *flags, main=DRIVER):
    """Writes a driver that has the library within it."""
    sources = source_arguments(platform_named(platform))
    checked([program(compiler), *flags, *sources, main, "-o", "driver", "-lm"], folder)


class Answer(NamedTuple):
    status: int
    text: str

    @property
    def numbers(self):
        assert self.status == OK
        return list(map(int, self.text.split()))


class Driver:
    """A running driver, whose files are in `folder`. `call("run")` calls `nnfw_run`."""

    def __init__(self, command, folder, environment=None):
        self.folder = folder
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)
        self.process_id = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=60)
        assert self._process.returncode == 0

    def call(self, *words):
        line = "\t".join("null" if word is None else str(word) for word in words)
        print(line, file=self._process.stdin, flush=True)
        status, _, text = self._process.stdout.readline().rstrip("\n").partition(" ")
        assert status, f"the driver died in {line}"
        return Answer(int(status), text)

    def ok(self, *words):
        answer = self.call(*words)
        assert answer.status == OK, self.message
        return answer

    @property
    def message(self):
        return self.call("get_last_error_message", 2048).text

    def failure(self, *words):
        """Returns the status and the message of a call."""
        return Answer(self.call(*words).status, self.message)

    def load(self, path):
        self.ok("close_session")
        self.ok("create_session")
        self.ok("load_model_from_file", path)

    def open(self, path, threads=1):
        self.load(path)
        self.ok("set_config", "NUM_THREADS", threads)
        self.ok("set_prepare_config", ALLOCATE_OUTPUTS)
        self.target = self.call("get_config", "TARGET", 32).text
        self.ok("prepare")

    def give(self, index, array):
        (self.folder / "input").write_bytes(array.tobytes())
        return self.call("set_input", index, TYPES[array.dtype.name], array.nbytes, "input")

    def set_inputs(self, *arrays):
        for index, array in enumerate(arrays):
            self.ok("set_input_tensorinfo", index, *array.shape)
            assert self.give(index, array).status == OK

    def outputs(self):
        """Returns what `nnfw_get_output` gives."""
        arrays = []
        for index in range(*self.call("output_size").numbers):
            dtype = DTYPES[self.call("output_tensorinfo", index).numbers[0]]
            _, *shape = self.ok("get_output", index, dtype.itemsize, "output").numbers
            arrays.append(np.fromfile(self.folder / "output", dtype).reshape(shape))
        return arrays

    def buffer(self, index, dtype):
        """Returns the buffer that was given to `nnfw_set_output`."""
        self.ok("save_output", index, "output")
        return np.fromfile(self.folder / "output", dtype)

    def run(self, *arrays):
        self.set_inputs(*arrays)
        self.ok("run")
        return self.outputs()
