"""A Hugging Face hub on loopback, which serves folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_mock"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/revision/([^/?]+))?(\?.*)?", self.path)
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        if not (match := listing or download):
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        name, asked = match[1], match[2] or "main"
        if name not in self.server.repos:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if download and "gated" in name and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        revision = next((own for own in self.server.repos[name] if asked in (own, commit_of(own))), None)
        if revision is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder, headers = self.server.repos[name][revision], {"X-Repo-Commit": commit_of(revision)}
        if listing:
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
            return self.answer(
                200, {}, json.dumps({"id": name, "sha": commit_of(revision), "siblings": files}).encode()
            )
        if not (folder / match[3]).is_file():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        body = (folder / match[3]).read_bytes()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.answer(206, headers, body[int(part[1]) : int(part[2]) + 1])
        return self.answer(200, headers, body)

    def do_GET(self):
        if not self.headers["Range"]:
            self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(repos, cache):
    """`repos` has a folder for each name and revision. A name with "gated" in it takes `TOKEN`.

    The hub's `env` points a process at it, and `fetched` lists what was downloaded whole.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repos, hub.fetched = repos, []
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        hub.env |= {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
