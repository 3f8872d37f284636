import pytest

from baton import Client
from tests.support.processes import running


@pytest.fixture(scope="session")
def stack(endless):
    with running("serve", endless, "--dtype", "float32", "--log-level", "debug") as served:
        yield served


@pytest.fixture
def client(stack):
    with Client(stack.address) as connected:
        yield connected
