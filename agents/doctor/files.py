"""Checks of the cluster folder, the keys in it, and the state folder."""

import contextlib
import os
import stat

from rackbank.agents import stored
from rackbank.agents.cluster_folder import CLUSTER_KEY, OPERATOR_KEY
from rackbank.agents.doctor.findings import Finding, failed, ok, warning
from rackbank.agents.doctor.subject import Subject
from rackbank.agents.folders import CONFIGURATION, DEV_PLAN, SYSTEM_CLUSTER
from rackbank.agents.state import peek_at_keyring, peek_at_record
from rackbank.topology.text.inputs import listed


def cluster_folder(subject: Subject) -> Finding:
    subject.folder.shelf()
    # The configuration names the operator's public key, so whoever can write it can sign policy.
    for path in (subject.cluster, subject.cluster / CONFIGURATION):
        if path.stat().st_mode & stat.S_IWOTH:
            return failed(f"every user here may change {path}", "run chmod o-w on it")
    return ok(f"{subject.cluster} is of cluster {subject.folder.configuration.id}")


def cluster_key(subject: Subject) -> Finding:
    path = subject.cluster / CLUSTER_KEY
    if path.exists() and not os.access(path, os.R_OK):
        return failed(f"{path} can't be read", "run this as root, or as the agent's user")
    key = subject.folder.cluster_key()
    if key.id in peek_at_keyring(subject.state, key.cluster_id).retired:
        return warning(
            f"{path} has been retired, and only the state folder has its successor",
            f"copy the operator's {CLUSTER_KEY} here",
        )
    return ok(f"key {key.id}, with mode {stat.S_IMODE(path.stat().st_mode):o}")


def operator_key(subject: Subject) -> Finding | None:
    if (subject.cluster / DEV_PLAN).exists():
        return None
    folder = (subject.cluster / OPERATOR_KEY).parent
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in sorted(folder.iterdir()):
            if ".key" in path.name and path.stat().st_mode & stat.S_IRWXO:
                return failed(f"every user here has access to {path}", "run chmod 600 on it")
        if keys := sorted(path.name for path in folder.iterdir() if ".key" in path.name):
            return warning(
                f"{folder} holds {listed(keys)}, so root on this machine can change the policy",
                f"keep that folder only where you operate from, and out of {SYSTEM_CLUSTER}",
            )
    return ok("not in the cluster folder")


def state(subject: Subject) -> Finding | None:
    if (subject.cluster / DEV_PLAN).exists():
        return None
    path = subject.state
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return failed(
            f"{nearest} is not a folder that can be written",
            "run this as root, or choose another with --state",
        )
    try:
        record = peek_at_record(path)
    except stored.Corrupt:
        return warning(f"{path} holds a damaged file", "start the agent, which sets it aside")
    if record and record.cluster_id != subject.folder.configuration.id:
        return failed(
            f"{path} belongs to cluster {record.cluster_id}",
            "run `rackbank release`, then remove that folder; or choose another with --state",
        )
    if not os.statvfs(nearest).f_bavail:
        return warning(f"the disk of {path} is full", "free some, or changes won't be stored")
    return ok(f"{path} can be written")
