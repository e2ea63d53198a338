import pytest

from tests.real import rackbank
from tests.scheduling.archive import serving


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared") / "dev"
    rackbank("dev", "up", "--cluster", folder)
    yield folder
    rackbank("dev", "down", "--cluster", folder)


@pytest.fixture
def shared_cluster(shared_folder, monkeypatch, private_environment):
    monkeypatch.setenv("RACKBANK_CLUSTER", str(shared_folder))


@pytest.fixture
def archive(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving() as archive:
        yield archive
