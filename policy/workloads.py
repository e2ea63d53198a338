"""`Pod` and `SlurmJob`: the work of another scheduler, as a policy's `match` keys see it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rackbank.policy.owners import ACCOUNT, NAMESPACE, Owner

POD_KINDS = ("pod_labels", "namespaces")
SLURM_KINDS = ("slurm_users", "slurm_groups", "slurm_accounts", "slurm_partitions")
"""The keys of `match` that find pods and Slurm's jobs, the strongest first. No other key does."""
SYSTEM_NAMESPACE = "kube-system"

_REQUIREMENT = re.compile(
    r"\s*(?:!\s*(?P<absent>[\w./-]+)"
    r"|(?P<key>[\w./-]+)\s*(?:(?P<operator>!=|==?)\s*(?P<value>[\w.*?!\[\]-]*))?)\s*",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Pod:
    """A Kubernetes pod."""

    namespace: str
    name: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    request: float | None = None
    """In CPUs, if the API server has said."""

    def __str__(self) -> str:
        return f"pod {self.namespace}/{self.name}"

    @property
    def variables(self) -> dict[str, str]:
        return {NAMESPACE: self.namespace}

    def identities(self, _owner: Owner | None) -> Iterator[tuple[str, str]]:
        yield "namespaces", self.namespace

    def is_selected(self, selector: str) -> bool:
        """Whether the pod meets every requirement of a selector such as `app=web-*,!canary`."""
        labels = dict(self.labels)

        def meets(found: re.Match[str] | None) -> bool:
            if not found or found["absent"]:
                return found is not None and found["absent"] not in labels
            value, glob = labels.get(found["key"]), found["value"] if found["operator"] else "*"
            return (value is not None and fnmatchcase(value, glob)) != (found["operator"] == "!=")

        return all(meets(_REQUIREMENT.fullmatch(each)) for each in selector.split(","))


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """A Slurm job. Its user is the `owner` of its `CgroupTree`."""

    id: str
    account: str = ""
    """Empty at a site that keeps no accounts."""
    partition: str = ""

    def __str__(self) -> str:
        return f"Slurm job {self.id}"

    @property
    def variables(self) -> dict[str, str]:
        return {ACCOUNT: self.account}

    def identities(self, owner: Owner | None) -> Iterator[tuple[str, str]]:
        yield "slurm_accounts", self.account
        yield "slurm_partitions", self.partition
        if owner:
            yield from (("slurm_users", each) for each in owner.user.names)
            yield from (("slurm_groups", each) for each in owner.group_names)


Workload = Pod | SlurmJob


def is_label_selector(text: str) -> bool:
    return all(map(_REQUIREMENT.fullmatch, text.split(",")))


def required_label(selector: str) -> tuple[str, str] | None:
    """A key and a value that every pod must have to be selected, if the selector names any."""
    for found in map(_REQUIREMENT.fullmatch, selector.split(",")):
        if found and found["operator"] in ("=", "==") and not re.search(r"[*?\[]", found["value"]):
            return found["key"], found["value"]
    return None
