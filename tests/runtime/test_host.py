"""The architecture and the number of cores are those of this process, not of the machine."""

import ctypes
import os
import platform
import sys
from types import SimpleNamespace

import pytest

import roundel
from roundel.runtime import cores, host
from tests.support.engines import assert_agree, interpret
from tests.support.models.networks import small_classifier


@pytest.fixture
def fresh_host(monkeypatch):
    for name in ("architecture", "features"):
        monkeypatch.setattr(host, name, getattr(host, name).__wrapped__)


@pytest.mark.parametrize("machine", ["i686", "ARM64", "x86_64", "armv8l"])
def test_the_machines_name_does_not_choose_the_target(machine, monkeypatch, request):
    expected = host.available_targets()
    request.getfixturevalue("fresh_host")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert host.available_targets() == expected


@pytest.mark.usefixtures("fresh_host")
@pytest.mark.parametrize(
    ("triple", "pointer", "python", "named"),
    [
        ("armv7l-unknown-linux-gnueabihf", ctypes.c_int32, "cpython", "32-bit cpython for armv7l"),
        ("i686-pc-windows-msvc", ctypes.c_int32, "cpython", "32-bit cpython for i686"),
        ("x86_64-unknown-linux-gnux32", ctypes.c_int32, "cpython", "32-bit cpython for x86_64"),
        ("s390x-ibm-linux-gnu", ctypes.c_int64, "cpython", "64-bit cpython for s390x"),
        ("arm64-apple-darwin24", ctypes.c_int64, "pypy", "64-bit pypy for aarch64"),
    ],
)
def test_a_python_without_the_jit_is_told_so_and_has_the_reference(
    triple, pointer, python, named, monkeypatch
):
    model, inputs = small_classifier()
    monkeypatch.setattr(host.cpu, "process_triple", lambda: triple)
    monkeypatch.setattr(host, "ctypes", SimpleNamespace(sizeof=ctypes.sizeof, c_void_p=pointer))
    implementation = SimpleNamespace(name=python)
    system = SimpleNamespace(implementation=implementation, platform="", modules={})
    monkeypatch.setattr(host, "sys", system)
    with pytest.raises(roundel.UnsupportedError, match=named):
        roundel.Session(roundel.Model(model))
    session = roundel.Session(roundel.Model(model), engine="reference")
    assert_agree(session.run(*inputs), interpret(model, inputs))


V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.skipif(sys.platform == "win32", reason="writes POSIX paths")
@pytest.mark.parametrize(
    ("groups", "root", "file_system", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, 16),
        ("0::/", "/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", "/", V2, {"cpu.max": "125000 50000"}, 3),
        ("0::/", "/", V2, {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b:c", "/", V2, {"a/cpu.max": "3 1", "a/b:c/cpu.max": "5 1"}, 3),
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "5 1", "a/other/cpu.max": "1 1"}, 5),
        ("0::/a/b", "/", V2, {"a/cpu.max": "4 1", "a/b/cpu.max": ""}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/a\n0::/", "/", V1, v1_quota("a", "400000"), 4),
        ("2:cpu,cpuacct:/a/b", "/", V1, v1_quota("a", "300000") | v1_quota("a/b", "-1"), 3),
        ("2:cpu,cpuacct:/docker/id", "/docker/id", V1, v1_quota(".", "200000"), 2),
        ("2:cpu,cpuacct:/docker/id/job", "/docker/id", V1, v1_quota("job", "200000"), 2),
        ("2:cpu,cpuacct:/mine", "/other", V1, v1_quota(".", "200000"), 16),
        ("damaged", "/", V2, {}, 16),
    ],
)
def test_threads_keep_to_the_cpu_quota(
    groups, root, file_system, files, expected, tmp_path, monkeypatch
):
    mount = tmp_path / "control groups"
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text + "\n")
    escaped = str(mount).replace(" ", r"\040")
    mounts = (
        f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {root} {escaped} rw shared:4 - {file_system}"
    )
    (tmp_path / "mountinfo").write_text(mounts + "\n")
    (tmp_path / "cgroup").write_text(groups + "\n")
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert host.usable_threads(32) == expected
