"""Reading files over HTTP: ranges, redirects, proxies, certificates and errors."""

import contextlib
import datetime
import gzip
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rackbank.agents.storage.remote import as_operation_errors
from rackbank.agents.storage.web import HttpStorage
from rackbank.common.errors import OperationError
from tests.real import free_port

BODY = gzip.compress(b"hello")


class Handler(BaseHTTPRequestHandler):
    """Ignores ranges, and labels its one file as compressed, as object stores may."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Accept-Encoding"]))
        self.send_response(302 if self.path == "/loop" else 200)
        self.send_header("Location", "/loop")
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(BODY))
        self.end_headers()
        self.wfile.write(BODY)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        yield server


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield
    finally:
        server.shutdown()


def read(url, start=0, timeout_s=9):
    with as_operation_errors():
        return b"".join(HttpStorage(timeout_s).read(url, start, len(BODY) - start))


def self_signed_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(secret + builder.sign(key, hashes.SHA256()).public_bytes(pem))


def test_a_range_is_cut_from_the_bytes_as_stored(server):
    with serving(server):
        assert read(f"{server.url}/a é%20?x=b c", 3) == BODY[3:]
    assert server.requests == [("/a%20%C3%A9%20?x=b%20c", "identity")]


def test_only_the_proxy_of_the_urls_scheme_is_used(server, monkeypatch):
    target = f"http://127.0.0.1:{free_port()}/x"
    monkeypatch.setenv("no_proxy", "[::1],fd00::/8")
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{free_port()}")
    monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
    with serving(server):
        assert read(target) == BODY
    assert server.requests == [(target, "identity")]


def test_the_systems_certificates_decide_whom_to_trust(server, tmp_path, monkeypatch):
    self_signed_certificate(pem := tmp_path / "server.pem")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with serving(server):
        with pytest.raises(OperationError, match="CERTIFICATE_VERIFY_FAILED"):
            read(url := f"https://localhost:{server.server_port}/x")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert read(url) == BODY


def test_each_failure_names_its_cause(server):
    with pytest.raises(OperationError, match=r"^Connection refused$"):
        read(f"http://127.0.0.1:{free_port()}/x")
    with pytest.raises(OperationError, match="didn't answer in time"):
        read(server.url, timeout_s=0.05)
    with serving(server), pytest.raises(OperationError, match="HTTP 302"):
        read(f"{server.url}/loop")
