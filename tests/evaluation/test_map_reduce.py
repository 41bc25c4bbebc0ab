"""Jobs over chunks of samples, on each kind of executor."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from roundel.data import Dataset, Sample
from roundel.errors import InputError, OptionError
from roundel.evaluation.comparison import compare
from roundel.evaluation.map_reduce import CHUNKS_IN_FLIGHT, map_chunks, map_merge
from roundel.ir import DType
from roundel.ops.core.builder import GraphBuilder
from tests.support.executors import executor  # noqa: F401


def numbered(count):
    return Dataset(lambda: (Sample(str(n), ()) for n in range(count)), count)


def names(samples):
    return [sample.name for sample in samples]


def look_up(table):
    builder = GraphBuilder()
    rows = builder.add("GATHER", table, builder.input(DType.INT32, [1, 2]))
    return builder.model(builder.add("TANH", rows))


def test_a_comparison_does_not_depend_on_the_executor(executor, rng):  # noqa: F811
    table = rng.normal(size=(9, 4)).astype(np.float32)
    models, ids = (look_up(table), look_up(table.round(1))), rng.integers(0, 9, (70, 2))
    inline = compare(*models, ids).to_json()
    assert 20 < inline["outputs"][0]["sqnr"] < 40
    assert compare(*models, iter(ids), executor=executor).to_json() == inline

    ids[[40, 60], 1] = 9
    with pytest.raises(InputError, match=r"^the first model: the data, sample 40: .*GATHER.* 9"):
        compare(*models, ids, executor=executor)


def test_results_come_in_order_with_their_progress():
    shares = []
    with ThreadPoolExecutor(3) as pool:
        merged = map_merge(names, operator.add, numbered(100), pool, shares.append, chunk_size=2)
    assert merged == list(map(str, range(100)))
    assert shares == pytest.approx(np.arange(2, 101, 2) / 100)


def test_few_chunks_are_in_flight():
    read = []
    endless = Dataset(lambda: (read.append(n) or Sample(str(n), ()) for n in range(10**9)))
    with ThreadPoolExecutor(2) as pool:
        results = map_chunks(names, endless, pool, chunk_size=1)
        assert [next(results) for _ in range(3)] == [["0"], ["1"], ["2"]]
        results.close()
    assert len(read) == CHUNKS_IN_FLIGHT + 2


@pytest.mark.parametrize("executor", ["processes"], indirect=True)
def test_a_job_is_not_sent_with_every_chunk(executor, monkeypatch):  # noqa: F811
    sent, submit = [], executor.submit

    def watched(work, task):
        sent.append(task.pickled_job is not None)
        return submit(work, task)

    monkeypatch.setattr(executor, "submit", watched)
    assert map_merge(len, operator.add, numbered(200), executor, chunk_size=1) == 200
    assert 1 <= sum(sent) <= CHUNKS_IN_FLIGHT


def test_executors_that_cannot_serve():
    with pytest.raises(OptionError, match=r"expected a concurrent\.futures\.Executor, but got 4"):
        map_merge(len, operator.add, numbered(1), 4)
    with ThreadPoolExecutor(1) as pool:
        pass
    with pytest.raises(OptionError, match="the executor takes no work"):
        map_merge(len, operator.add, numbered(1), pool)
