import pytest

from rackbank.clients import VirtualMachines
from tests.vms.guests import write_counter


@pytest.fixture
def disk(tmp_path):
    return write_counter(tmp_path / "odd name, with a comma.raw")


@pytest.fixture
def vms(shared_cluster):
    yield (vms := VirtualMachines())
    if left := [each["id"] for each in vms.all()]:
        vms.destroy(left)
