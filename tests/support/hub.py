"""A stand-in for the Hub's upload API, on loopback, for the real client to talk to."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_writer"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = "/".join(self.path.partition("?")[0].split("/")[3:5])
        repo = self.server.repos[name]
        if "/tree/" in self.path:
            files = (
                {"type": "file", "path": path, "size": 1, "oid": "0"} for path in repo["files"]
            )
            return self._answer(list(files))
        return self._answer({"id": name, "private": repo["private"]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "validate-yaml" in self.path:
            return self._answer({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._answer({"error": "Invalid credentials"}, 401)
        if "/commit/" in self.path:
            return self._commit("/".join(self.path.split("/")[3:5]), body)
        asked = json.loads(body)
        if "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self._answer(
                {"files": [{"path": one["path"], **modes} for one in asked["files"]]}
            )
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, {"private": private, "files": {}})
        return self._answer({"url": f"{self.server.address}/{name}"}, status)

    def _commit(self, name, body):
        files = self.server.repos[name]["files"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        self._answer({"commitUrl": f"{self.server.address}/{name}/commit/1", "commitOid": "1"})

    def _answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_hub():
    """Yields the server, with its `address` and its `repos`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.address, server.repos = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
