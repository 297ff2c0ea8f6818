"""A server on loopback that keeps its requests, and answers as a test tells it to."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

HANG_UP = (None, {})


@dataclass
class Request:
    method: str
    path: str
    headers: Any
    body: Any


@dataclass
class Server:
    url: str = ""
    requests: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    """A status and headers for each of the next requests."""

    def answer(self, request):
        return (*self.refusals.pop(0), "") if self.refusals else (200, {}, self.accept(request))

    def accept(self, request):
        return "ok"

    def take(self):
        bodies, self.requests = [request.body for request in self.requests], []
        return bodies


@dataclass
class GitHub(Server):
    comments: list = field(default_factory=list)

    @property
    def environ(self):
        return {"GITHUB_API_URL": self.url, "GITHUB_TOKEN": "SECRET", "GITHUB_REPOSITORY": "a/b"}

    def add(self, body, kind):
        self.comments.append({"id": len(self.comments), "body": body, "user": {"type": kind}})

    def accept(self, request):
        assert request.headers["Authorization"] == "Bearer SECRET"
        path = request.path.removeprefix("/repos/a/b/issues/")
        if request.method == "GET":
            page = int(path.removeprefix("7/comments?per_page=100&page="))
            return self.comments[100 * page - 100 : 100 * page]
        assert len(request.body["body"]) <= 65_536
        if request.method == "POST":
            assert path == "7/comments"
            self.add(request.body["body"], "Bot")
        else:
            self.comments[int(path.removeprefix("comments/"))] |= request.body
        return {}


@contextmanager
def serving(server):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            server.requests.append(request := Request(self.command, self.path, self.headers, body))
            status, headers, reply = server.answer(request)
            if status:
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PATCH = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()
