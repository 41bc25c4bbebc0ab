"""Real models, against their stored outputs and against tflite-micro."""

import warnings
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import settings

import roundel
from fuzz.readers.using import run_model
from roundel.compiler.pipeline import without_kernels
from roundel.formats.source import ModelFile
from roundel.ir import Graph, Model
from roundel.ops.core.linking import link
from roundel.runtime.session import Session
from tests.support.engines import (
    FLOAT_TOLERANCE,
    HOST_TARGETS,
    assert_agree,
    interpret,
    litert_reference,
    tflite_micro,
)
from tests.support.models.onnx_models import run_litert
from tests.support.standalone import run_as_c, run_on_emulated_arm
from tests.support.stored_outputs import HYBRID_TOLERANCE, is_hybrid, stored_sets
from tests.support.tools import package

INT8_MODELS = [
    "ad01_int8",
    "kws_int8",
    "resnet8_int8",
    "resnet_large_int8",
    "vww_int8",
    "person_detect_int8",
    "streaming_wakeword_int8",
    "mobilenet_v2_int8",
    "hello_world_int8",
]
OTHER_MODELS = """
    ad01_float ad01_hybrid ad01_int8_float_io audio_preprocessor_int8 deeplabv3_uint8 dtln_int8
    face_detection_sparse face_landmark_fp16 hand_landmark_fp16 hello_world_float
    iris_landmark_float keyword_scrambled kws_hybrid mnist_lstm_float mnist_lstm_int8
    mnist_lstm_uint8_io mobilenet_v1_025_128_uint8 mobilenet_v1_025_224_float movie_review_float
    resnet8_float resnet_large_float selfie_segmentation_fp16 ssd_mobilenet_v1_uint8 vww_float
""".split()  # noqa: SIM905
#: They have float stages, and LiteRT's FULLY_CONNECTED rounds once, so differences compound.
JUDGED_BY_LAYER = ["movenet_lightning_int8", "yamnet_int8"]


def random_like(inputs, rng):
    return [rng.integers(-128, 128, array.shape, np.int8) for array in inputs]


def assert_stored_outputs(path, steps=0, targets=("host",)):
    """In both engines, with nothing left by the native one to the reference."""
    file = ModelFile(path)
    assert list(without_kernels(link(file.model))) == []
    tolerance = HYBRID_TOLERANCE if is_hybrid(file.model) else FLOAT_TOLERANCE
    sessions = [Session(file, target=target) for target in targets]
    for session in [*sessions, Session(file, engine="reference")]:
        # The reference is slow on large models, and treats one input like another.
        is_slow = session.engine == "reference" and file.size > 1e6 and settings().derandomize
        sets = stored_sets(path)[: 1 if is_slow else None]
        assert sets
        for inputs, outputs in sets:
            session.reset()
            what = f"{path.name} on {session.target}"
            assert_agree(session.run(*inputs), outputs, what, tolerance, steps)


def test_every_model_is_listed(corpus):
    names = sorted(path.stem for path in (corpus / "models").glob("*.tflite"))
    assert names == sorted(INT8_MODELS + OTHER_MODELS + JUDGED_BY_LAYER)


