"""A branch's commits, their order, and which of them a step can belong to."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

from ...schema.units import counted
from ...store.git import Repository
from ...store.results import Result, Results

_MOST_NAMED = 8


@dataclass(frozen=True)
class Span:
    """The commits that can have brought a step, oldest first."""

    commits: tuple[str, ...]
    suspects: tuple[str, ...] | None
    """Those that change the package, or None if that is unknown."""

    @property
    def named(self) -> tuple[str, ...]:
        """The commits worth showing by name."""
        return self.commits if len(self.commits) == 1 else (self.suspects or ())[-_MOST_NAMED:]

    @property
    def text(self) -> str:
        """It introduces `named`, and is empty where that is the only commit."""
        if len(self.commits) == 1:
            return ""
        text = f"One of {len(self.commits)} commits, up to {self.commits[-1][:8]}"
        if self.suspects is None:
            return text
        if len(self.suspects) <= 1:
            return f"{text}; {'only one' if self.suspects else 'none'} changes the package"
        newest = f", the newest {_MOST_NAMED}" * (len(self.suspects) > _MOST_NAMED)
        return f"{text}; {counted(len(self.suspects), 'commit')} change the package{newest}"


@dataclass(frozen=True)
class Branch:
    name: str
    """Empty where there is no repository."""
    subjects: Mapping[str, str]
    """Of its commits, oldest first."""
    parents: Mapping[str, str]
    """Each commit's first."""
    touching: Set[str] | None = None
    """The commits that change the package, if it is known which folder that is."""

    @classmethod
    def at(cls, name: str, tip: str, repository: Repository, source_paths: Sequence[str]) -> Self:
        # Under a wrong name for the package, no commit would seem to change it.
        touching = repository.touching(tip, source_paths) if source_paths else None
        return cls(name, repository.ancestors(tip), repository.first_parents(tip), touching or None)

    @classmethod
    def by_date(cls, results: Results) -> Self:
        """Stand in for a repository."""
        subjects = dict.fromkeys((result.commit for result in results.results), "")
        return cls("", subjects, {own: parent for parent, own in pairwise(subjects)})

    @cached_property
    def place(self) -> dict[str, int]:
        return {commit: number for number, commit in enumerate(self.subjects)}

    @cached_property
    def tip(self) -> str:
        return list(self.subjects)[-1]

    @cached_property
    def line(self) -> set[str]:
        """The tip and its first parents. Other commits came with a merge."""
        return set(self.back_to(None, self.tip))

    def back_to(self, good: str | None, bad: str) -> list[str]:
        """Return `bad` and its first parents, newest first, as far as they follow `good`."""
        found, limit = [bad], self.place.get(good or "", -1)
        while (parent := self.parents.get(found[-1])) and self.place.get(parent, -1) > limit:
            found.append(parent)
        return found

    def span(self, commits: Sequence[str]) -> Span:
        touching = self.touching
        return Span(
            tuple(commits), None if touching is None else tuple(c for c in commits if c in touching)
        )

    def first_from(self, commit: str, results: Sequence[Result]) -> int:
        """Return the index of the first of `results` at or after `commit`, or their number."""
        return bisect_left(results, self.place[commit], key=lambda r: self.place[r.commit])
