"""`export --for`: each layout is built with stand-ins for its system, and its example is run."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import roundel
from tests.support.engines import interpret
from tests.support.firmware import WARNINGS, dense, rig_for
from tests.support.tools import program

#: The commands of Zephyr and of ESP-IDF that the build files call.
CMAKE = """
cmake_minimum_required(VERSION 3.16)
set(CMAKE_C_COMPILER_FORCED 1)
project(stand_in C)
add_library(shared INTERFACE)
macro(zephyr_library_named name)
  set(library ${name})
  add_library(${name} STATIC)
  target_link_libraries(${name} shared)
endmacro()
function(zephyr_library_sources)
  target_sources(${library} PRIVATE ${ARGN})
endfunction()
function(zephyr_include_directories)
  target_include_directories(shared INTERFACE ${ARGN})
endfunction()
function(zephyr_compile_definitions)
  target_compile_definitions(shared INTERFACE ${ARGN})
endfunction()
macro(idf_component_register)
  cmake_parse_arguments(given "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
  set(COMPONENT_LIB net_model)
  add_library(net_model STATIC ${given_SRCS})
  target_include_directories(net_model PUBLIC ${given_INCLUDE_DIRS})
endmacro()

set(CONFIG_NET_MODEL y)
set(CONFIG_NET_MODEL_WEIGHTS_SECTION ".rodata.far")
set(CONFIG_NET_MODEL_KERNELS_SECTION "")
set(CONFIG_NET_MODEL_ARENA_SECTION ".data.near")
add_subdirectory(net)
file(GLOB_RECURSE example net/example/*.c)
add_executable(app ${example})
target_link_libraries(app net_model)
"""
ARDUINO = """
#include <iostream>
static struct {
  void begin(long) {}
  template <typename T> void print(T value, int = 0) { std::cout << value; }
} Serial;
static void delay(int) {}
void setup();
void loop();
int main() { setup(), loop(); }
"""


def export_dense(folder, system, **options):
    """Returns what the example must print."""
    model, (x,) = dense()
    roundel.export(roundel.Model(model), folder, name="net", build_system=system, **options)
    return f"output0: {' '.join(map(str, interpret(model, [x * 0])[0].flat))}\n"


@pytest.mark.parametrize(("system", "blob"), [("zephyr", False), ("esp-idf", True)])
def test_cmake_builds_the_example_with_the_configured_sections(tmp_path, system, blob):
    expected = export_dense(tmp_path / "net", system, blob=blob)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    if system == "esp-idf":
        (tmp_path / "net/example/start.c").write_text("void app_main(); int main() { app_main(); }")
    for arguments in (["-B.", f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}"], ["--build", "."]):
        subprocess.run([program("cmake"), *arguments], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "app", text=True) == expected
    objects = b"".join(path.read_bytes() for path in tmp_path.rglob("*.c.o"))
    assert b".rodata.far" in objects
    assert b".data.near" in objects
    (kconfig,) = tmp_path.rglob("Kconfig")
    assert set(re.findall(r"config (\w+)", kconfig.read_text())) - {"NET_MODEL"} == set(
        re.findall(r"CONFIG_(\w+_SECTION)", CMAKE)
    )


def test_a_sketch_prints_through_serial(tmp_path):
    expected = export_dense(tmp_path, "arduino", blob=True)
    (tmp_path / "Arduino.h").write_text(ARDUINO)
    sources = "-xc", "src/net.c", "-xc++", "examples/net_example/net_example.ino"
    subprocess.run([program("g++"), "-I.", "-Isrc", *WARNINGS, *sources], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", text=True) == expected
    keys = re.findall(r"^(\w+)=", (tmp_path / "library.properties").read_text(), re.MULTILINE)
    assert {"name", "version", "author", "maintainer", "sentence", "paragraph", "url"} <= {*keys}


def test_an_image_comes_with_its_loader_and_an_example(tmp_path):
    toolchain = rig_for("cortex-m4", "gcc").toolchain
    export_dense(tmp_path, "zephyr", target="cortex-m4", relocatable=True, compiler="gcc")
    assert "(src/roundel_image.c src/net.c)" in (tmp_path / "CMakeLists.txt").read_text()
    assert (tmp_path / "net.image").read_bytes().startswith(b"RNDI")
    toolchain.compile(tmp_path, ["example/src/main.c"], [f"-I{tmp_path}/src", *WARNINGS])


def test_an_edited_manifest_stays_and_another_is_renewed(dense_cli):
    line = "export model.tflite -o out --for platformio"
    report = dense_cli(f"{line} --blob --json").json
    path = Path("out/library.json")
    assert report["model_hash"] in json.loads(path.read_text())["description"]
    assert (
        report["weights_identity"]
        == dense_cli("export model.tflite -o b --blob --json").json["weights_identity"]
    )
    path.write_text(edited := path.read_text().replace("1.0.0", "1.1.0"))
    said = dense_cli(line).out
    assert "library.json was there already" in said
    assert "Wrote src/model.h, src/model.c, examples/model_example/model_example.cpp in" in said
    assert path.read_text() == edited


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--for zepyhr", "did you mean 'zephyr'"),
        ("--for ESP_IDF --target cortex-m4", "choose the target from portable, rv32imc"),
        ("--for arduino --target avx2", "arduino does not build code for avx2"),
        ("--for arduino --name Arduino", "would hide the framework's Arduino.h"),
    ],
)
def test_what_a_system_cannot_build_is_refused(cli, options, said):
    assert said in cli(f"export model.tflite -o out {options}").err
    assert not Path("out").exists()
