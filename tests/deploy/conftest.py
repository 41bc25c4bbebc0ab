import fcntl
import os

import pytest

import roundel
from roundel.runtime.host import architecture
from tests.deploy import library
from tests.deploy.library import Driver
from tests.support.models.networks import small_classifier
from tests.support.sketch import F32, Sketch
from tests.support.tools import program


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """Returns a function that fills a named folder, once for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder_for(name, fill):
        folder = root / name
        folder.mkdir(exist_ok=True)
        with (root / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_size:
                fill(folder)
                lock.write("built")
        return folder

    return folder_for


@pytest.fixture(scope="session")
def host_library(built_once):
    return built_once("c-library", library.build_for_host)


@pytest.fixture
def start(host_library, built_once, tmp_path):
    """Returns a function that starts the driver: here, with sanitizers, or on a CPU of QEMU's."""

    def start_on(cpu=None, libraries=host_library, **variables):
        command = [host_library / "driver"]
        if cpu == "Haswell":
            if architecture() != "x86_64":
                pytest.skip("the driver for x86-64 is built only on x86-64")
            command = [program("qemu-x86_64"), "-cpu", "Haswell,-check", *command]
        elif cpu == "sanitized":
            tools = "gcc", None, *library.SANITIZERS
            folder = built_once("c-sanitized", lambda into: library.build_static(into, *tools))
            command = [folder / "driver"]
        elif cpu and cpu.startswith("cortex-a15"):
            tools = "arm-linux-gnueabihf-gcc", "armv7-linux", "-static"
            folder = built_once("c-armv7", lambda into: library.build_static(into, *tools))
            command = [program("qemu-arm"), "-cpu", cpu, folder / "driver"]
        elif cpu:
            tools = "aarch64-linux-gnu-gcc", "aarch64-linux", "-static"
            folder = built_once("c-aarch64", lambda into: library.build_static(into, *tools))
            command = [program("qemu-aarch64"), "-cpu", cpu, folder / "driver"]
        return Driver(command, tmp_path, {"LD_LIBRARY_PATH": str(libraries), **variables})

    return start_on


@pytest.fixture
def api(start):
    with start() as driver:
        yield driver


@pytest.fixture
def sanitized(start):
    """A driver that dies of any bad access, undefined behaviour or leak."""
    with start("sanitized") as driver:
        yield driver


@pytest.fixture(scope="session")
def trainable(built_once):
    """The path of a float classifier, whose package beside it trains by Adam in batches of 4."""

    def fill(folder):
        s = Sketch(dtype=F32)
        hidden = s.add("RELU", s.weighted("FULLY_CONNECTED", s.operand([1, 6]), [5, 6]))
        scores = s.add("SOFTMAX", s.weighted("FULLY_CONNECTED", hidden, [3, 5]), beta=1.0)
        roundel.Model(s.model(scores)).save(folder / "model.circle")
        roundel.compile(folder / "model.circle", target="host", threads=1, train={"batch_size": 4})

    return built_once("trainable", fill) / "model.circle"


@pytest.fixture(scope="session")
def classifier(built_once):
    """The path of `small_classifier`, an int8 model, which has its package beside it."""

    def fill(folder):
        roundel.Model(small_classifier().model).save(folder / "classifier.circle")
        roundel.compile(folder / "classifier.circle", target="host", threads=2)

    return built_once("classifier", fill) / "classifier.circle"


@pytest.fixture(scope="session")
def package(classifier):
    return classifier.with_name("classifier.circle.nnpkg")


@pytest.fixture
def compiled(tmp_path):
    """Returns a function that compiles a model for this CPU alone, and for one thread."""

    def compile_here(model, **options):
        options = {"target": "host", "threads": 1} | options
        return roundel.compile(roundel.Model(model), tmp_path / "package", **options)

    return compile_here


@pytest.fixture(params=["Session", "C"])
def open_package(request, start):
    """Returns a function that opens a package, and gives a function that runs it."""
    if request.param == "Session":
        yield lambda path, threads=1: roundel.Session(path, threads).run
        return
    with start("sanitized") as driver:

        def run(*arrays):
            driver.set_inputs(*arrays)
            if driver.call("run").status:
                raise roundel.InputError(driver.message)
            return driver.outputs()

        def open_in_c(path, threads=1):
            driver.open(path, threads)
            return run

        yield open_in_c
