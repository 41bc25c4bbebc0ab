"""Runs packages for wasm32 through the JavaScript module, in Node or in a browser."""

import base64
import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import roundel
from roundel.runtime.session import Session
from tests.support.engines import assert_agree
from tests.support.tools import program

CALLS = Path(__file__).with_name("web_calls.mjs")
_SERVE = """
const [{ perform }, module] = await Promise.all(process.argv.slice(1).map((url) => import(url)));
const lines = (await import("node:readline")).createInterface({ input: process.stdin });
for await (const line of lines) console.log(await perform(module, line));
"""
_ARRAY_TYPES = {
    "bool": "Uint8Array",
    "float16": "Uint16Array",
    "complex64": "Float32Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
}


class JavaScriptError(Exception):
    pass


def _encode(value):
    if isinstance(value, Path):
        return str(value)
    name = _ARRAY_TYPES.get(value.dtype.name, f"{value.dtype.name.capitalize()}Array")
    data = {"arrayType": name, "base64": base64.b64encode(value.tobytes()).decode()}
    return {"data": data, "shape": value.shape}


def _decode(value):
    if "dtype" in value and "data" in value:
        content = base64.b64decode(value["data"]["base64"])
        return np.frombuffer(content, value["dtype"]).reshape(value["shape"])
    return value


class Engine:
    """Evaluates JavaScript. Arrays arrive as `{data, shape}`, and outputs return as arrays."""

    def __init__(self, send):
        self._send = send

    def __call__(self, body, **given):
        request = json.dumps({"body": body, "given": given}, default=_encode)
        reply = json.loads(self._send(request), object_hook=_decode)
        if "error" in reply:
            raise JavaScriptError(reply["error"])
        return reply.get("result")

    def run(self, package, runs, **options):
        """Returns the outputs for each list of inputs, from one session."""
        body = "const s = await Session.open(source, options); return runs.map((x) => s.run(...x));"
        return self(body, source=package, options=options, runs=runs)


@contextmanager
def node(sdk, *flags):
    modules = CALLS.as_uri(), (sdk / "roundel.js").as_uri()
    command = [program("node"), *flags, "--input-type=module", "--eval", _SERVE, *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:

        def send(request):
            print(request, file=process.stdin, flush=True)
            return process.stdout.readline()

        yield Engine(send)


def compiled(model, folder, target="simd128"):
    return roundel.compile(roundel.Model(model), folder, platform="wasm32", target=target)


def assert_web_agrees(engine, folder, model, *runs, target="simd128"):
    """Gives each list of inputs to one session, and to one of the reference."""
    reference = Session(model, engine="reference")
    got = engine.run(compiled(model, folder, target), runs)
    for inputs, outputs in zip(runs, got, strict=True):
        assert_agree(outputs, reference.run(*inputs), f"{target} at {[x.shape for x in inputs]}")
