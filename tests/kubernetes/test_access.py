"""Credentials for the API server, over real TLS."""

import base64
import datetime
import ipaddress
import json
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rackbank.agents.kubernetes import access
from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.kubernetes.client import ApiClient
from rackbank.clients import BadInput, Failure
from tests.kubernetes.api_server import MockApiServer


def self_signed(name):
    """A certificate, and its key, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(loopback, False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    return certificate.public_bytes(pem), key.private_bytes(pem, form, serialization.NoEncryption())


SERVER, KUBELET = self_signed("api"), self_signed("system:node:worker-7")
TRUSTED = {"certificate-authority": "ca.crt"}


@pytest.fixture
def tls(tmp_path):
    (tmp_path / "ca.crt").write_bytes(SERVER[0])
    (tmp_path / "server.pem").write_bytes(b"".join(SERVER))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    return context


@pytest.fixture
def api(tmp_path, tls):
    with MockApiServer(tmp_path, tls) as server:
        yield server


def answers(client):
    return client.get("/api/v1/pods")["items"] == []


def test_a_service_accounts_token_is_read_again_after_it_rotates(api, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.server_port))
    client = ApiClient(ApiAccess(None, "n1", tmp_path))
    for api.token in ("first", "second"):
        (tmp_path / "token").write_text(f"{api.token}\n")
        assert answers(client)


@pytest.mark.parametrize("layout", ["one file", "two files", "inline"])
def test_the_kubelets_certificate_opens_the_api_and_names_the_node(api, tls, tmp_path, layout):
    tls.verify_mode, api.token = ssl.CERT_REQUIRED, None
    tls.load_verify_locations(cadata=KUBELET[0].decode())
    for name, content in {"both": b"".join(KUBELET), "crt": KUBELET[0], "key": KUBELET[1]}.items():
        (tmp_path / name).write_bytes(content)
    certificate, key = (base64.b64encode(each).decode() for each in KUBELET)
    users = {
        "one file": {"client-certificate": f"{tmp_path}/both", "client-key": f"{tmp_path}/both"},
        "two files": {"client-certificate": "crt", "client-key": "key"},
        "inline": {"client-certificate-data": certificate, "client-key-data": key},
    }
    api.write_kubeconfig(users[layout], **TRUSTED)
    assert answers(client := api.client(node=None))
    assert client.access.node_name() == "worker-7"


def test_a_credential_plugin_gives_the_token(api):
    reply = json.dumps({"status": {"token": api.token}})
    api.write_kubeconfig({"exec": {"command": "echo", "args": [reply]}}, **TRUSTED)
    assert answers(api.client())
    api.write_kubeconfig({"exec": {"command": "false"}}, **TRUSTED)
    with pytest.raises(Failure, match="false gave no credentials"):
        answers(api.client())


def test_a_server_that_isnt_trusted_gets_no_token(api):
    with pytest.raises(Failure, match="certificate verify failed"):
        answers(api.client())
    assert api.requests == []


def test_a_malformed_token_is_never_quoted(api):
    api.write_kubeconfig({"token": "hush\nhush"}, **TRUSTED)
    with pytest.raises(Failure, match="token for the API server is malformed") as caught:
        answers(api.client())
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a kubeconfig"),
        ("clusters:\n\t- name: a", "config:2: bad YAML"),
        ("clusters: 7", "malformed"),
        ("clusters: [{cluster: {}}]", "server"),
        ("clusters: [{name: a}, {name: b}]", "several clusters"),
        ("clusters: [{name: a}]\ncurrent-context: b", 'no context "b"'),
        ("clusters: [{cluster: {server: 'https://a', certificate-authority: gone}}]", "gone"),
        ("clusters: [{cluster: {server: 'https://a', certificate-authority-data: eA==}}]", "key"),
    ],
)
def test_a_wrong_kubeconfig_gets_one_line(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(BadInput, match=cause):
        ApiAccess(tmp_path / "config").read()


def test_an_agent_in_a_strangers_pod_leaves_its_service_account_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(access, "KUBELET_CONFIGS", [tmp_path / "kubeadm", tmp_path / "k3s"])
    assert ApiAccess.find() is None
    assert ApiAccess.find(node="n1") == ApiAccess(None, "n1")
    (tmp_path / "k3s").touch()
    assert ApiAccess.find() == ApiAccess(tmp_path / "k3s")
