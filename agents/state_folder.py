"""The state folder, in which one agent stores all that must survive a restart.

    lock                          locked while the agent runs; holds its pid
    cleanup.*                     the locks and errors of the cleanup process (see `cleanup`)
    member.json                   a `MemberRecord`
    holdings.json                 the inventory: the blocks and guests that are registered here
    events.json                   the cluster's events, on the root and its successors
    past-use.json                 the ledger of past use, on the root and its successors
    originals.json                adopted cgroups' weights and quotas before rackbank wrote them
    memory-originals.json         the same for memory limits
    pods.json                     this node's pods, as the API server last listed them
    kubernetes-node.json          the location that the node's labels last gave, in the chart's pods
    users.json                    the names and groups that the user directory last gave
    notices.json                  the notices that this node has yet to deliver
    released                      present from `release` until `release --undo`
    documents/policy-7-1a2b….json each signed document received; of keyrings, only the latest
    history/                      this node's usage history, and replicas of other nodes'
    jobs/, vms/                   the records of the jobs and VMs that this member stores
    leases/                       the leases that run here
    cache/                        copies of tasks' inputs, and outputs not yet uploaded

A damaged file is set aside. Peers have the same documents, but a lost inventory must be registered
again.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import trio

from rackbank.agents import json_files
from rackbank.agents.folders import files_in, folder_error
from rackbank.agents.json_files import load_or_set_aside
from rackbank.agents.logs import log
from rackbank.common.errors import BadInput, Failure
from rackbank.common.serialization import as_dict
from rackbank.hierarchy.documents.document import KINDS, Document
from rackbank.hierarchy.documents.keys import BadSignature, Keyring, parse_keyring
from rackbank.hierarchy.documents.store import POLICIES_MAX, DocumentStore
from rackbank.hierarchy.events import SaveState
from rackbank.hierarchy.tree.view import PEERS_MAX, next_count
from rackbank.hierarchy.wire.messages import Address, Count, Location
from rackbank.hierarchy.wire.requests import ClusterEvent, EventList, StoredLedger
from rackbank.topology.inventory import Inventory

_LOCK = "lock"
_MEMBER = "member.json"
_INVENTORY = "holdings.json"
_EVENTS = "events.json"
_LEDGER = "past-use.json"
_DOCUMENTS = "documents"
HISTORY = "history"
JOBS = "jobs"
LEASES = "leases"
CACHE = "cache"
NOTICES = "notices.json"
VMS = "vms"
USERS = "users.json"
_DOCUMENT_NAME = re.compile(r"([a-z]+)-([0-9]{1,10})-([0-9a-f]{16})\.json")
_PROBE_S = 0.2
"""Longer than `running_pid` holds the lock."""
_SAVE_INTERVAL_S = 0.2
_SAVE_RETRY_S = 5.0


@dataclass
class MemberRecord:
    """The contents of `member.json`: who the member is, whom it knows, and where its work runs."""

    cluster_id: str
    incarnation: Count = 0
    peers: tuple[Address, ...] = ()
    work: dict[str, object] = field(default_factory=dict)
    """The enforcer's `WorkRecord`."""
    terms: dict[Location, Count] = field(default_factory=dict)
    name: str = ""
    adopts_under: str | None = None
    """The cgroup beneath which the agent adopts work, if it does. `release --plain` reads this."""
    per_thread: bool = False
    """Whether the kernel was last seen to multiply weights by threads (see `kernel_rule`)."""


