"""An agent in the chart's DaemonSet: its folders, and the rack and seeds that the API gives it."""

from dataclasses import dataclass, replace
from pathlib import Path

from rackbank.agents import json_files
from rackbank.agents.adoption.release import NodeRelease
from rackbank.agents.cleanup import dismiss_cleanup
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.kubernetes.chart import (
    ChartSettings,
    location_of,
    member_name,
    write_cluster_folder,
)
from rackbank.agents.kubernetes.client import ApiClient
from rackbank.agents.kubernetes.container import check_can_leave_container
from rackbank.agents.logs import log
from rackbank.agents.state_folder import read_record, running_pid
from rackbank.common.errors import BadInput, Failure, RackbankError, listed
from rackbank.common.serialization import as_dict
from rackbank.common.structured import list_at, value_at
from rackbank.topology.address import join_address

SEEDS = 16
_TIMEOUT_S = 30.0
_LOCATION_FILE = "kubernetes-node.json"
_SET_ASIDE_PREFIX = "cluster-"


@dataclass(frozen=True)
class _SavedLocation:
    """The contents of `kubernetes-node.json`, for a start while the API server is down."""

    location: str


class DaemonSetMember:
    """Gets an agent's name, location and seeds from the API server, in place of flags."""

    def __init__(self, options: AgentOptions) -> None:
        access = ApiAccess.find(options.kubeconfig, options.kubernetes_node)
        if not (options.chart and options.kubernetes_node and access):
            raise BadInput("--chart is for the Helm chart's pods, which give --kubernetes-node")
        self._options, self._chart, self._node = options, options.chart, options.kubernetes_node
        self._api = ApiClient(access, _TIMEOUT_S)
        self._settings = ChartSettings.read(options.chart)
        self._seeds: list[str] = []

    def prepare(self) -> AgentOptions:
        """Gets the folders ready, and returns the options with the member's name and location."""
        options = self._options
        check_can_leave_container()
        folder = write_cluster_folder(self._chart, options.cluster)
        options.state.mkdir(parents=True, exist_ok=True)
        _set_other_cluster_aside(options.state, folder.configuration.id)
        location = options.location or self._location()
        return replace(options, name=member_name(self._node), location=location)

    def seeds(self) -> list[str]:
        """The addresses of the first few agents, or those last known. It blocks."""
        settings = self._settings
        try:
            page = self._api.get(
                f"/api/v1/namespaces/{settings.namespace}/pods",
                labelSelector=settings.selector,
                limit=SEEDS,
            )
        except RackbankError as error:
            log.warning("kubernetes_api_failed", reason=str(error))
        else:
            hosts = (value_at(pod, "status", "hostIP") for pod in list_at(page, "items"))
            self._seeds = [
                join_address(h, settings.port) for h in hosts if isinstance(h, str) and h
            ]
        return self._seeds

    def _location(self) -> str:
        path = self._options.state / _LOCATION_FILE
        saved = json_files.load_or_set_aside(path, _SavedLocation)
        try:
            node = self._api.get(f"/api/v1/nodes/{self._node}")
        except RackbankError as error:
            if saved is None:
                raise Failure(f"this node's labels can't be read, as {error}") from None
            log.warning("kubernetes_api_failed", reason=str(error))
            return saved.location
        labels = value_at(node, "metadata", "labels") or {}
        place = _SavedLocation(location_of(labels, self._settings.topology_labels))
        try:
            json_files.save(path, as_dict(place))
        except OSError as error:
            log.warning("storing_failed", what="the location", reason=str(error))
        return place.location


def _set_other_cluster_aside(state: Path, cluster_id: str) -> None:
    """Moves an earlier cluster's state to a subfolder. An install with new keys is a new one."""
    record = read_record(state)
    if not record or record.cluster_id == cluster_id:
        return
    if running_pid(state):
        raise Failure(f"the agent of cluster {record.cluster_id} still runs here; uninstall it")
    if faults := NodeRelease(state).restore().faults:
        raise Failure(f"the last cluster's settings can't be restored: {listed(faults)}")
    dismiss_cleanup(state)
    kept = [each for each in state.iterdir() if not each.name.startswith(_SET_ASIDE_PREFIX)]
    aside = state / f"{_SET_ASIDE_PREFIX}{record.cluster_id}-{record.incarnation}"
    aside.mkdir(exist_ok=True)
    # The record goes last, so that the next start finishes a move that was interrupted.
    for path in sorted(kept, key=lambda each: each.name == "member.json"):
        path.rename(aside / path.name)
    log.warning("state_set_aside", cluster=record.cluster_id, path=str(aside))
