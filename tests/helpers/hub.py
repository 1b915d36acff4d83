"""A stand-in for the hub on loopback, which serves folders and counts what it sends."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.url = repositories, f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # the token, the path and the bytes of each
        self.outage = 0  # a status for every request
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.match(r"(?:/api/models)?/(\w+/\w+)/?(\w*)/?[^/?]*/?([^?]*)", self.path)
        folder = found and self.server.repositories.get(found[1])
        if self.server.outage or not folder:
            return self.send(
                self.server.outage or 404, b"", {} if self.server.outage else {"X-Error-Code": "RepoNotFound"}
            )
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if found[2] == "tree":
            listing = [{"type": "file", "path": x, "size": len(data), "oid": oid(data)} for x, data in files.items()]
            return self.send(200, json.dumps(listing).encode())
        if found[2] != "resolve":
            info = {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.send(200, json.dumps(info).encode())
        data = files[found[3]]
        headers = {"ETag": f'"{oid(data)}"', "X-Repo-Commit": COMMIT}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.send(200, data, headers)

    do_HEAD = do_GET

    def send(self, status, body, headers=None):
        sent = body * (self.command == "GET")
        self.server.requests.append(
            (self.headers.get("Authorization", "").removeprefix("Bearer "), self.path, len(sent))
        )
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()
