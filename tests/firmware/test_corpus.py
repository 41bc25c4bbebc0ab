"""Exports of the corpus and of every family of kernels. ROUNDEL_EXPORTS=all runs them all."""

import re
from functools import cache

import pytest

from roundel.errors import UnsupportedError, VerificationError
from roundel.firmware.code import generate, target_named
from roundel.firmware.text import name_from
from roundel.firmware.verify.compare import verify
from roundel.firmware.verify.protocol import VerificationJob
from roundel.formats.source import ModelFile
from tests.support.cases import FAMILIES, examples
from tests.support.firmware import rig_for, whole_matrix
from tests.support.models.networks import networks
from tests.support.sketch import F32, I8
from tests.support.stored_outputs import stored_sets

ON_DESKTOP = [("portable", "cc", "-O1"), ("portable", "clang", "-O1")]
WAYS = [
    *ON_DESKTOP,
    ("host", "cc", "-O0"),
    ("cortex-m0", "gcc", "-Os"),
    ("cortex-m4", "zig", "-O2"),
    ("cortex-m4", "gcc", "-O3"),
    ("cortex-m55", "zig", "-O2"),
    ("cortex-m55", "gcc", "-O2"),
    ("rv32imc", "zig", "-O2"),
]
_BATCH = 24
_MODELS = 42


def stored_job(path, target):
    code = generate(ModelFile(path).model, target_named(target), name_from(path.stem))
    inputs = stored_sets(path)[0][0]
    fits = [slot.shape for slot in code.plan.inputs] == [array.shape for array in inputs]
    return VerificationJob(code, [inputs] if fits else code.random_samples())


def problems(jobs, way):
    """Returns the failures by name. A batch that does not build or run is bisected."""
    try:
        results = verify(rig_for(*way), jobs)
    except VerificationError as error:
        if len(jobs) == 1:
            return {jobs[0].code.plan.name: f"{error}\n{error.__notes__[0][:1000]}"}
        return problems(jobs[: len(jobs) // 2], way) | problems(jobs[len(jobs) // 2 :], way)
    return {
        job.code.plan.name: result.difference or f"nothing was compared: {result.refusal}"
        for job, result in zip(jobs, results, strict=True)
        if not (result.exact and result.compared)
    }


def assert_all_exact(jobs, way):
    found = {}
    for first in range(0, len(jobs), _BATCH):
        found |= problems(jobs[first : first + _BATCH], way)
    assert not found, "\n".join(f"{name}: {text}" for name, text in found.items())


def kernel_cases(corpus):
    paths = sorted(p for p in (corpus / "kernels").iterdir() if p.suffix in (".circle", ".tflite"))
    assert len(paths) == 215
    return paths


def test_some_kernel_cases(corpus):
    names = "fill|gather_nd|while|gru|transpose_conv2"
    chosen = {
        re.search(names, p.stem)[0]: p for p in kernel_cases(corpus) if re.search(names, p.stem)
    }
    assert len(chosen) >= 4
    jobs = [stored_job(path, "portable") for path in chosen.values()]
    assert_all_exact(jobs, ("portable", "cc", "-O0"))


@whole_matrix
@pytest.mark.parametrize("way", WAYS, ids="-".join)
def test_every_kernel_case(corpus, way):
    assert_all_exact([stored_job(path, way[0]) for path in kernel_cases(corpus)], way)


@cache
def family_cases():
    strategies = FAMILIES | {f"network-{dtype}": networks(dtype) for dtype in (F32, I8)}
    drawn = {name: examples(strategy, 3, 6) for name, strategy in strategies.items()}
    return {f"{name}-{n}": case for name, cases in drawn.items() for n, case in enumerate(cases)}


@whole_matrix
@pytest.mark.parametrize("way", WAYS, ids="-".join)
def test_every_family(way):
    jobs, refused = [], []
    for name, (model, inputs) in family_cases().items():
        try:
            code = generate(model, target_named(way[0]), name_from(name))
        except UnsupportedError:
            refused.append(name)
            continue
        if [slot.shape for slot in code.plan.inputs] == [array.shape for array in inputs]:
            jobs.append(VerificationJob(code, [inputs] * 2))
    assert len(jobs) > 0.8 * len(family_cases()), refused
    assert_all_exact(jobs, way)


def models(corpus):
    paths = [*(corpus / "models").glob("*.tflite"), *(corpus / "exported").glob("*.circle")]
    assert len(paths) == _MODELS
    return sorted(paths, key=lambda path: path.stat().st_size)


@whole_matrix
@pytest.mark.parametrize("number", range(_MODELS))
def test_every_model_under_the_sanitizers(corpus, number):
    job = stored_job(models(corpus)[number], "portable")
    for way in ON_DESKTOP:
        assert_all_exact([job], way)


@whole_matrix
@pytest.mark.parametrize("way", WAYS[len(ON_DESKTOP) :], ids="-".join)
def test_every_small_model_on_the_other_targets(corpus, way):
    paths = [p for p in sorted((corpus / "models").glob("*.tflite")) if p.stat().st_size < 530_000]
    # Its floats would take minutes in software.
    paths = [p for p in paths if "selfie" not in p.stem]
    assert_all_exact([stored_job(path, way[0]) for path in paths], way)
