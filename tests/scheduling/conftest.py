import pytest

from tests.scheduling.web_server import serving


@pytest.fixture
def web_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as server:
        yield server
