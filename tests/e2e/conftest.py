import json

import pytest

from baton import Client
from tests.support.processes import running


@pytest.fixture(scope="session")
def stack(endless):
    with running("serve", endless, "--dtype", "float32", "--log-level", "debug") as served:
        yield served


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The bundled model, which draws as `miniature` and writes as `text`."""
    models = {"miniature": {}, "text": {"pipeline": "hunyuan_image3_ar"}}
    (path := tmp_path_factory.mktemp("miniature") / "stack.yaml").write_text(
        json.dumps({"version": 1, "http_port": 0, "models": models})
    )
    with running("serve", "--config", path, "--dtype", "float32") as served:
        yield served


@pytest.fixture
def client(stack):
    with Client(stack.address) as connected:
        yield connected
