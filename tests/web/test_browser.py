"""Chromium gives Node's results, with either instruction set, and docs/web.md works as written."""

import re
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

import roundel
from roundel.runtime.session import Session
from tests.support.browser import chromium
from tests.support.engines import assert_agree
from tests.support.models.llama import inputs_for, tiny_llama
from tests.support.sketch import F32, I8, Sketch
from tests.support.tools import package, program
from tests.support.web import CALLS, Engine, JavaScriptError, compiled

PAGE = Path(__file__).parents[2] / "docs" / "web.md"
_PERFORM = """
const [request, done] = arguments;
Promise.all([import("/calls.js"), import("/roundel/roundel.js")])
  .then(([{ perform }, module]) => perform(module, request))
  .then(done);
"""


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory, sdk):
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(sdk, folder / "roundel")
    shutil.copy(CALLS, folder / "calls.js")
    return folder


@pytest.fixture(scope="module")
def driver(site, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=site)) as server:
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        with chromium(tmp_path_factory.mktemp("profile")) as driver:
            driver.get(f"http://127.0.0.1:{server.server_port}/")
            yield driver
        server.shutdown()


@pytest.fixture
def browser(driver):
    return Engine(partial(driver.execute_async_script, _PERFORM))


def inverted_residual(dtype):
    s = Sketch(dtype=dtype)
    x = s.weighted("CONV_2D", s.operand([1, 19, 19, 3]), [8, 3, 3, 3], stride_h=2, stride_w=2)
    y = s.weighted("DEPTHWISE_CONV_2D", s.weighted("CONV_2D", x, [24, 1, 1, 8]), [1, 3, 3, 24])
    return s.case(s.binary("ADD", x, s.weighted("CONV_2D", y, [8, 1, 1, 24])))


@pytest.mark.parametrize("dtype", [F32, I8])
def test_chromium_gives_the_results_of_node(js, browser, site, dtype):
    model, inputs = inverted_residual(dtype)
    (in_node,) = js.run(compiled(model, site / dtype, ()), [inputs], target="simd128")
    assert_agree(in_node, Session(model, engine="reference").run(*inputs))
    assert len(np.unique(in_node)) > 20, "saturated"
    assert_agree(browser.run(f"/{dtype}", [inputs], target="simd128")[0], in_node, tolerance=0)
    assert browser(f"return (await Session.open('/{dtype}/?v=2')).target") == "relaxed-simd"
    (fused,) = browser.run(f"/{dtype}/model.roundel", [inputs])
    assert_agree(fused, in_node)


def test_a_language_model_with_4_bit_weights(browser, site, tmp_path):
    tiny_llama(tmp_path, num_hidden_layers=1)
    model = roundel.quantize(roundel.convert(tmp_path, context=16), to="q4_0")
    roundel.compile(model, site / "llama", platform="wasm32")
    runs = [inputs_for([5, 6, 7, 8, 9]), inputs_for([10], start=5)]
    session = roundel.Session(model)
    expected = [session.run(*inputs) for inputs in runs]
    for target in ("simd128", "relaxed-simd"):
        for got, wanted in zip(browser.run("/llama", runs, target=target), expected, strict=True):
            assert_agree(got, wanted, target)


def test_a_missing_package_is_explained(browser):
    with pytest.raises(JavaScriptError, match="cannot read /nothing: the server answers 404"):
        browser("await Session.open('/nothing')")


def test_the_page_of_the_manual(cli, driver, site):
    s = Sketch()
    model = roundel.Model(s.model(s.weighted("FULLY_CONNECTED", s.operand([1, 490]), [12, 490])))
    model.save("kws.tflite")
    (scores,) = roundel.Session(model, float_io=True).run(np.full((1, 490), 0.5, np.float32))
    blocks = dict(reversed(re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S)))
    for line in blocks["sh"].splitlines():
        assert cli(line.removeprefix("roundel ")).status == 0
    Path("site/main.mjs").write_text(blocks["js"])
    Path("site/index.html").write_text(blocks["html"])
    printed = subprocess.check_output([program("node"), "site/main.mjs"], text=True)
    assert printed == f"Class {scores.argmax()}\n"

    shutil.copytree("site", site / "manual")
    driver.get(f"{driver.current_url}manual/index.html")
    wait = package("selenium.webdriver.support.wait").WebDriverWait(driver, 60, 0.05)
    shown = wait.until(lambda _: driver.find_element("tag name", "output").text)
    assert shown == printed.strip()
