"""The check `kubernetes` of `rackbank doctor`: can this node's pods be listed and watched?"""

import os
from pathlib import Path

from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.kubernetes.node_pods import POD_LOGS, PODS_PATH
from rackbank.common.errors import Failure, quoted

_TIMEOUT_S = 20.0
_MEANWHILE = "so new pods are known only by namespace"


def check_api(
    kubeconfig: Path | None, node: str | None, logs: Path = POD_LOGS
) -> tuple[str, str | None] | None:
    """A finding, with a remedy if anything is wrong. None if this is no node of Kubernetes."""
    if not (access := ApiAccess.find(kubeconfig, node)):
        if not (os.access(logs, os.R_OK) and any(logs.iterdir())):
            return None
        return f"no kubeconfig was found, {_MEANWHILE}", "run this as root, or give --kubeconfig"
    from rackbank.agents.kubernetes.client import ApiClient

    api = ApiClient(access, _TIMEOUT_S, watch_s=0.0)
    try:
        selector = f"spec.nodeName={(node := access.node_name())}"
        count, version = 0, ""
        for page in api.pages(PODS_PATH, fieldSelector=selector):
            count += len(page["items"] or ())
            version = page["metadata"].get("resourceVersion", "")
        for _ in api.watch(PODS_PATH, version, fieldSelector=selector):
            break
    except Failure as error:
        text, _, remedy = str(error).rpartition("; ")
        if not text:
            text, remedy = remedy, "see that it runs, and that this node can reach it"
        return f"{text}, {_MEANWHILE}", remedy
    if not count:
        remedy = "if the node has another name there, give that with --kubernetes-node"
        return f"the API server knows no pod on the node {quoted(node)}", remedy
    if not os.access(logs, os.R_OK):
        remedy = "run this as root, or link it to the kubelet's podLogsDir"
        return f"{logs} can't be read, so pods that start in an outage won't be known", remedy
    return f"the API server lists and watches the pods of {node}, of which there are {count}", None
