import pytest

from roundel.deploy.platforms import PLATFORMS
from roundel.deploy.sdk import write_sdk
from tests.support.web import node


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web") / "roundel"
    write_sdk(folder, PLATFORMS["wasm32"])
    return folder


@pytest.fixture(scope="package")
def js(sdk):
    with node(sdk) as engine:
        yield engine
