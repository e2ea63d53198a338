"""Real agents whose manager's link is slowed by the kernel's token bucket filter."""

import contextlib
import subprocess

import pytest

from tests.failures.namespaces import Namespaces
from tests.real import COMMAND, eventually

pytestmark = [pytest.mark.namespaces, pytest.mark.cgroups]
LOCATIONS = {f"n{node:02}": "/" for node in range(1, 17)}


def test_a_manager_behind_a_rate_limit_slows_its_children_until_the_limit_ends(tmp_path):
    with contextlib.ExitStack() as cleanup:
        rig = Namespaces(tmp_path, LOCATIONS, cleanup)
        rig.start(*LOCATIONS)
        seats = rig.steady_seats()
        manager = seats["/"][0]

        def slowed():
            return rig.ask(manager, "GetStatus")["managers"][0].get("slowed")

        def warnings():
            status = [*COMMAND, "status", f"--cluster={rig.folder.path}"]
            return subprocess.run(status, capture_output=True, text=True).stderr

        rig.limit_rate(manager, 50_000)
        assert eventually(slowed)["bits_per_s"] == pytest.approx(50_000, rel=0.3)
        eventually(lambda: "has slowed the reports" in warnings())
        assert rig.steady_seats() == seats
        rig.limit_rate(manager, 1e9)
        eventually(lambda: not slowed())
        assert rig.steady_seats() == seats
