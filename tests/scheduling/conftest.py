import pytest

from tests.scheduling.archive import serving


@pytest.fixture
def archive(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as archive:
        yield archive
