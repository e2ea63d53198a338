"""The public Python API of rackbank. The command line, in `cli/`, is built on it.

    from rackbank.clients import Cluster, Locations

    for each in Cluster().shares()["classes"]:
        print(each["name"], each["usage"], each["target"])
    print(Locations().get_metric("n1", "n2"))

Only the names in `__all__` and `rackbank.clients.dask.RackbankCluster` are public. They are
documented in docs/python-api.md.
"""

import importlib
from typing import TYPE_CHECKING

from rackbank.common.errors import BadInput, Failure, RackbankError

__all__ = [
    "AsyncLocations",
    "BadInput",
    "Block",
    "Cluster",
    "Failure",
    "Framework",
    "Host",
    "Jobs",
    "Lease",
    "Locations",
    "Matrix",
    "Metric",
    "Move",
    "Offer",
    "Output",
    "RackbankError",
    "Request",
    "Result",
    "Storage",
    "Task",
    "Topology",
    "VirtualMachines",
    "check_policy",
    "import_policy",
    "open_storage",
    "read_topology",
]

if TYPE_CHECKING:
    from rackbank.agents.locations.service import Locations, open_storage, read_topology
    from rackbank.clients.async_locations import AsyncLocations
    from rackbank.clients.cluster import Cluster, check_policy, import_policy
    from rackbank.clients.work.jobs import Jobs, Output, Result
    from rackbank.clients.work.leases import Lease, Task
    from rackbank.clients.work.masters import Framework, Offer, Request
    from rackbank.clients.work.vms import VirtualMachines
    from rackbank.topology.blocks import Block, Storage
    from rackbank.topology.changes import Move
    from rackbank.topology.distances import Matrix, Metric
    from rackbank.topology.layout import Host, Topology
else:
    # Each name's module is imported on first use, so that `status` and `exec` start quickly.
    _NAMES_BY_MODULE = {
        "rackbank.agents.locations.service": ["Locations", "open_storage", "read_topology"],
        "rackbank.clients.async_locations": ["AsyncLocations"],
        "rackbank.clients.cluster": ["Cluster", "check_policy", "import_policy"],
        "rackbank.clients.work.jobs": ["Jobs", "Output", "Result"],
        "rackbank.clients.work.leases": ["Lease", "Task"],
        "rackbank.clients.work.masters": ["Framework", "Offer", "Request"],
        "rackbank.clients.work.vms": ["VirtualMachines"],
        "rackbank.topology.blocks": ["Block", "Storage"],
        "rackbank.topology.changes": ["Move"],
        "rackbank.topology.distances": ["Matrix", "Metric"],
        "rackbank.topology.layout": ["Host", "Topology"],
    }

    def __getattr__(name):
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
