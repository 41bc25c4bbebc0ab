"""Exported C calls the user's functions, and hands Vela's command streams to the NPU's driver."""

import re
import subprocess
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

import roundel
from roundel.firmware.custom import TYPES
from roundel.ir import DType, Graph, Model, Node, Symbol, Tensor
from roundel.ops import make_node
from roundel.passes.surgery.edit import with_input_shapes
from tests.support.firmware import WARNINGS
from tests.support.tools import program

F32, I32, U8 = DType.FLOAT32, DType.INT32, DType.UINT8


def _custom(code, inputs, outputs, options=b""):
    extras = {"custom_options": np.frombuffer(options, np.uint8)}
    return Node("CUSTOM", tuple(inputs), tuple(outputs), custom_code=code, extras=extras)


def _output_of(folder, main):
    head = '#include <assert.h>\n#include <stdio.h>\n#include <string.h>\n#include "m.h"\n'
    arena = "M_ALIGNED static unsigned char arena[M_ARENA_BYTES];\n"
    (folder / "test.c").write_text(head + arena + main)
    command = [program("cc"), "-std=c99", "-fsanitize=address", *WARNINGS, "test.c", "m.c"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.check_output(folder / "a.out", text=True)


def test_a_function_gets_its_operands_in_each_runs_shapes(tmp_path):
    x, negated, scaled, y = (Tensor(name, F32, (Symbol("rows").dim, 2)) for name in "xnsy")
    factor = Tensor.constant("factor", np.int8([3]))
    nodes = (
        make_node("NEG", [x], negated),
        _custom("Scale */", [negated, None, factor], [scaled], b"abc"),
        make_node("ADD", [scaled, x], y),
    )
    model = roundel.Model(Model((Graph((x,), (y,), nodes),)))
    report = roundel.export(model, tmp_path, name="m", max_shapes="[5,2]")
    assert report["custom_functions"] == {"Scale */": "m_custom_scale"}
    main = """
        void m_custom_scale(nnfw_custom_kernel_params *p, char *options, size_t option_bytes) {
          nnfw_operand *x = p->inputs, *y = p->outputs;
          assert(p->ninputs == 3 && p->noutputs == 1 && !x[1].allocation && y->type.rank == 2);
          assert(x[2].type.dtype == NNFW_TYPE_TENSOR_QUANT8_ASYMM_SIGNED);
          printf("%s %d %d:", options, (int)option_bytes, (int)y->type.dims[0]);
          for (int i = 0; i < x->type.dims[0] * x->type.dims[1]; i++) {
            ((float *)y->allocation)[i] = ((float *)x->allocation)[i] * *(int8_t *)x[2].allocation;
          }
        }
        int main(void) {
          for (int i = 0; i < 4; i++) m_input0(arena)[i] = (float)i + 1;
          assert(m_run(arena, 2) == M_OK);
          for (int i = 0; i < 4; i++) printf(" %g", m_output0(arena)[i]);
        }"""
    assert _output_of(tmp_path, main) == "abc 3 2: -2 -4 -6 -8"
    with pytest.raises(roundel.UnsupportedError, match="cannot compute a custom operator in C"):
        roundel.export(model, tmp_path / "verified", verify=True)


def test_types_have_the_numbers_of_the_c_library():
    header = (files("roundel.deploy") / "c/include/nnfw.h").read_text()
    numbers = {(name, int(n)) for name, n in re.findall(r"NNFW_TYPE_TENSOR_(\w+) = (\d+)", header)}
    assert set(TYPES.values()) <= numbers


def _vela_model(magic=b"COP1"):
    """Two command streams with a CPU operator between them, laid out as Vela lays them out.

    The double's streams hold the offsets of an input, an output, a tensor that the first stream
    leaves for the second, and a variable.
    """
    x, a, b, y = (Tensor(name, I32, (4,)) for name in "xaby")
    total = Tensor("total", I32, (4,), is_variable=True)
    scratch, weights = (
        Tensor("scratch", U8, (80,)),
        Tensor.constant("w", np.uint8([10, 20, 30, 40])),
    )
    first, second = (
        Tensor.constant("stream", np.frombuffer(magic + bytes(offsets), np.uint8))
        for offsets in ([16, 0, 48, 0], [0, 16, 48, 64])
    )
    nodes = (
        _custom("ethos-u", [first, weights, scratch, scratch, x], [a], b"\1\4\1"),
        make_node("NEG", [a], b),
        _custom("ethos-u", [second, weights, scratch, scratch, b, total], [y], b"\1\4\1"),
    )
    graph = Graph((x,), (y,), nodes)
    graph = replace(graph, listed_tensors=tuple(graph.tensors))
    offsets = {scratch: 0, x: 16, a: 0, b: 0, y: 16, total: 64}
    plan = np.int32([0, 1, len(graph.tensors), *(offsets.get(t, -1) for t in graph.tensors)])
    return Model((graph,), metadata=(("OfflineMemoryAllocation", plan.tobytes()),))


_DRIVER_DOUBLE = """
    struct ethosu_driver { int reserved, failing; } npu;
    struct ethosu_driver *ethosu_reserve_driver(void) { assert(!npu.reserved++); return &npu; }
    void ethosu_release_driver(struct ethosu_driver *driver) { assert(driver->reserved--); }

    int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int bytes,
                         uint64_t *bases, const size_t *sizes, int count, void *user) {
      const uint8_t *at = (const uint8_t *)payload + 4, *weights = (uint8_t *)(uintptr_t)bases[0];
      assert(driver->reserved && !user && bytes == 8 && !memcmp(payload, "COP1", 4));
      assert((uintptr_t)payload % 16 == 0 && count == (at[3] ? 6 : 5));
      for (int i = 0; i < count; i++) assert(bases[i] % 16 == 0);
      assert(sizes[0] == 4 && sizes[1] == 80 && sizes[3] == 16 && bases[2] == bases[1]);
      assert(bases[3] == bases[1] + at[0] && bases[count - 1] == bases[1] + at[1]);
      int32_t *scratch = (int32_t *)(uintptr_t)bases[1];
      int32_t *in = scratch + at[0] / 4, *out = scratch + at[1] / 4, *kept = scratch + at[2] / 4;
      for (int i = 0; i < 4; i++) {
        if (at[3]) out[i] = scratch[at[3] / 4 + i] += in[i] + 100 * kept[i];
        else kept[i] = in[i], out[i] = in[i] + weights[i];
      }
      return -driver->failing;
    }

    M_ALIGNED static unsigned char state[M_STATE_BYTES];
    int main(void) {
      m_reset(state);
      for (int run = 0; run < 2; run++) {
        memset(arena, 0x5A, sizeof arena);
        for (int i = 0; i < 4; i++) m_input0(arena)[i] = i + 1;
        assert(m_run(arena, state) == M_OK);
        for (int i = 0; i < 4; i++) printf("%d ", (int)m_output0(arena)[i]);
      }
      npu.failing = 1;
      assert(m_run(arena, state) == M_NPU_FAILED && !npu.reserved);
      assert(m_run(arena + 8, state) == M_BAD_POINTER);
    }"""


def test_command_streams_go_to_the_driver(tmp_path):
    roundel.Model(_vela_model()).save(tmp_path / "m.tflite")
    report = roundel.export(tmp_path / "m.tflite", tmp_path)
    assert [port["offset"] for port in (*report["inputs"], *report["outputs"])] == [16, 16]
    assert _output_of(tmp_path, _DRIVER_DOUBLE) == "89 178 267 356 178 356 534 712 "


def test_what_cannot_be_done_with_a_vela_model_says_why(tmp_path):
    model = roundel.Model(_vela_model())
    with pytest.raises(roundel.UnsupportedError, match="only an Ethos-U NPU can run"):
        roundel.Session(model)
    with pytest.raises(roundel.UnsupportedError, match="cannot compute an Ethos-U command stream"):
        roundel.export(model, tmp_path, verify=True)
    with pytest.raises(roundel.OptionError, match="Vela's memory plan takes 80"):
        roundel.export(model, tmp_path, ram=64)
    with pytest.raises(roundel.UnsupportedError, match="rely on its memory plan"):
        with_input_shapes(_vela_model(), [[8]])
    with pytest.raises(roundel.UnsupportedError, match="format COP2"):
        roundel.export(roundel.Model(_vela_model(b"COP2")), tmp_path)
    with pytest.raises(roundel.ModelError, match="no OfflineMemoryAllocation metadata"):
        roundel.export(roundel.Model(replace(_vela_model(), metadata=())), tmp_path)
