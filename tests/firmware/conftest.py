import pytest

import roundel
from tests.support.firmware import dense


@pytest.fixture
def dense_cli(cli):
    """`cli` with one dense layer for its model, which exports in a tenth of the time."""
    roundel.Model(dense().model).save("model.tflite")
    return cli
