"""The recorded history of a cluster's nodes, which a replay or an export reads."""

from array import array
from dataclasses import dataclass, field

OTHER_CLASSES = "(other)"
"""The name for classes that a node found too small to record apart. A replay keeps their usage."""


@dataclass
class NodeMinutes:
    """One node's recorded history: for each minute, the mean capacity, usage and demand in CPUs.

    In a minute without a record, capacity is NaN and the rest is 0.
    """

    name: str
    location: str
    cpus: float
    capacity: "array[float]"
    usage: dict[str, "array[float]"] = field(default_factory=dict)
    demand: dict[str, "array[float]"] = field(default_factory=dict)


@dataclass
class Recording:
    """The history of several nodes over the same run of minutes."""

    first_minute: int
    """In Unix seconds."""
    minutes: int
    nodes: list[NodeMinutes]
    unreached: list[str]
    """The nodes whose history couldn't be fetched."""


def classes_in(recording: Recording) -> list[str]:
    return sorted({name for node in recording.nodes for name in node.demand} - {OTHER_CLASSES})
