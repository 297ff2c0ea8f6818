"""The addresses of commits, and of the site itself."""

import re
from urllib.parse import urlsplit

from ..schema.errors import UserError
from ..store.git import GitError, Repository

_COMMIT_PATHS = {"github.com": "commit", "gitlab.com": "-/commit", "codeberg.org": "commit"}


def is_web_address(text: str) -> bool:
    return bool(re.fullmatch(r"(?i)https?://[^\s\"'<>]+", text))


def site_url(given: str, setting: str) -> str:
    """Return the address of the site's folder, which ends with a slash."""
    if given and not (is_web_address(given) and not re.search(r"[?#()]", given)):
        raise UserError(
            f"{setting} is {given!r}; expected the site's address, as https://host/path/"
        )
    return given and given.removesuffix("index.html").rstrip("/") + "/"


def commit_url(configured: str | None, repository: Repository | None) -> str:
    """Return a web address or nothing, since any other scheme could run as script in a link."""
    if configured and is_web_address(configured):
        return configured
    try:
        remote = repository.git("remote", "get-url", "origin") if repository else ""
        parts = urlsplit(remote if "://" in remote else f"ssh://{remote.replace(':', '/', 1)}")
    except (GitError, ValueError):
        return ""
    path = parts.path.strip("/").removesuffix(".git")
    if parts.hostname in _COMMIT_PATHS and re.fullmatch(r"[\w./-]+", path):
        return f"https://{parts.hostname}/{path}/{_COMMIT_PATHS[parts.hostname]}/"
    return ""
