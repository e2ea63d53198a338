"""Reads the files in which operators describe their racks, detecting the format from the content.

Each format has a module here, which adds the hosts that it finds to a `TopologyBuilder`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from rackbank.topology.bulk import rare_collections
from rackbank.topology.layout import Topology
from rackbank.topology.readers.findings import Findings
from rackbank.topology.text.forms import HEAD_CHARS, blank_above, first_form
from rackbank.topology.text.inputs import BadInput, read_text

FILE_BYTES_MAX = 256 * 1024 * 1024
"""Kubernetes prints about 20K for a node, and allows 5,000 nodes."""

_SLURM = re.compile(
    r'^[ \t"]*(?:(?:switch|block|ring)name[ \t]*=|include[ \t]+\S*[./]\S*[ \t]*$)', re.I | re.M
)
_XML = re.compile(r"^[ \t]*<(?:\?xml|!--|!DOCTYPE|topology|node)", re.I | re.M)
_JSON = re.compile(r'^[ \t]*(?:\[\s*+)?\{\s*+["}]|\A\s*+\[\s*+\]', re.M)
_SLURM_KEYS = "topology|cluster_default|tree|block|flat"
_YAML = re.compile(
    rf"^(?:[ \t]*-\s+(?:{_SLURM_KEYS})|(?:- +)?apiVersion|items):(?:\s|$)", re.I | re.M
)
_FENCE = re.compile(r"^```.*", re.M)
_LABELS = re.compile(r"kubernetes\.io/[\w.-]+=", re.I)
_PRINTED = re.compile(r"^Rack: /.*\n[ \t]+\S", re.I | re.M)


@rare_collections()
def read_topology(file: Path, labels: Sequence[str] = (), select: str | None = None) -> Topology:
    """Reads a topology file of any supported format.

    `labels` are the Kubernetes labels to build locations from, the widest first. `select` names one
    of the topologies in a topology.yaml.
    """
    text, builder = read_text(file, FILE_BYTES_MAX), Findings(str(file))
    text = _FENCE.sub("", text) if "```" in text else text
    head = text[:HEAD_CHARS]
    detected, start = first_form(head, (_XML, _JSON, _YAML))
    text = blank_above(text, start)
    # Each reader is imported only for its own files, as an agent keeps what it has loaded.
    if detected is _XML:
        from rackbank.topology.readers import cloudera

        cloudera.read(text, builder)
    elif detected:
        from rackbank.topology.readers import kubernetes, slurm_yaml
        from rackbank.topology.text import structured

        documents = structured.load(text, builder, is_json=detected is _JSON)
        if slurm_yaml.recognises(documents):
            slurm_yaml.read(documents, builder, select)
        else:
            kubernetes.read(documents, builder, labels)
    elif _SLURM.search(head):
        from rackbank.topology.readers import slurm_conf

        slurm_conf.read(text, file, builder)
    elif _LABELS.search(head):
        from rackbank.topology.readers import kubernetes

        kubernetes.read_table(text, builder, labels)
    else:
        from rackbank.topology.readers import tables

        (tables.read_printed if _PRINTED.search(head) else tables.read)(text, builder)
    topology = builder.topology()
    if not topology.hosts:
        cause = f"{topology.warnings[0]}, and no line" if topology.warnings else f"{file}: nothing"
        raise BadInput(
            f"{cause} gives a host's location; give a Slurm topology, a Hadoop rack table, "
            "a Kubernetes node list, or a table of hosts and locations"
        )
    return topology
