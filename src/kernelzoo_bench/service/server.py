"""Serve the site by its path, so that each publication shows without a restart."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any


class _Handler(SimpleHTTPRequestHandler):
    timeout = 60

    def send_head(self) -> Any:
        site = Path(self.directory)
        if not (site / "index.html").exists():
            return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "Nothing is published yet")
        parts = Path(self.translate_path(self.path)).relative_to(site).parts
        if any(part.startswith(".") or "\0" in part for part in parts):  # Such as a kept .git.
            return self.send_error(HTTPStatus.NOT_FOUND)
        return super().send_head()

    def list_directory(self, path: object) -> None:
        self.send_error(HTTPStatus.NOT_FOUND)

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def log_message(self, *arguments: Any, **options: Any) -> None:
        """The service's own log is about commits."""


@contextmanager
def serving(site: Path, host: str, port: int) -> Iterator[str]:
    """Yield the address. Raises `OSError` if it cannot be had."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, port), partial(_Handler, directory=str(site))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}/"
        finally:
            server.shutdown()