class StateFolder:
    """A state folder that this process has locked, until it exits or calls `close`."""

    def __init__(self, path: Path, cluster_id: str) -> None:
        self.path = path
        try:
            (path / _DOCUMENTS).mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_PROBE_S)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"another agent is using {path}; give this one its own --state") from None
        except OSError as error:
            raise folder_error(path, error, "--state") from None
        with contextlib.suppress(OSError):  # A full disk must not keep the agent from starting.
            os.pwrite(self._lock, b"%-10d\n" % os.getpid(), 0)
        try:
            self.record = read_record(path) or MemberRecord(cluster_id)
            if self.record.cluster_id != cluster_id:
                raise BadInput(f"{path} belongs to another cluster; choose another with --state")
        except BaseException:
            self.close()
            raise
        self.record.incarnation = next_count(self.record.incarnation)
        self._changed = trio.Event()

    def close(self) -> None:
        os.close(self._lock)

    def saved_state(self) -> SaveState:
        record = self.record
        return SaveState(record.incarnation, record.peers[:PEERS_MAX], tuple(record.terms.items()))

    def update_state(self, saved: SaveState) -> None:
        record = self.record
        record.incarnation, record.peers = saved.incarnation, saved.peers
        record.terms = dict(saved.terms)
        self._changed.set()

    def record_work(self, work: dict[str, object]) -> None:
        self.record.work = work
        self._changed.set()

    def record_per_thread(self, per_thread: bool) -> None:
        if per_thread != self.record.per_thread:
            self.record.per_thread = per_thread
            self._changed.set()

    def save_record(self) -> None:
        self._save(as_dict(self.record))

    async def save_on_change(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            if not (saved := await trio.to_thread.run_sync(self._save, as_dict(self.record))):
                self._changed.set()
            await trio.sleep(_SAVE_INTERVAL_S if saved else _SAVE_RETRY_S)

    def _save(self, record: dict[str, object]) -> bool:
        try:
            json_files.save(self.path / _MEMBER, record)
        except OSError as error:  # A full disk must not stop the agent from enforcing.
            log.warning("storing_failed", kind="member", reason=str(error))
            return False
        return True

    def load_inventory(self) -> Inventory:
        return load_or_set_aside(self.path / _INVENTORY, Inventory) or Inventory()

    def load_events(self) -> tuple[ClusterEvent, ...]:
        return (load_or_set_aside(self.path / _EVENTS, EventList) or EventList(())).events

    def load_ledger(self) -> StoredLedger | None:
        return load_or_set_aside(self.path / _LEDGER, StoredLedger)

    def save_ledger(self, ledger: StoredLedger | None) -> None:
        """Stores the ledger of past use a last time, as the agent stops."""
        try:
            if ledger:
                self.store(ledger)
        except OSError as error:
            log.warning("storing_failed", kind="past use", reason=str(error))

    def store(self, item: Document | Inventory | EventList | StoredLedger) -> None:
        if isinstance(item, Document):
            self._store_document(item)
        elif isinstance(item, EventList):
            # An event about a kill may hold a command that /proc hides.
            json_files.save(self.path / _EVENTS, as_dict(item), 0o600, compact=True)
        elif isinstance(item, StoredLedger):
            ledger = {"saved_at": item.saved_at, "rows": item.rows}
            json_files.save(self.path / _LEDGER, ledger, compact=True)
        else:
            saved = {"blocks": item.blocks, "guests": item.guests}
            json_files.save(self.path / _INVENTORY, saved, compact=True)

    def _store_document(self, document: Document) -> None:
        version, digest = document.full_version
        path = self.path / _DOCUMENTS / f"{document.kind}-{version}-{digest:016x}.json"
        path.parent.mkdir(exist_ok=True)
        is_secret = document.kind == "keyring"
        json_files.save(path, as_dict(document), 0o600 if is_secret else 0o644)
        if is_secret:  # A retired key would decrypt traffic that someone has recorded.
            for other in set(_document_paths(self.path, "keyring")) - {path}:
                other.unlink(missing_ok=True)

    def load_documents(self, documents: DocumentStore) -> None:
        load_documents(self.path, documents)


def load_documents(state: Path, documents: DocumentStore) -> None:
    """Adds the latest stored policies, and the latest valid document of each other kind."""
    for kind in KINDS:
        for path in _document_paths(state, kind)[:POLICIES_MAX]:
            if _load_document(path, documents) and kind != "policy":
                break


def _document_paths(state: Path, kind: str) -> list[Path]:
    """The stored documents of one kind, the latest first."""
    named = {}
    for path in files_in(state / _DOCUMENTS, f"{kind}-*.json"):
        if found := _DOCUMENT_NAME.fullmatch(path.name):
            named[path] = int(found[2]), found[3]
    return sorted(named, key=named.__getitem__, reverse=True)


def _load_document(path: Path, documents: DocumentStore) -> bool:
    if (document := load_or_set_aside(path, Document)) is None:
        return False
    try:
        documents.add(document)
    except BadSignature:
        if document.kind == "keyring":
            documents.use_unverified_keys(document)
        else:
            json_files.set_aside(path)
    except BadInput as error:  # From a later release, which may be installed again.
        log.warning("document_skipped", path=str(path), reason=str(error))
    return document in documents


def read_record(path: Path) -> MemberRecord | None:
    return load_or_set_aside(path / _MEMBER, MemberRecord)


def peek_at_record(path: Path) -> MemberRecord | None:
    """Like `read_record`, but raises for a damaged file, and leaves the file in place."""
    return json_files.load(path / _MEMBER, MemberRecord) if (path / _MEMBER).exists() else None


def peek_at_keyring(path: Path, cluster_id: str) -> Keyring:
    """The rotated cluster keys that a member has stored, if any can be read."""
    for file in (path / _DOCUMENTS).glob("keyring-*.json"):
        with contextlib.suppress(BadInput):
            return parse_keyring(json_files.load(file, Document).text, str(file), cluster_id)
    return Keyring()


def wipe_state(path: Path) -> None:
    """Imitates a new disk. It keeps a `SignalEnforcer`'s pids, which are recorded nowhere else."""
    record = read_record(path)
    for folder in (_DOCUMENTS, HISTORY, JOBS, CACHE, VMS):
        shutil.rmtree(path / folder, ignore_errors=True)
    for name in (_MEMBER, _INVENTORY, _EVENTS, _LEDGER, NOTICES):
        (path / name).unlink(missing_ok=True)
    if record and record.work.get("enforcer") == "signals":
        json_files.save(path / _MEMBER, as_dict(MemberRecord(record.cluster_id, work=record.work)))


def running_pid(path: Path) -> int | None:
    """The pid of the agent that uses a state folder. The lock proves that the pid isn't stale."""
    with contextlib.suppress(FileNotFoundError), (path / _LOCK).open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = lock.read(10).strip()
            return int(pid) if pid.isdigit() else None
    return None
