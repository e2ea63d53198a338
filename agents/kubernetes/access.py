"""Finds this node's API server and the credentials for it: a kubeconfig, or a service account.

Tokens and client certificates rotate, so `ApiAccess.read` is called for each connection.
"""

import base64
import json
import os
import socket
import ssl
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.common.text import read_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
KUBELET_CONFIGS = (
    Path("/etc/kubernetes/kubelet.conf"),  # kubeadm and kind
    Path("/var/lib/kubelet/kubeconfig"),
    Path("/var/lib/rancher/k3s/agent/kubelet.kubeconfig"),
    Path("/var/lib/rancher/rke2/agent/kubelet.kubeconfig"),
    Path("/var/lib/k0s/kubelet.conf"),
    Path("/var/snap/microk8s/current/credentials/kubelet.config"),
)
_NODE_USER = "system:node:"
_PLUGIN_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class ApiCredentials:
    """All that one connection to the API server needs."""

    server: str
    tls: ssl.SSLContext
    token: str = field(default="", repr=False)
    server_name: str | None = None
    proxy: str | None = None
    node: str | None = None
    """The node whose kubelet the client certificate belongs to."""


@dataclass(frozen=True)
class ApiAccess:
    """Where the credentials are: in a kubeconfig, or else in a service account's folder."""

    kubeconfig: Path | None = None
    node: str | None = None
    """This node's name in Kubernetes, if it was given."""
    service_account: Path = SERVICE_ACCOUNT

    @classmethod
    def find(cls, kubeconfig: Path | None = None, node: str | None = None) -> "ApiAccess | None":
        """The given kubeconfig, or the pod's service account, or the kubelet's kubeconfig.

        A pod doesn't know its node, so its service account is used only if `node` is given.
        """
        if kubeconfig or (node and "KUBERNETES_SERVICE_HOST" in os.environ):
            return cls(kubeconfig, node)
        found = next((each for each in KUBELET_CONFIGS if os.access(each, os.R_OK)), None)
        return cls(found, node) if found else None

    def read(self) -> ApiCredentials:
        """It blocks. Raises `BadInput` for a wrong file, and `Failure` if a plug-in fails."""
        try:
            return _from_kubeconfig(self.kubeconfig) if self.kubeconfig else self._from_account()
        except (ssl.SSLError, ValueError, TypeError, AttributeError) as error:
            # The error's own text could quote a key.
            cause = "a certificate or key" if isinstance(error, ssl.SSLError) else "a value"
            source = self.kubeconfig or self.service_account
            raise BadInput(f"{source}: {cause} in it is malformed; mend or replace it") from None
        except OSError as error:
            raise Failure(f"the API server's credentials can't be loaded ({error})") from None

    def node_name(self) -> str:
        """As given, or as the kubelet's certificate has it, or the kubelet's default."""
        return self.node or self.read().node or socket.gethostname().lower()

    def _from_account(self) -> ApiCredentials:
        host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        token = read_text(self.service_account / "token").strip()
        tls = _trusting(read_text(self.service_account / "ca.crt"))
        return ApiCredentials(f"https://{f'[{host}]' if ':' in host else host}:{port}", tls, token)


def _from_kubeconfig(path: Path) -> ApiCredentials:
    cluster, user = _current_context(path)

    def pem(table: Json, key: str) -> str:
        if data := table.get(f"{key}-data"):
            return base64.b64decode(data).decode()
        return read_text(path.parent / table[key]) if table.get(key) else ""

    if not str(server := cluster.get("server")).startswith(("https://", "http://")):
        raise BadInput(f"{path}: the server {quoted(server)} won't do; write https://HOST:PORT")
    tls = _trusting(pem(cluster, "certificate-authority"))
    if cluster.get("insecure-skip-tls-verify") is True:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    certificate, key = pem(user, "client-certificate"), pem(user, "client-key")
    token = read_text(path.parent / user["tokenFile"]) if user.get("tokenFile") else ""
    token = token or user.get("token") or ""
    if user.get("exec") and not (token or certificate):
        given = _run_plugin(user["exec"], path)
        token, certificate = given.get("token", ""), given.get("clientCertificateData", "")
        key = given.get("clientKeyData", "")
    node = _load_certificate(tls, certificate, key) if certificate else None
    options = cluster.get("tls-server-name"), cluster.get("proxy-url"), node
    return ApiCredentials(str(server).rstrip("/"), tls, token.strip(), *options)


def _trusting(authority: str) -> ssl.SSLContext:
    """Trusts this certificate authority, or else the system's."""
    tls = ssl.create_default_context(cadata=authority or None)
    # Since 3.13, Python asks for extensions that many clusters' certificates lack.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def _current_context(path: Path) -> tuple[Json, Json]:
    """The cluster and the user that a kubeconfig selects."""
    import yaml  # An agent in a pod reads no YAML.

    try:
        config = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:  # Its own text could quote a key.
        mark = getattr(error, "problem_mark", None)
        raise BadInput(f"{path}:{mark.line + 1 if mark else 1}: bad YAML; correct it") from None
    if not isinstance(config, dict) or not config.get("clusters"):
        raise BadInput(f"{path}: not a kubeconfig, as it lists no clusters; name the kubelet's")

    def named(kind: str, name: object) -> Any:
        entries = config.get(f"{kind}s") or []
        found = [each for each in entries if not name or each.get("name") == name]
        if len(found) > 1 and not name:
            raise BadInput(f"{path}: has several {kind}s; choose one with current-context")
        if name and not found:
            raise BadInput(f"{path}: has no {kind} {quoted(name)}; add it, or name another")
        return (found[0].get(kind) if found else None) or {}

    context = named("context", config.get("current-context"))
    return named("cluster", context.get("cluster")), named("user", context.get("user"))


def _run_plugin(plugin: Json, path: Path) -> Json:
    """Runs a credential plug-in, as the kubelets of managed clusters do."""
    program = str(plugin.get("command"))
    command = [
        str(path.parent / program) if "/" in program else program,
        *(plugin.get("args") or ()),
    ]
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential"}
    env = {each.get("name"): each.get("value") for each in plugin.get("env") or ()}
    env["KUBERNETES_EXEC_INFO"] = json.dumps(request | {"spec": {"interactive": False}})
    try:
        done = subprocess.run(
            command,
            env=os.environ | env,
            input=b"",
            capture_output=True,
            timeout=_PLUGIN_TIMEOUT_S,
            check=True,
        )
        return dict(json.loads(done.stdout)["status"])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        raise Failure(f"{path}: {program} gave no credentials; run it to see why") from None


def _load_certificate(tls: ssl.SSLContext, certificate: str, key: str) -> str | None:
    """Gives `tls` a client certificate. Returns its node's name, if it is a kubelet's."""
    from cryptography import x509

    # `ssl` reads keys only from files, and this one never reaches a disk.
    with os.fdopen(os.memfd_create("client"), "w") as file:
        print(certificate, key, sep="\n", file=file, flush=True)
        tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    subject = x509.load_pem_x509_certificate(certificate.encode()).subject
    names = (str(each.value) for each in subject.get_attributes_for_oid(x509.OID_COMMON_NAME))
    return next((n.removeprefix(_NODE_USER) for n in names if n.startswith(_NODE_USER)), None)
