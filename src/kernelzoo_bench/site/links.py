"""Where a commit's link leads."""

import re
from urllib.parse import urlsplit

from ..store.git import GitError, Repository

_COMMIT_PATHS = {"github.com": "commit", "gitlab.com": "-/commit", "codeberg.org": "commit"}


def commit_url(configured: str | None, repository: Repository | None) -> str:
    """Return a web address or nothing, since any other scheme could run as script in a link."""
    if configured and re.match(r"(?i)https?://[^\s\"'<>]+$", configured):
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
