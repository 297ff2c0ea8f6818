"""Keep one comment on a GitHub pull request up to date."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ..schema.errors import UserError
from . import http

_MARK = "<!-- kernelzoo check -->"
_MOST_CHARACTERS = 65_536
_CUT = "\n\n(The rest is in the job's summary.)"
_PAGE_SIZE, _MOST_PAGES = 100, 100
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class GitHub:
    issues_url: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        for name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_API_URL"):
            if not environ.get(name):
                raise UserError(f"{name} is not set, as it would be in a GitHub Actions step")
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository := environ["GITHUB_REPOSITORY"]):
            raise UserError(f"GITHUB_REPOSITORY is {repository!r}; expected OWNER/NAME")
        api = environ["GITHUB_API_URL"].rstrip("/")
        return cls(f"{api}/repos/{repository}/issues", environ["GITHUB_TOKEN"].strip())

    def keep_comment(self, number: int, text: str) -> str:
        """Return what was done."""
        body = f"{_MARK}\n{text}"
        if len(body) > _MOST_CHARACTERS:
            body = body[: _MOST_CHARACTERS - len(_CUT)] + _CUT
        try:
            if not (old := self._ours(number)):
                try:
                    self._ask("POST", f"{number}/comments", {"body": body})
                    return "Added"
                except http.HttpError as error:
                    if error.status and error.status < 500:
                        raise
                    if not self._ours(number):  # It may have been added all the same.
                        self._ask("POST", f"{number}/comments", {"body": body})
                    return "Added"
            if old["body"] == body:
                return "Kept"
            self._ask("PATCH", f"comments/{int(old['id'])}", {"body": body})
        except http.HttpError as error:
            hint = ' The job needs "pull-requests: write".' * (error.status in (401, 403, 404))
            raise UserError(f"GitHub did not take the comment: {error}.{hint}") from None
        return "Updated"

    def _ours(self, number: int) -> Any:
        """Anyone can copy the mark, but only an app's comment can be ours."""
        for page in range(1, _MOST_PAGES + 1):
            reply = self._ask("GET", f"{number}/comments?per_page={_PAGE_SIZE}&page={page}")
            try:
                comments = json.loads(reply)
                marked = [own for own in comments if (own["body"] or "").startswith(_MARK)]
                ours = [own for own in marked if (own["user"] or {}).get("type") == "Bot"]
            except (ValueError, KeyError, TypeError):
                raise http.HttpError("its list of comments makes no sense", 200) from None
            if ours or len(comments) < _PAGE_SIZE:
                return ours[0] if ours else None
        return None

    def _ask(self, method: str, path: str, body: object = None) -> bytes:
        headers = {"Authorization": f"Bearer {self.token}", "Accept": "application/vnd.github+json"}
        url, repeatable = f"{self.issues_url}/{path}", method != "POST"
        return http.request(
            method, url, body, headers, patience_seconds=_PATIENCE_SECONDS, repeatable=repeatable
        )