@pytest.mark.parametrize("name", INT8_MODELS + OTHER_MODELS)
def test_stored_outputs(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    # Each small model also takes one of the other targets.
    other = HOST_TARGETS[zlib.crc32(name.encode()) % len(HOST_TARGETS)]
    assert_stored_outputs(path, targets={"host", other if path.stat().st_size < 4e5 else "host"})


@pytest.mark.parametrize("name", JUDGED_BY_LAYER)
def test_each_layer_agrees_with_litert_on_litert_s_inputs(corpus, name):
    path = corpus / "models" / f"{name}.tflite"
    graph = ModelFile(path).model.main
    inputs, outputs = stored_sets(path)[0]
    computed = tuple(tensor for node in graph.nodes for tensor in node.outputs)
    theirs = litert_reference(Model((replace(graph, outputs=computed),)), inputs)
    values = dict(zip((*graph.inputs, *computed), (*inputs, *theirs), strict=True))
    twins = {tensor: replace(tensor) for tensor in values}
    nodes = tuple(replace(node.rewired(twins), outputs=node.outputs) for node in graph.nodes)
    apart = Model((Graph(tuple(twins.values()), computed, nodes),))
    for engine in ("native", "reference"):
        ours = dict(zip(computed, Session(apart, engine=engine).run(*values.values()), strict=True))
        for node in graph.nodes:
            got, expected = ([side[t] for t in node.outputs] for side in (ours, values))
            assert_agree(got, expected, str(node), steps=int(node.op == "FULLY_CONNECTED"))
    whole = Session(ModelFile(path)).run(*inputs)
    assert [(a.shape, a.dtype) for a in whole] == [(a.shape, a.dtype) for a in outputs]


@pytest.mark.parametrize("name", INT8_MODELS)
def test_every_tensor_equals_tflite_micro(corpus, name, rng):
    """Each tensor is made an output. That undoes fusion, so the logits are also seen alone."""
    path = corpus / "models" / f"{name}.tflite"
    graph = ModelFile(path).model.main
    computed = tuple(node.outputs[0] for node in graph.nodes)
    everything = Model((replace(graph, outputs=computed),))
    last = graph.nodes[-1].inputs[0] if graph.nodes[-1].op == "SOFTMAX" else computed[-1]
    halfway = computed[len(computed) // 2]
    micro = tflite_micro(everything)
    sessions = [Session(everything), Session(everything, engine="reference")]
    fused = Session(Model((replace(graph, outputs=(halfway, last)),)))
    stored = [inputs for inputs, _ in stored_sets(path)]
    for inputs in [stored[0], random_like(stored[0], rng)]:
        expected = micro(inputs)
        for session in sessions:
            assert_agree(session.run(*inputs), expected, session.engine)
        assert_agree(fused.run(*inputs), [expected[computed.index(t)] for t in (halfway, last)])


@pytest.mark.parametrize("name", INT8_MODELS)
def test_random_inputs_equal_tflite_micro_on_the_original_file(corpus, name, rng):
    path = corpus / "models" / f"{name}.tflite"
    micro, session = tflite_micro(path.read_bytes()), roundel.Session(path)
    for _ in range(5):
        inputs = random_like(stored_sets(path)[0][0], rng)
        assert_agree(session.run(*inputs), micro(inputs))


@pytest.mark.parametrize("target", [HOST_TARGETS[0], "portable"])
def test_kws_through_the_c_printer_is_exact(corpus, target):
    path = corpus / "models" / "kws_int8.tflite"
    graph = ModelFile(path).model.main
    model = Model((replace(graph, outputs=(*graph.outputs, graph.nodes[-1].inputs[0])),))
    inputs, outputs = stored_sets(path)[0]
    assert_agree(run_as_c(model, inputs, target), [*outputs, interpret(model, inputs)[1]])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("kws_int8", "neon"),
        ("resnet8_int8", "neon-dot"),
        ("vww_int8", "neon-i8mm"),
        ("vww_float", "neon-dot"),
    ],
)
def test_models_on_emulated_arm(corpus, name, target):
    path = corpus / "models" / f"{name}.tflite"
    inputs, outputs = stored_sets(path)[0]
    assert_agree(run_on_emulated_arm(ModelFile(path).model, inputs, target, "llvm"), outputs)


def test_a_whole_data_set_in_one_batch(corpus):
    with np.load(corpus / "data" / "kws_eval.npz") as data:
        clips, labels = data["x"].reshape(-1, 49, 10, 1), data["y"]
    (scores,) = roundel.Session(corpus / "models" / "kws_int8.tflite").run(clips)
    assert (scores.argmax(axis=1) == labels).sum() == 662


