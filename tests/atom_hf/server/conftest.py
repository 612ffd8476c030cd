import pytest

from tests.atom_hf.server.support import running


@pytest.fixture(scope="module")
def server(tiny):
    with running(tiny) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client
