"""This node's pods, from one list and one watch of the API, in a cache that never blocks.

Without the API, the kubelet's log folders still give each pod's namespace and name. What the API
has said is kept on disk, so a restart during an outage moves no pod to another class.
"""

import contextlib
import itertools
import math
import os
import random
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rackbank.agents import json_files
from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.kubernetes.pod import PodRecord, parse_log_folder, parse_pod
from rackbank.agents.logs import log
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError
from rackbank.common.serialization import as_dict

if TYPE_CHECKING:
    from rackbank.agents.kubernetes.client import ApiClient

POD_LOGS = Path("/var/log/pods")
PODS_FILE = "pods.json"
PODS_PATH = "/api/v1/pods"
PODS_MAX = 5000
"""A kubelet runs 110 by default. Beyond this many, a pod is known only by its log folder."""
ENDED_MAX = 500
"""So many pods that have left the API are remembered, since their cgroups may outlast them."""
RETRY_S_MAX = 30.0
_UNKNOWN_VERSION = 410, 504
"""The answers to a version that is too old, or too new, as after etcd has been restored."""


@dataclass(frozen=True)
class _PodsFile:
    """The contents of `pods.json`."""

    pods: tuple[PodRecord, ...]


class NodePods:
    """This node's pods, by the UID in their cgroups' names. Any thread may read it."""

    def __init__(
        self,
        api: "ApiClient | None",
        state: Path | None = None,
        logs: Path = POD_LOGS,
        tick_s: float = 0.5,
    ) -> None:
        """Reads what an earlier agent saved in `state`, and the log folders. It starts nothing.

        `tick_s` is the time between looks at the log folders, and the first wait after an error.
        """
        self._api, self._logs, self._tick_s = api, logs, tick_s
        self._path = state / PODS_FILE if state and api else None
        saved = json_files.load_or_set_aside(self._path, _PodsFile) if self._path else None
        # The threads replace these tables whole, so readers need no lock.
        self._live: dict[str, PodRecord] = {}
        self._ended = {pod.cgroup_uid: pod for pod in saved.pods} if saved else {}
        self._logged: dict[str, PodRecord] = {}
        self._api_changes = self._log_changes = self._saved_changes = 0
        self._closed = threading.Event()
        self.is_current = False
        """Whether the watch is up. If so, a pod without labels will most likely soon have them."""
        self.problem: str | None = None
        """Why the API isn't answering, in one line."""
        self._read_logs()

    @classmethod
    def of_this_machine(
        cls, state: Path | None, kubeconfig: Path | None = None, node: str | None = None
    ) -> "NodePods":
        if not (access := ApiAccess.find(kubeconfig, node)):
            return cls(None)
        from rackbank.agents.kubernetes.client import ApiClient

        return cls(ApiClient(access), state)

    def get(self, uid: str) -> PodRecord | None:
        """The pod whose cgroup has this UID, written with `-` as in the API."""
        return self._live.get(uid) or self._ended.get(uid) or self._logged.get(uid)

    def version(self) -> int:
        """A number that rises whenever the result of `get` may have changed."""
        return self._api_changes + self._log_changes

    @property
    def has_api(self) -> bool:
        return self._api is not None

    def start(self) -> None:
        threading.Thread(target=self._follow_files, daemon=True).start()
        if self._api:
            threading.Thread(target=self._follow_api, args=[self._api], daemon=True).start()

    def close(self) -> None:
        """The threads end when they next wake."""
        self._closed.set()

    def list_once(self) -> None:
        """Asks the API now, for a command that starts no watch. Sets `problem` if that fails."""
        if self._api:
            try:
                self._list(self._api, _selector(self._api))
            except RackbankError as error:
                self.problem = str(error)

    def _follow_api(self, api: "ApiClient") -> None:
        from rackbank.agents.kubernetes.client import ApiRefused

        version, selector, retry_s, is_listed = "", "", self._tick_s, False
        while not self._closed.is_set():
            began_at, wait_s = time.monotonic(), 0.0
            try:
                selector = selector or _selector(api)
                if not is_listed:
                    version, is_listed = self._list(api, selector, version), True
                for kind, item in api.watch(PODS_PATH, version, fieldSelector=selector):
                    if self._closed.is_set():
                        return
                    self._set_problem(None)
                    version = _resource_version(item) or version
                    self._apply(kind, item)
                self._set_problem(None)
            except RackbankError as error:
                refusal = error if isinstance(error, ApiRefused) else None
                wait_s = refusal.retry_after_s if refusal else 0.0
                if refusal and refusal.status in _UNKNOWN_VERSION and not is_listed:
                    version = ""
                # Only a list shows that the server is back: a watch may be silent for minutes.
                is_listed = False
                if not (refusal and refusal.status == 410):  # Its version has only expired.
                    self._set_problem(str(error))
            if self.is_current and time.monotonic() - began_at > RETRY_S_MAX:
                retry_s = self._tick_s
            # Jitter keeps a cluster's agents from all coming back at once.
            self._closed.wait(max(wait_s, retry_s * random.uniform(0.5, 1)))
            retry_s = min(2 * retry_s, RETRY_S_MAX)

    def _list(self, api: "ApiClient", selector: str, not_before: str = "") -> str:
        """Replaces all that is known, once the last page has come. Returns the list's version."""
        live: dict[str, PodRecord] = {}
        for page in api.pages(PODS_PATH, not_before, fieldSelector=selector):
            for item in page["items"] or ():
                if (pod := _parsed(item)) and not _has_finished(item):
                    _add(live, pod)
            version = _resource_version(page)
        self._replace(live)
        self._set_problem(None)
        return version

    def _apply(self, kind: str, item: Json) -> None:
        if kind in ("ADDED", "MODIFIED", "DELETED") and (pod := _parsed(item)):
            live = dict(self._live)
            if kind != "DELETED" and not _has_finished(item):
                _add(live, pod)
            elif (known := live.get(pod.cgroup_uid)) and known.uid == pod.uid:
                del live[pod.cgroup_uid]
            self._replace(live)

    def _replace(self, live: dict[str, PodRecord]) -> None:
        if live != self._live:
            ended = [each for each in (self._ended | self._live).items() if each[0] not in live]
            before = self._ended
            # No pod may be in neither table, even for a moment.
            self._ended = before | dict(ended)
            self._live = live
            self._ended = dict(ended[-ENDED_MAX:])
            self._api_changes += 1

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("kubernetes_api_failed", reason=problem)
        elif self.problem and not problem:
            log.info("kubernetes_api_answers")
        self.problem, self.is_current = problem, problem is None

    def _follow_files(self) -> None:
        seen_at = math.nan
        while not self._closed.wait(self._tick_s):
            with contextlib.suppress(OSError):
                # Timestamps are coarse, so a folder that has just changed is read once more.
                if (changed_at := self._logs.stat().st_mtime) != seen_at:
                    seen_at = changed_at if abs(time.time() - changed_at) > 2 else math.nan
                    self._read_logs()
            self._save()

    def _read_logs(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._logs) as entries:
            pods = (
                parse_log_folder(each.name) for each in itertools.islice(entries, 10 * PODS_MAX)
            )
            if (logged := {pod.uid: pod for pod in pods if pod}) != self._logged:
                self._logged = logged
                self._log_changes += 1

    def _save(self) -> None:
        if not self._path or (changes := self._api_changes) == self._saved_changes:
            return
        try:
            content = as_dict(_PodsFile(tuple((self._ended | self._live).values())))
            json_files.save(self._path, content, 0o600, compact=True)
            self._saved_changes = changes
        except OSError as error:
            log.warning("storing_failed", what="pods", reason=str(error))


def _selector(api: "ApiClient") -> str:
    return f"spec.nodeName={api.access.node_name()}"


def _add(live: dict[str, PodRecord], pod: PodRecord) -> None:
    """Adds a pod, up to `PODS_MAX`. One that claims to mirror another's UID never replaces it."""
    known = live.get(pod.cgroup_uid)
    if (not pod.config_hash or known.config_hash) if known else len(live) < PODS_MAX:
        live[pod.cgroup_uid] = pod


def _parsed(item: Json) -> PodRecord | None:
    try:
        return parse_pod(item)
    except ValueError as error:
        log.warning("pod_unreadable", reason=str(error))
        return None


def _has_finished(item: Json) -> bool:
    return (item.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def _resource_version(item: Json) -> str:
    meta = item.get("metadata")
    return str(meta.get("resourceVersion") or "") if isinstance(meta, dict) else ""