@pytest.mark.parametrize("share", range(4))
def test_kernels_give_their_authors_outputs(corpus, share):
    paths = sorted(p for p in (corpus / "kernels").iterdir() if p.suffix in (".circle", ".tflite"))
    assert len(paths) == 215
    for path in paths[share::4]:
        assert_stored_outputs(path, steps=1)


def test_exported_models(corpus):
    paths = sorted((corpus / "exported").glob("*.circle"))
    assert len(paths) == 7
    for path in paths:
        assert_stored_outputs(path)


@pytest.mark.parametrize("name", ["if_dynamic", "two_tflites"])
def test_packages(corpus, name):
    assert_stored_outputs(corpus / "packages" / name)


def test_invalid_files_run_or_are_refused(corpus):
    paths, refused = sorted((corpus / "kernels" / "invalid").glob("*.circle")), set()
    for path, engine in product(paths, ("reference", "native")):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                run_model(ModelFile(path), engine)
        except roundel.RoundelError:
            refused.add(path)
    assert len(paths) == 111
    assert len(refused) > 50


def test_every_model_survives_conversion_to_circle_and_back(corpus, tmp_path):
    schema = package("ai_edge_litert.schema_py_generated")
    # LiteRT refuses the originals: one has wrong quantization axes, one has custom operators.
    mended, refused = "person_detect_int8", {"person_detect_int8", "audio_preprocessor_int8"}

    def plain(item):
        if isinstance(item, np.ndarray):
            return item.tobytes() or None
        if isinstance(item, list):
            return [plain(element) for element in item] or None
        if not hasattr(item, "__dict__"):
            return item or None
        fields = {name: plain(value) for name, value in vars(item).items()}
        return {name: value for name, value in fields.items() if value is not None} or None

    def as_litert_sees(path):
        """The model's content, with buffers and operator codes in place of their numbers."""
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        for entry in [*(model.metadata or []), *(t for g in model.subgraphs for t in g.tensors)]:
            entry.buffer = model.buffers[entry.buffer]
            if -1 not in np.ravel(getattr(entry, "shapeSignature", -1)):
                entry.shapeSignature = None
            if (
                path.stem == mended
                and len(np.ravel(getattr(entry, "shape", ()))) == 1
                and entry.quantization
            ):
                entry.quantization.quantizedDimension = 0
        for node in (node for graph in model.subgraphs for node in graph.operators):
            code = model.operatorCodes[node.opcodeIndex]
            number = max(code.builtinCode, code.deprecatedBuiltinCode)
            node.opcodeIndex = [number, code.version, code.customCode]
        return plain([model.subgraphs, model.metadata, model.signatureDefs, model.description])

    for path in sorted((corpus / "models").glob("*.tflite")):
        original, saved = roundel.load(path), tmp_path / "model.tflite"
        original.save(tmp_path / "model.circle")
        roundel.load(tmp_path / "model.circle").save(saved)
        assert as_litert_sees(saved) == as_litert_sees(path), path.name
        assert ModelFile(saved).model.attachments == original._ir.attachments
        if path.stem == mended:
            inputs, outputs = stored_sets(path)[0]
            assert_agree(litert_reference(saved.read_bytes(), inputs), outputs, steps=1)
        if path.stem not in refused:
            inputs, _ = stored_sets(path)[0]
            np.testing.assert_equal(run_litert(saved, inputs), run_litert(path, inputs), path.name)


def test_other_engines_run_what_roundel_writes(corpus, tmp_path):
    path = corpus / "models" / "resnet8_float.tflite"
    inputs, outputs = stored_sets(path)[0]
    for name in ("model.circle", "model.tflite"):
        roundel.load(path).save(tmp_path / name)
    assert_agree(litert_reference((tmp_path / "model.tflite").read_bytes(), inputs), outputs)
    assert_agree(
        package("onert").infer.session(str(tmp_path / "model.circle")).infer(inputs), outputs
    )
