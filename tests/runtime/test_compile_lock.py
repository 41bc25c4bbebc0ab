"""One of those who meet the same compile does it, and nobody waits in vain."""

import io
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import roundel
from roundel.runtime.code_cache import compile_lock
from roundel.runtime.code_cache.compile_lock import compiling_alone
from tests.support.models.networks import small_classifier

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")

HOLD = """if True:
    import sys
    from roundel.runtime.code_cache.compile_lock import compiling_alone
    with compiling_alone("abc"):
        print(flush=True)
        sys.stdin.read()
"""


@pytest.fixture
def holder(code_cache):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def take_lock():
    with compiling_alone("abc"):
        return True


def test_sessions_that_open_together_compile_once(compiles, code_cache):
    model = roundel.Model(small_classifier()[0])
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(roundel.Session, [model] * 4))
    assert len(compiles) == 1
    assert not list(code_cache.glob("*.compiling"))


@pytest.mark.parametrize("ending", ["finishes", "is killed", "is stopped"])
def test_a_process_waits_only_for_one_that_is_working(holder, ending, monkeypatch):
    with ThreadPoolExecutor(1) as executor:
        waiting = executor.submit(take_lock)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        if ending == "finishes":
            holder.stdin.close()
        elif ending == "is killed":
            holder.kill()
        else:
            holder.send_signal(signal.SIGSTOP)
            monkeypatch.setattr(compile_lock, "_SILENT_SECONDS", 0.1)
        assert waiting.result(60)


@pytest.mark.usefixtures("code_cache")
@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_on_a_terminal_only_and_then_erased(is_terminal, monkeypatch):
    shown = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            shown.set()

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(compile_lock, "_PROGRESS_FROM_SECONDS", 0)
    monkeypatch.setattr(compile_lock, "_TICK_SECONDS", 0.01)
    with compiling_alone("abc"):
        shown.wait(60 if is_terminal else 0.1)
    text = stream.getvalue()
    assert ("Compiling the model" in text and text.endswith(" \r")) if is_terminal else not text
