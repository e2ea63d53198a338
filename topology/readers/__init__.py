"""Reads the files in which operators describe their racks, detecting the format from the content.

Each format has a module here, which adds the hosts that it finds to a `TopologyBuilder`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from rackbank.common.errors import BadInput
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.common.structured import load_documents
from rackbank.common.text import HEAD_CHARS, blank_lines_before, detect_format, read_text
from rackbank.topology.layout import Topology
from rackbank.topology.readers import dfsadmin, kubectl, kubernetes, slurm, tables
from rackbank.topology.readers.builder import TopologyBuilder

FILE_BYTES_MAX = 256 * 1024 * 1024
"""Kubernetes prints about 20K for a node, and allows 5,000 nodes."""

_SLURM = re.compile(
    r'^[ \t"]*(?:(?:switch|block|ring)name[ \t]*=|include[ \t]+\S*[./]\S*[ \t]*$)', re.I | re.M
)
_XML = re.compile(r"^[ \t]*<(?:\?xml|!--|!DOCTYPE|topology|node)", re.I | re.M)
_JSON = re.compile(r'^[ \t]*(?:\[\s*+)?\{\s*+["}]|\A\s*+\[\s*+\]', re.M)
_SLURM_KEYS = "topology|cluster_default|tree|block|flat"
_YAML = re.compile(rf"(?im)^(?:[ \t]*-\s+(?:{_SLURM_KEYS})|(?:- +)?apiVersion|items):(?:\s|$)")
_PASTED = re.compile(r"^```.*|\x1b\[[0-9;]*+[mK]", re.M)
"""Code fences and a terminal's colours."""
_FSCK = re.compile(r"^[ \t]*+[0-9]++\. ++\S*blk_\S++.* len=[0-9]", re.M)


@infrequent_gc()
def read_topology(file: Path, labels: Sequence[str] = (), select: str | None = None) -> Topology:
    """Reads a topology file of any supported format.

    `labels` are the Kubernetes labels to build locations from, the widest first. `select` names one
    of the topologies in a topology.yaml.
    """
    text, builder = read_text(file, FILE_BYTES_MAX), TopologyBuilder(str(file))
    text = _PASTED.sub("", text) if "```" in text or "\x1b" in text else text
    head = text[:HEAD_CHARS]
    detected, start = detect_format(head, (_XML, _JSON, _YAML))
    text = blank_lines_before(text, start)
    if detected is _XML:
        tables.read_cloudera_map(text, builder)
    elif detected:
        documents = load_documents(text, builder, is_json=detected is _JSON)
        if slurm.is_topology_yaml(documents):
            slurm.read_topology_yaml(documents, builder, select)
        else:
            kubernetes.read_node_list(documents, builder, labels)
    elif _SLURM.search(head):
        slurm.read_topology_conf(text, file, builder)
    elif dfsadmin.REPORT.search(head):
        dfsadmin.read_report(text, builder)
    elif dfsadmin.PRINTED.search(head):
        dfsadmin.read_printed_topology(text, builder)
    elif _FSCK.search(head):
        remedy = "give what `hdfs dfsadmin -printTopology` prints"
        raise BadInput(f"{file}: fsck names only the nodes that hold its blocks; {remedy}")
    elif kubectl.is_printed(head):
        kubectl.read_printed(text, builder, labels)
    else:
        tables.read_host_table(text, builder)
    topology = builder.build()
    if not topology.hosts:
        cause = f"{topology.warnings[0]}, and no line" if topology.warnings else f"{file}: nothing"
        raise BadInput(
            f"{cause} gives a host's location; give a Slurm topology, a Hadoop rack table, "
            "a Kubernetes node list, or a table of hosts and locations"
        )
    return topology
