"""A name node that follows Hadoop's WebHDFS manual."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

FILES = {"/d/a b+c%é?": 250, "/d/empty": 0, "/d/sub/coded": 100, "/d/x": 10, "/d/y": 10}
BLOCK = 100


class NameNode(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        path, query = unquote(url.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        server.asked.append(query)
        files = server.files
        if server.redirect:
            self._send(307, "", {"Location": server.redirect + self.path})
        elif server.passing.get(query["op"]):
            self._send(*server.passing[query["op"]].pop())
        elif server.reply:
            self._send(*server.reply)
        elif server.is_old and query["op"] in ("GETFILEBLOCKLOCATIONS", "LISTSTATUS_BATCH"):
            self._send(400, fault("IllegalArgumentException", 'Invalid value for parameter "op"'))
        elif not any(file == path or file.startswith(path.rstrip("/") + "/") for file in files):
            self._send(404, fault("FileNotFoundException", f"File does not exist: {path}"))
        elif query["op"] == "OPEN":
            self._send(200, files[path][int(query["offset"]) :][: int(query["length"])])
        else:
            self._send(200, json.dumps(answer(files, server.block, path, query)))

    def _send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def fault(name, message=""):
    return json.dumps({"RemoteException": {"exception": name, "message": message}})


def status_of(files, path):
    coded = {"ecBit": True, "ecPolicy": "RS-6-3-1024k"} if path.endswith("coded") else {}
    kind = "FILE" if path in files else "DIRECTORY"
    return {
        "pathSuffix": path.rpartition("/")[2],
        "type": kind,
        "length": len(files.get(path, "")),
    } | coded


def answer(files, block, path, query):
    if query["op"] == "GETFILESTATUS":
        return {"FileStatus": status_of(files, path) | {"pathSuffix": ""}}
    if query["op"].startswith("LISTSTATUS"):
        folder = path.rstrip("/") + "/"
        names = sorted(
            {f.removeprefix(folder).split("/")[0] for f in files if f.startswith(folder)}
        )
        rest = [status_of(files, folder + n) for n in names if n > query.get("startAfter", "")]
        if query["op"] == "LISTSTATUS":
            return {"FileStatuses": {"FileStatus": rest}}
        page = {"FileStatuses": {"FileStatus": rest[:2]}}
        return {"DirectoryListing": {"partialListing": page, "remainingEntries": len(rest[2:])}}
    start, end = int(query["offset"]), int(query["offset"]) + int(query["length"])
    starts = range(start - start % block, end, block)
    spans = [(at, min(block, len(files[path]) - at)) for at in starts]
    if query["op"] == "GET_BLOCK_LOCATIONS":
        nodes = [{"hostName": "dn1", "ipAddr": "10.0.0.1"}]
        blocks = [
            {"startOffset": at, "block": {"numBytes": n}, "locations": nodes} for at, n in spans
        ]
        return {"LocatedBlocks": {"locatedBlocks": blocks}}
    blocks = [
        {"offset": at, "length": n, "hosts": ["dn1"], "names": ["10.0.0.1:1"]} for at, n in spans
    ]
    return {"BlockLocations": {"BlockLocation": blocks}}


def content_of(path):
    return "".join(f"{at:09}," for at in range(0, FILES[path], 10))


@contextlib.contextmanager
def serving_hdfs(*, is_old=False, reply=None, redirect=None, files=None, block=BLOCK):
    with ThreadingHTTPServer(("127.0.0.1", 0), NameNode) as server:
        server.is_old, server.reply, server.redirect, server.asked = is_old, reply, redirect, []
        server.files, server.block = files or {path: content_of(path) for path in FILES}, block
        server.passing = {}  # By operation, the replies that its next requests get.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
