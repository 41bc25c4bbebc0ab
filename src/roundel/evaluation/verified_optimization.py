"""Optimizes a model, reports what changed and can bisect for a rewrite that changed a result."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roundel.analysis.bench import random_inputs
from roundel.errors import InputError, RoundelError, VerificationError
from roundel.evaluation.rewrite_record import RewriteRecord
from roundel.ir import Array, Model
from roundel.passes.engine.driver import Log
from roundel.passes.pipeline import choose, prepare, rewrite_model
from roundel.runtime.input_shapes import with_default_sizes, with_given_shapes
from roundel.runtime.session import Session

#: The allowed error, relative to an output's largest magnitude. Integers must be equal.
TOLERANCE = 1e-4
#: For each random sample, the size of dynamic axes other than the batch. A size of 1 would hide
#: faults in broadcasting and layout, and many image models need a multiple of 32.
_DYNAMIC_SIZES = (32, 7, 64)


class Optimization(NamedTuple):
    model: Model
    #: How many rewrites each pass made.
    passes: dict[str, int]
    #: For each kind of operator whose count changed: before and after.
    operators: dict[str, tuple[int, int]]
    #: The pass, the node and the reason.
    declined: list[tuple[str, str, str]]


def count_operators(model: Model) -> Counter[str]:
    return Counter(node.kind for node in model.all_nodes)


def optimize(
    model: Model,
    passes: Iterable[str] | None = None,
    *,
    verify: bool = False,
    samples: Iterable[Sequence[Array]] = (),
    explain: bool = False,
) -> Optimization:
    """Runs the passes. With `verify`, the reference compares both models on the samples.

    Without samples it uses random inputs. Passes that change the interface run first, and their
    result is the baseline.
    """
    rewrites, first = choose(passes), Log()
    prepared = prepare(model, rewrites, first)
    record = RewriteRecord.of(model)
    # Factors are recorded by name and last axis, so they do not hold for a rearranged copy.
    added = {*record.intermediates, *record.steps}
    log = Log(declined={} if explain else None, intermediates=added, rescaled=dict(record.rescaled))
    result = rewrite_model(prepared, rewrites, log)
    intermediates = record.intermediates | added.difference(record.steps)
    result = replace(record, intermediates=intermediates, rescaled=log.rescaled).stored_in(result)
    if verify:
        verifier = _Verifier(prepared, list(samples))
        if verifier.difference(result):

            def is_wrong(limit: int) -> bool:
                return bool(
                    verifier.difference(rewrite_model(prepared, rewrites, Log(limit=limit)))
                )

            last = bisect_left(range(len(log.applied)), True, lo=1, key=is_wrong)
            found = verifier.difference(rewrite_model(prepared, rewrites, Log(limit=last)))
            raise VerificationError(f"pass {log.applied[last - 1]} changes the result: {found}")
    before, after = count_operators(model), count_operators(result)
    return Optimization(
        result,
        dict(Counter(first.applied + log.applied).most_common()),
        {
            kind: (before[kind], after[kind])
            for kind in before | after
            if before[kind] != after[kind]
        },
        [(name, node, reason) for (name, node), reason in (log.declined or {}).items()],
    )


def _random_samples(model: Model, signature: str | None) -> list[Sequence[Array]]:
    """Returns random samples on which the model runs and does not give only NaN."""
    session = Session(model, engine="reference", signature=signature)
    samples: list[Sequence[Array]] = []
    for seed, size in enumerate(_DYNAMIC_SIZES):
        ports = with_default_sizes(session.inputs)
        shapes = [[dim if isinstance(dim, int) else size for dim in port.shape] for port in ports]
        with suppress(RoundelError):
            sample = random_inputs(with_given_shapes(ports, shapes), seed, varied=seed > 0)
            results = session.run(*sample)
            # Results that are all NaN would agree with anything.
            if not results or not all(
                a.dtype.kind == "f" and a.size and np.isnan(a).all() for a in results
            ):
                samples.append(sample)
    if not samples:
        raise InputError(
            "the model gives no numbers on random inputs", remedy="verify it on your own"
        )
    return samples


class _Verifier:
    """Compares every signature on random inputs, or the first graph on the given ones."""

    def __init__(self, model: Model, samples: list[Sequence[Array]]) -> None:
        keys = [] if samples else [s.key for s in model.signatures if s.graph]
        self.samples: dict[str | None, list[Sequence[Array]]] = {}
        for key in (None, *keys):
            self.samples[key] = samples or _random_samples(model, key)
        self.expected = self._outputs(model)

    def _outputs(self, model: Model) -> list[tuple[str, Array]]:
        outputs: list[tuple[str, Array]] = []
        for key, samples in self.samples.items():
            session = Session(model, engine="reference", signature=key)
            for sample in samples:
                outputs += zip((p.name for p in session.outputs), session.run(*sample), strict=True)
        return outputs

    def difference(self, model: Model) -> str:
        """Describes the first difference from the expected outputs, or returns ""."""
        try:
            outputs = self._outputs(model)
        except RoundelError as error:
            return str(error)
        for (name, old), (_, new) in zip(self.expected, outputs, strict=True):
            if old.shape != new.shape:
                return f"output {name!r} goes from the shape {list(old.shape)} to {list(new.shape)}"
            if old.dtype.kind in "fc":
                tolerance = TOLERANCE * float(np.abs(old[np.isfinite(old)]).max(initial=0))
                wrong = ~np.isclose(new, old, rtol=0, atol=tolerance, equal_nan=True)
            else:
                wrong = np.asarray(new != old)
            if wrong.any():
                return (
                    f"output {name!r} differs in {wrong.sum():,} of {old.size:,} elements, "
                    f"the first going from {old[wrong][0]!s} to {new[wrong][0]!s}"
                )
        return ""
