"""The documented Python API, which users' programs rely on from one release to the next.

stable_interface.txt has one line for each name, with its parameters if it is callable. Add a line
when a name is documented. Changing or removing a line breaks users' programs.
"""

import inspect
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from rackbank import clients
from rackbank.clients.dask import RackbankCluster

LINES = Path(__file__).with_name("stable_interface.txt").read_text().splitlines()


def find(name):
    return RackbankCluster if name == "RackbankCluster" else getattr(clients, name)


def parameters_of(function):
    """The signature as text, without `self` and without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace(repr(sys.executable), "sys.executable")


def attributes_of(cls):
    """Includes those that only a constructor sets, since most objects need a running cluster."""
    constructors = (base.__init__ for base in cls.__mro__ if inspect.isfunction(base.__init__))
    assigned = (name for each in constructors for name in each.__code__.co_names)
    return {*dir(cls), *inspect.get_annotations(cls), *assigned}


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_a_documented_name_keeps_its_parameters(line):
    path, bracket, parameters = line.partition("(")
    name, _, member = path.partition(".")
    found = find(name)
    if member:
        assert member in attributes_of(found)
    if bracket:
        assert parameters_of(getattr(found, member) if member else found) == f"({parameters}"


def test_every_exported_name_is_pinned():
    pinned = {line.partition("(")[0].partition(".")[0] for line in LINES}
    assert pinned == {*clients.__all__, "RackbankCluster"}


def test_documented_base_classes():
    assert issubclass(clients.BadInput, clients.RackbankError)
    assert issubclass(clients.Failure, clients.RackbankError)
    assert issubclass(clients.Task, Future)


def test_a_users_own_metric_and_storage_are_accepted(tmp_path):
    class NameLength:
        more_is_nearer = True

        def measure(self, sources, targets):
            return [[float(len(source.name)) for _ in targets] for source in sources]

    class OneBlock:
        def get_block_info(self, file, byte_range=None):
            return [clients.Block(file, 0, 10, "replicated", ("a",))]

    (tmp_path / "racks.csv").write_text("host,rack\na,/r1\nbb,/r2\n")
    locations = clients.Locations(topology=clients.read_topology(tmp_path / "racks.csv"))
    assert locations.nearest(["a", "bb"], to="a", metric=NameLength()) == [("bb", 2), ("a", 1)]
    assert locations.get_all_metrics()["a", "bb"] == 3
    assert locations.get_block_info("/f", storage=OneBlock())[0].nodes == ("a",)
