import functools
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.dev.loads import DevLoads
from rackbank.clients import Failure
from tests.real import rackbank

# Container images often turn cached bytecode off. Each command would then compile the package
# again, and an agent would stall to compile each module that it imports on first use.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("thorough", deadline=None, max_examples=3000)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
if hypothesis.settings().derandomize:
    # Hypothesis also draws constants from whichever of our modules are loaded. The examples would
    # then depend on which tests ran before, and no setting turns that off.
    providers._get_local_constants = providers.Constants


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting makes a million objects that stay, and each pass over them takes half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # Simulations make many objects, and few cycles.
        gc.enable()


@functools.cache
def why_no_cgroups():
    try:
        own = find_cgroup()
    except Failure as error:
        return str(error)
    if os.geteuid() or not all(os.access(folder, os.W_OK) for folder in own.folders):
        return f"{own.cpu} can't be written, or this isn't root"
    has_systemd = os.access("/run/systemd/system", os.F_OK)
    if not (has_systemd or (own.has_cpu_controller() and own.may_hold_processes_and_children())):
        return f"{own.cpu} can't pass the cpu controller down"
    return None


def pytest_runtest_setup(item):
    do_without = pytest.fail if os.environ.get("CI") else pytest.skip
    if item.get_closest_marker("cgroups") and (reason := why_no_cgroups()):
        do_without(f"needs real cgroups: {reason}")
    if item.get_closest_marker("namespaces") and not all(map(shutil.which, ["ip", "nft"])):
        do_without("needs iproute2 and nftables")
    for marker in item.iter_markers("needs"):
        if not shutil.which(marker.args[0]):
            do_without(f"needs {marker.args[0]} on PATH")


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    """No test finds, or leaves, a cluster of the user's own."""
    monkeypatch.delenv("RACKBANK_CLUSTER", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))


@pytest.fixture
def up(tmp_path, monkeypatch):
    """Starts a dev cluster, which commands then find without a flag."""
    # Deeper than a socket's address can be.
    folder = tmp_path / ("deep " * 20 if Path("/proc/self/fd").exists() else "dev")
    monkeypatch.setenv("RACKBANK_CLUSTER", str(folder))
    loads = DevLoads(folder)

    def up(*flags, **options):
        return rackbank("dev", "up", *flags, **options), loads

    yield up
    loads.stop()
    rackbank("dev", "down")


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
def public_folder():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    rackbank("dev", "down", "--cluster", folder / "dev")
    shutil.rmtree(folder)
