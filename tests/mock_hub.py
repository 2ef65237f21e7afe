"""A hub on this machine, with just the calls that pushing a model and fetching it make."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, USER, COMMIT = "hf_test", "me", "a" * 40


class Hub(ThreadingHTTPServer):
    """`repos` has each one's files, and `private` its privacy. If it `is_broken`, commits fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs, self.is_broken = {}, {}, {}, False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, repo, folder, private=False):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.private[repo] = private


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, text in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path == "/api/whoami-v2":
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
            return self.answer({"name": USER}) if is_known else self.answer({"error": "Who?"}, 401)
        found = re.match(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/[^/]+/(.*))?", path)
        if not found or found[1] not in hub.repos:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        files = hub.repos[found[1]]
        if "/tree/" in path:
            return self.answer([])
        if found[2] is None:
            facts = {"id": found[1], "private": hub.private[found[1]], "sha": COMMIT}
            return self.answer(facts | {"siblings": [{"rfilename": name} for name in files]})
        if (content := files.get(found[2])) is None:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        return self.answer(content, ETag=hashlib.sha256(content).hexdigest(), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.answer({})

    def do_POST(self):
        hub, lines = self.server, [*map(json.loads, self.body().splitlines())]
        if self.path == "/api/repos/create":
            repo = f"{lines[0]['organization']}/{lines[0]['name']}"
            is_private = lines[0].get("private") or lines[0].get("visibility") == "private"
            hub.repos.setdefault(repo, {}), hub.private.setdefault(repo, is_private)
            return self.answer({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            names = [file["path"] for file in lines[0]["files"]]
            modes = {
                n: "lfs" if n.endswith((".safetensors", ".gguf")) else "regular" for n in names
            }
            files = [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]
            return self.answer({"files": files})
        if self.path.endswith("/objects/batch"):
            for blob in lines[0]["objects"]:
                blob["actions"] = {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}
            return self.answer({"transfer": "basic", "objects": lines[0]["objects"]})
        if not (found := re.match("/api/models/(.*)/commit/", self.path)):
            return self.answer({})
        if hub.is_broken:
            return self.answer({"error": "The quota is used up"}, 400)
        for file in (line["value"] for line in lines[1:]):
            content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            hub.repos[found[1]][file["path"]] = content
        url = f"{hub.url}/{found[1]}/commit/{COMMIT}"
        return self.answer({"commitUrl": url, "commitOid": COMMIT})
