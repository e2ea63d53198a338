"""A mock of the Kubernetes API server on loopback, which lists, pages and watches pods."""

import contextlib
import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from rackbank.agents.kubernetes.access import ApiAccess
from rackbank.agents.kubernetes.client import ApiClient


def container(name="main", request=None, limit=None, **more):
    resources = {"requests": {"cpu": request}} if request else {}
    resources |= {"limits": {"cpu": limit}} if limit else {}
    return {"name": name, "resources": resources, **more}


def pod_object(namespace, name, *, uid=None, labels=None, request=None, limit=None, node="n1"):
    """A pod as the API gives it, with one container."""
    uid = uid or str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{namespace}/{name}"))
    qos = "BestEffort" if not request else "Guaranteed" if request == limit else "Burstable"
    return {
        "metadata": {"uid": uid, "namespace": namespace, "name": name, "labels": labels or {}},
        "spec": {"nodeName": node, "containers": [container("main", request, limit)]},
        "status": {"phase": "Running", "qosClass": qos},
    }


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
    return value


class MockApiServer(ThreadingHTTPServer):
    """Use it in a `with`. It writes its kubeconfig to `folder`."""

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.pods, self.events, self.oldest_version = {}, [], 0
        self.objects = {}
        """Anything else that can be fetched, by its path."""
        self.requests = []
        """The path and query of each request."""
        self.token = "secret"
        self.refusal = None
        """A status to answer every request with."""
        self.is_silent = False
        self.honours_timeouts = True
        self.watch_round = 0
        self.changed = threading.Condition()
        self.kubeconfig = folder / "kubeconfig"
        self.write_kubeconfig({"token": self.token})

    def write_kubeconfig(self, user, **cluster):
        config = {
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "clusters": [{"name": "mock", "cluster": {"server": self.url, **cluster}}],
            "users": [{"name": "mock", "user": user}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def client(self, node="n1", **timeouts):
        return ApiClient(ApiAccess(self.kubeconfig, node), **timeouts)

    def put(self, pod):
        """Adds or changes a pod, and returns its UID."""
        uid = pod["metadata"]["uid"]
        with self.changed:
            self.emit("MODIFIED" if uid in self.pods else "ADDED", pod)
            self.pods[uid] = pod
        return uid

    def delete(self, uid):
        with self.changed:
            self.emit("DELETED", self.pods.pop(uid))

    def emit(self, kind, item):
        with self.changed:
            item.setdefault("metadata", {})["resourceVersion"] = str(len(self.events) + 1)
            self.events.append(json.loads(json.dumps({"type": kind, "object": item})))
            self.changed.notify_all()

    def end_watches(self):
        with self.changed:
            self.watch_round += 1
            self.changed.notify_all()

    def go_down(self, status=503):
        """Refuses every request until `refusal` is None again."""
        self.refusal = status
        self.end_watches()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_down()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        query, watch_round = dict(parse_qsl(url.query)), api.watch_round
        api.requests.append((url.path, query))
        if api.is_silent:
            self.rfile.read()
        elif api.token and self.headers["Authorization"] != f"Bearer {api.token}":
            self.reply(401, {"message": "Unauthorized"})
        elif api.refusal:
            self.reply(api.refusal, {"message": "not now"})
        elif url.path in api.objects:
            self.reply(200, api.objects[url.path])
        elif not url.path.endswith("/pods"):
            self.reply(404, {"message": f"{url.path} not found"})
        elif query.get("watch"):
            with contextlib.suppress(OSError):
                self.watch(query, watch_round)
        else:
            self.list(query)

    def list(self, query):
        if "continue" in query and query.keys() & {"resourceVersion", "resourceVersionMatch"}:
            return self.reply(400, {"message": "a version is not allowed with continue"})
        if int(query.get("resourceVersion", 0)) > len(self.server.events):
            return self.reply(504, {"message": "Too large resource version"})
        with self.server.changed:
            pods = [each for each in self.server.pods.values() if _selects(query, each)]
            meta = {"resourceVersion": str(len(self.server.events))}
        start = int(query.get("continue", 0))
        if (end := start + int(query.get("limit", len(pods)))) < len(pods):
            meta["continue"] = str(end)
        return self.reply(200, {"metadata": meta, "items": pods[start:end]})

    def watch(self, query, watch_round):
        api, sent = self.server, int(query["resourceVersion"])
        timeout_s = int(query["timeoutSeconds"])
        self.reply(200)
        if sent < api.oldest_version:
            self.send({"type": "ERROR", "object": {"code": 410, "message": "too old"}})
            return
        while True:
            with api.changed:
                while sent == len(api.events) and api.watch_round == watch_round:
                    if not api.changed.wait(timeout_s if api.honours_timeouts else None):
                        return
                if api.watch_round != watch_round:
                    return
                events, sent = api.events[sent:], len(api.events)
            for event in events:
                if _selects(query, event["object"]):
                    self.send(event)

    def reply(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body is not None:
            self.send(body)

    def send(self, value):
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode() + b"\n")

    def log_message(self, *_):
        pass


def _selects(query, item):
    field, _, node = query.get("fieldSelector", "").partition("=")
    return field != "spec.nodeName" or item.get("spec", {}).get("nodeName", node) == node
