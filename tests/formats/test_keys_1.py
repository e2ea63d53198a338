"""Every tag and key that format 1 has on the wire or on disk is still written and read.

A failure here means that a class or a field was renamed: give it `serialized_as`.
"""

import pytest
from pydantic import TypeAdapter

from rackbank.agents.adoption.settings import _OriginalsFile
from rackbank.agents.cluster_folder import EarlierPolicies
from rackbank.agents.daemon import local_requests
from rackbank.agents.dev.plan import DevPlan
from rackbank.agents.jobs.leases import LeaseCgroups
from rackbank.agents.network.faults import FaultsFile
from rackbank.agents.state_folder import MemberRecord
from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.wire import codec
from rackbank.hierarchy.wire.requests import EventList
from rackbank.scheduling import links
from rackbank.scheduling.jobs.messages import JobRecord
from rackbank.scheduling.local_requests import USER_REQUESTS
from rackbank.scheduling.staging.cache import CachedFile
from rackbank.scheduling.vms.messages import StoredVm
from rackbank.topology.inventory import Inventory
from tests.formats.frozen import frozen

CODECS = {
    "tree datagrams": codec.DATAGRAMS,
    "tree requests": codec.REQUESTS,
    "tree replies": codec.REPLIES,
    "tree local requests": local_requests._REQUESTS,
    "scheduler messages": links.LINK_MESSAGES,
    "scheduler requests": links.PEER_REQUESTS,
    "scheduler replies": links.PEER_REPLIES,
    "scheduler local requests": USER_REQUESTS,
}
FILES = {
    "member": MemberRecord,
    "document": Document,
    "earlier policies": EarlierPolicies,
    "job": JobRecord,
    "vm": StoredVm,
    "lease": LeaseCgroups,
    "cached copy": CachedFile,
    "dev cluster": DevPlan,
    "dev faults": FaultsFile,
    "original settings": _OriginalsFile,
    "inventory": Inventory,
    "events": EventList,
}


def keys(kind):
    """The keys of a class and of the classes nested in it, such as `claim.card.name`."""
    schema = TypeAdapter(kind).json_schema()

    def walk(node, prefix):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for key, each in node.get("properties", {}).items():
            yield prefix + key
            yield from walk(each, f"{prefix}{key}.")
        nested = [*node.get("anyOf", ()), *node.get("prefixItems", ()), node.get("items")]
        nested += [*node.get("patternProperties", {}).values(), node.get("additionalProperties")]
        for each in nested:
            if isinstance(each, dict):
                yield from walk(each, prefix)

    return set(walk(schema, ""))


def released_in(section):
    """Each file has only the keys that the ones before it lack."""
    files = "keys-1.json", "keys-0.6.json"
    return [
        pytest.param(*each, id=f"{f} {each[0]}")
        for f in files
        for each in frozen(f)[section].items()
    ]


@pytest.mark.parametrize(("name", "tags"), released_in("messages"))
def test_messages_have_their_released_tags_and_keys(name, tags):
    for tag, released in tags.items():
        assert keys(CODECS[name].kinds[tag]) >= set(released.split()), tag


@pytest.mark.parametrize(("name", "released"), released_in("files"))
def test_files_have_their_released_keys(name, released):
    assert keys(FILES[name]) >= set(released.split())
