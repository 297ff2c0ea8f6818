"""A history's steps as terminal text, Markdown or JSON."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

from ..history import findings, markup
from ..history.changes import Change, History
from ..history.findings import Effect, Finding
from ..history.steps import LEAST_POINTS
from .check_formats import FORMAT, strict_json

_UNCONFIRMED = "Only the newest commit shows this. `kernelzoo bisect` can confirm it."


@dataclass(frozen=True)
class Story:
    history: History
    subjects: dict[str, str]
    notes: list[str]

    @property
    def exit_code(self) -> int:
        if any(change.outcome in ("slower", "failing") for change in self.history.changes):
            return 1
        return 0 if self.history.judged else 2

    @property
    def summary(self) -> str:
        history = self.history
        counts = Counter(change.outcome for change in history.changes).most_common()
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no steps"
        short = f" {history.too_short} more have too few points; a timing needs {LEAST_POINTS}."
        return f"Judged {history.judged} series: {tally}.{short if history.too_short else ''}"

    def chapters(self) -> Iterator[tuple[str, list[Finding]]]:
        """One for each commit on each machine, oldest first."""
        by_commit = defaultdict(list)
        for change in self.history.changes:
            by_commit[change.first_after].append(change)
        for result in sorted(by_commit, key=lambda r: (r.machine, r.environment, r.date_ms)):
            subject = f' "{text}"' if (text := self.subjects.get(result.commit)) else ""
            title = f"{result.commit[:8]}{subject} on {result.machine} ({result.environment})"
            yield title, findings.grouped(map(_effect, by_commit[result]))


def _effect(change: Change) -> Effect:
    note = f"measured before at {change.last_before.commit[:8]}"
    if change.newest and change.outcome == "slower":
        note += f". {_UNCONFIRMED}"
    return Effect(
        change.outcome, change.subject, change.figure, change.ratio, [*change.causes], note
    )


def as_table(story: Story) -> str:
    chapters = [
        "\n".join([title, *map(markup.plain_finding, found)]) for title, found in story.chapters()
    ]
    return markup.plain("\n\n".join([*chapters, *story.notes, story.summary]))


def as_markdown(story: Story) -> str:
    blocks = [f"## {markup.escape(story.summary)}", *map(markup.escape, story.notes)]
    for title, found in story.chapters():
        blocks += [f"### {markup.escape(title)}", "\n".join(map(markup.markdown_finding, found))]
    return "\n\n".join(blocks)


def as_json(story: Story) -> str:
    changes = [
        {name: value for name, value in vars(change).items() if name != "series"}
        | {
            "machine": change.first_after.machine,
            "environment": change.first_after.environment,
            "last_before": change.last_before.commit,
            "first_after": change.first_after.commit,
            "causes": [asdict(cause) for cause in change.causes],
        }
        for change in story.history.changes
    ]
    verdict = {"exit_code": story.exit_code, "summary": story.summary, "notes": story.notes}
    return strict_json({"format": FORMAT, **verdict, "changes": changes})


FORMATS: dict[str, Callable[[Story], str]] = {
    "table": as_table,
    "markdown": as_markdown,
    "json": as_json,
}
