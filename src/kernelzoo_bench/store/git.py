"""What git says of a repository's commits."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..schema.errors import UserError


class GitError(UserError):
    """The message says what is missing."""


@dataclass(frozen=True)
class Repository:
    path: Path

    def git(
        self,
        *arguments: str,
        timeout_seconds: float | None = None,
        text: str = "",
        **variables: str,
    ) -> str:
        try:
            done = subprocess.run(
                ["git", "-C", str(self.path), *arguments],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                input=text,
                env=os.environ | {"GIT_TERMINAL_PROMPT": "0"} | variables,
                timeout=timeout_seconds,
            )
        except FileNotFoundError:
            raise GitError("git is not installed") from None
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took over {timeout_seconds:g} s") from None
        if done.returncode:
            raise GitError(f"git {arguments[0]} in {self.path}: {done.stderr.strip()}")
        return done.stdout.strip()

    def commit(self, revision: str) -> str:
        self.git("rev-parse", "--git-dir")
        try:
            return self.git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            raise GitError(f"{revision!r} is not a commit of the repository {self.path}") from None

    def find(self, revision: str) -> str | None:
        try:
            return self.commit(revision)
        except GitError:
            return None

    def contains(self, commit: str, ancestor: str) -> bool:
        return not self.git("rev-list", "-1", ancestor, f"^{commit}", "--")

    def subject(self, commit: str) -> str:
        return self.git("log", "-1", "--format=%s", commit)

    def ancestors(self, commit: str) -> dict[str, str]:
        """Return the subjects of a commit and all before it, oldest first."""
        order = ("--reverse", "--date-order", "--no-show-signature")
        lines = self.git("log", *order, "--format=%H %s", commit, "--").split("\n")
        return dict(line.partition(" ")[::2] for line in lines)

    def first_parents(self, commit: str) -> dict[str, str]:
        """Return the first parent of a commit and of all before it. A root has none."""
        lines = map(str.split, self.git("rev-list", "--parents", commit, "--").splitlines())
        return {own: parents[0] for own, *parents in lines if parents}

    def touching(self, commit: str, paths: Sequence[str]) -> set[str]:
        """Return those of a commit's past that change `paths`, with the merges that do."""
        anywhere = self.git("rev-list", "--full-history", "--no-merges", commit, "--", *paths)
        return {*anywhere.split(), *self.line(commit, paths)}

    def line(self, revisions: str, paths: Sequence[str] = ()) -> list[str]:
        """Return a range's first parents, oldest first. With `paths`, those that touch them."""
        options = ("--first-parent", "--reverse", "--end-of-options")
        return self.git("rev-list", *options, revisions, "--", *paths).split()
