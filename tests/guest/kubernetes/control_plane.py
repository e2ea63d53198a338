"""Kubernetes' control plane, on the host, inside the rig's network namespace."""

import json
import secrets
import subprocess
from pathlib import Path

from tests.guest.system import eventually, run

ADDRESS = "10.96.0.1"
"""It is also the address of the Service `kubernetes`, so pods reach it without kube-proxy."""


def kubectl(*arguments, expect=0):
    return run("kubectl", *arguments, expect=expect, seconds=900)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json").stdout)


def apply(*objects):
    Path("objects.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    )
    kubectl("apply", "--filename=objects.json")


class ControlPlane:
    """Its files are in the current folder, and $KUBECONFIG must name `kubeconfig` there."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        subject = "-subj", "/CN=rig", "-addext", f"subjectAltName=IP:{ADDRESS}"
        files = "-keyout", "api.key", "-out", "api.crt"
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
        token = secrets.token_hex()
        Path("tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        server = f"--server=https://{ADDRESS}", "--certificate-authority=api.crt", "--embed-certs"
        kubectl("config", "set-cluster", "rig", *server)
        kubectl("config", "set-credentials", "admin", f"--token={token}")
        kubectl("config", "set-context", "rig", "--cluster=rig", "--user=admin")
        kubectl("config", "use-context", "rig")
        self._start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.start_api_server()
        flags = "--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"
        self._start("kube-scheduler", *flags)
        # An emulated kubelet can be silent for long, and must not lose its pods for that.
        patience = "--node-monitor-grace-period=30m"
        self._start("kube-controller-manager", *flags, "--root-ca-file=api.crt", patience)

    def start_api_server(self):
        self._api_server = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={ADDRESS}",
            "--secure-port=443",
            "--service-cluster-ip-range=10.96.0.0/28",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            f"--service-account-issuer=https://{ADDRESS}",
            "--service-account-key-file=api.key",
            "--service-account-signing-key-file=api.key",
            "--kubelet-preferred-address-types=InternalIP",
        )
        eventually(lambda: kubectl("get", "--raw=/readyz", expect=None).returncode == 0)

    def kill_api_server(self):
        self._api_server.kill()
        self._api_server.wait()

    def _start(self, *command):
        with Path(f"{command[0]}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process
