"""Every way of running a model, and the one comparison that judges them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings

from roundel import reference
from roundel.formats.flatbuffer.dialect import Dialect
from roundel.formats.flatbuffer.writer import serialize
from roundel.lang import I16, U8, U16
from roundel.lang.targets import TARGETS, Target
from roundel.ops.core.linking import link
from roundel.runtime.host import architecture, available_targets, features
from roundel.runtime.session import Session
from tests.support.tools import package

_best = available_targets()[0].isa


class _WithByteDot(type(_best)):
    """Without VNNI, the kernels that are written for it run on this stand-in for its dot."""

    def dot(self, sums, inputs, weights):
        x, w = inputs.bitcast(U16), weights.bitcast(I16)
        even = self.pair_dot(sums, (x & 0xFF).bitcast(I16), (w << 8) >> 8)
        return self.pair_dot(even, (x >> 8).bitcast(I16), w >> 8)


if _best.has_int16_dot and not _best.dot_input:
    TARGETS["byte-dot"] = Target(
        _WithByteDot(**vars(_best) | {"name": "byte-dot", "dot_input": U8})
    )
if {"avx512vnni", "avx512vl"} <= features() and "avxvnni" not in features():
    # The same instructions in their EVEX encoding stand in.
    _needed = {"features": _best.features, "c_flags": _best.c_flags}
    TARGETS["avx2-vnni-evex"] = Target(
        replace(TARGETS["avx2-vnni"].isa, name="avx2-vnni-evex", **_needed)
    )
HOST_TARGETS = [target.isa.name for target in available_targets()]
# Each of these has the same kernels as the next, and one more.
for _newer, _older in (("avx512-vbmi", "avx512-vnni"), ("avx512-zen5", "avx512-vbmi")):
    if _newer in HOST_TARGETS:
        HOST_TARGETS.remove(_older)
FLOAT_TOLERANCE = 1e-4


def assert_agree(got, expected, what="", tolerance=FLOAT_TOLERANCE, steps=0):
    """Integers are equal. Floats are within 1e-4 of the largest, with the same NaN and inf."""
    assert len(got) == len(expected)
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        message = f"{what} output {number}"
        if theirs.dtype.kind in "fc":
            largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
            most = tolerance * largest
            np.testing.assert_allclose(ours, theirs, 0, most, err_msg=message, strict=True)
        elif steps and theirs.dtype.kind in "iu":
            np.testing.assert_allclose(ours, theirs, 0, steps, err_msg=message, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, message, strict=True)


def interpret(model, inputs):
    return reference.run(link(model), inputs)


_turns = Counter()


def next_target(test):
    """Each example of a quick run takes one target, in turn. A thorough run takes them all."""
    if not settings().derandomize:
        return HOST_TARGETS
    _turns[test] += 1
    return [HOST_TARGETS[_turns[test] % len(HOST_TARGETS)]]


def assert_native_agrees(model, inputs, targets=HOST_TARGETS):
    """Runs twice: the second run meets what the first left in the arena and in the variables."""
    interpreter = Session(model, engine="reference")
    first = interpreter.run(*inputs)
    has_state = any(node.touches_state for node in link(model).nodes)
    second = interpreter.run(*inputs) if has_state else first
    for target in targets:
        session = Session(model, target=target)
        assert_agree(session.run(*inputs), first, target)
        assert_agree(session.run(*inputs), second, f"{target}, second run,")
    return first


def tflite_micro(content):
    """A function from inputs to outputs. `content` is a file's bytes or a model."""
    if architecture() != "x86_64":
        pytest.skip("tflite-micro has wheels only for x86-64")
    runtime = package("tflite_micro.python.tflite_micro.runtime")
    model = None if isinstance(content, bytes) else content
    content = content if model is None else serialize(model, Dialect.TFLITE)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=32 << 20)

    def run(inputs):
        for number, array in enumerate(inputs):
            interpreter.set_input(array, number)
        interpreter.invoke()
        count = len(model.main.outputs) if model else 1
        return [interpreter.get_output(number) for number in range(count)]

    return run


def litert_reference(content, inputs, kernels="BUILTIN_REF"):
    litert = package("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(
        model_content=content if isinstance(content, bytes) else serialize(content, Dialect.TFLITE),
        experimental_op_resolver_type=litert.OpResolverType[kernels],
    )
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        if -1 in detail["shape_signature"]:
            interpreter.resize_tensor_input(detail["index"], np.shape(array))
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
