"""A web server on loopback for a folder, which may ask for a login or a query, and a small imitation of the hub."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import parse_qs, unquote

from huggingface_hub import constants, hf_api


@contextlib.contextmanager
def serving(answer, versions=True):
    """`answer(request)` gives a file's bytes, a value to send as JSON, or a status."""
    seen = SimpleNamespace(sent=0, paths=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found, status, headers = answer(self), 200, {}
            if isinstance(found, int):
                found, status, headers = b"", found, {"X-Error-Code": "EntryNotFound"}
            elif not isinstance(found, bytes):
                found = json.dumps(found).encode()
            elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                part = found[int(wanted[1]) : int(wanted[2]) + 1]
                headers = {"Content-Range": f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(found)}"}
                headers |= {"ETag": f'"{hashlib.md5(found).hexdigest()}"'} if versions else {}
                found, status = part, 206
            seen.sent += len(found)
            seen.paths.append(self.path)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(found)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(found)

        def do_POST(self):
            self.do_GET()

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        seen.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()


@contextlib.contextmanager
def as_the_hub(answer):
    """Also in the place of the hub client's default address, so that nothing leaves this machine."""
    with serving(answer) as server:
        address = f"http://{server.host}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        own = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        with (
            mock.patch.multiple(constants, **own, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True),
            mock.patch.object(hf_api.api, "endpoint", address),
            # transformers keeps its first client, whose dead address would stall every later test.
            mock.patch("transformers.utils.hub._hf_api", None, create=True),
        ):
            yield server


def folder_behind(folder, logins=(), queries=()):
    def answer(request):
        path, _, query = request.path.partition("?")
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if login not in logins and query not in queries:
            return 403
        return (folder / path[1:]).read_bytes() if (folder / path[1:]).is_file() else 404

    return answer


class Hub:
    """The dataset repository `team/rows`. Each commit is a dict of its files' bytes."""

    def __init__(self, files):
        self.commits = {}
        self.commit(files)

    def commit(self, files):
        self.newest = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.newest] = files

    def __call__(self, request):
        asked = re.fullmatch(r"(?:/api)?/datasets/team/rows(?:/([\w-]+)/([^/]+)/?(.*))?", request.path.split("?")[0])
        verb, revision, path = asked[1], asked[2], unquote(asked[3] or "")
        commit = self.newest if revision in (None, "main") else revision
        files = self.commits[commit]
        if verb in (None, "revision"):
            return {"id": "team/rows", "sha": commit}
        if verb == "resolve":
            return files.get(path, 404)
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries += [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        if verb == "paths-info":
            return [entry for entry in entries if entry["path"] in parse_qs(request.body.decode())["paths"]]
        if "recursive=true" in request.path.lower():
            return [entry for entry in entries if entry["path"].startswith(path and f"{path}/")] or 404
        return [entry for entry in entries if entry["path"].rpartition("/")[0] == path] or 404
