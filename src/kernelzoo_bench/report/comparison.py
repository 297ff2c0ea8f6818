"""What `asv compare` prints: the verdict, what moved, and a count of the rest."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median

from tabulate import tabulate

from ..regression.history.comparison import OUTCOMES, Row, StoredComparison
from ..schema import units
from ..schema.metrics import LATENCIES, metric_named
from ..schema.timing_warnings import caveats, run_warnings
from . import markup
from .origins import copies, earlier_peers

MARKS = {"failing": "!", "slower": "+", "faster": "-", "fixed": "*", "undecided": "?"}
MARKS |= {"accepted": "~", "retired": "~", "environment": "~", "unchanged": ""}
_WORDS = {"environment": "the machine's", "skipped": "now skipped", "retired": "removed since"}
_MOVED = ("failing", "slower", "accepted", "faster", "fixed")
_MOST_UNDECIDED_ROWS = 8
_MOST_LISTED = 3
_MOST_SUITES = 6


def summary(comparison: StoredComparison, names: Mapping[str, str]) -> str:
    """`names` has what the user called each commit."""
    blocks = [
        "\n".join([_verdict(comparison), *_sides(comparison, names)]),
        _moved(comparison),
        *map(markup.plain_finding, comparison.findings),
        "\n".join(markup.span_lines(comparison.span, comparison.branch)) if comparison.span else "",
        "\n".join(_undecided(comparison)),
        "\n".join(_notes(comparison)),
    ]
    return markup.fitted("\n\n".join(filter(None, blocks)))


def listing(comparison: StoredComparison, sort: str, split: bool) -> str:
    """Every benchmark, laid out as stock asv does."""
    rows = sorted(comparison.rows, key=lambda row: row.trend.key.benchmark if row.trend else "~")
    if sort == "ratio":
        rows.sort(key=lambda row: -(row.ratio or 0))
    several = len({row.environment for row in rows}) > 1
    moved = {(r.subject, r.outcome) for r in rows if r.counts}
    groups: dict[str, list[list[str]]] = {}
    for row in sorted(rows, key=lambda row: OUTCOMES.index(row.outcome) * split):
        mark = MARKS.get(row.outcome, "x")
        if not row.counts and mark in ("+", "-") and row.trend:
            mark = mark if (row.trend.key.case, row.outcome) in moved else "~"
        name = row.trend.key.name if row.trend else f"{row.subject} compiled code"
        cells = [mark, *_values(row), f"{row.ratio:.2f}" if row.ratio is not None else "n/a"]
        title = _word(row.outcome).capitalize() if split else "All benchmarks"
        groups.setdefault(title, []).append([*cells, name + f" [{row.environment}]" * several])
    sides = [
        f"{n} [{r.commit[:8]}]"
        for n, r in (("Before", comparison.base), ("After", comparison.head))
    ]
    header = ["Change", *sides, "Ratio", "Benchmark (Parameter)"]
    tables = (
        f"{title}:\n\n{tabulate(own, header, tablefmt='github', disable_numparse=True)}"
        for title, own in groups.items()
    )
    return markup.plain("\n\n".join(tables))


def _word(outcome: str, row: Row | None = None) -> str:
    if row and not metric_named(row.metric).is_time:
        return {"slower": "worse", "faster": "better"}.get(outcome, _word(outcome))
    return _WORDS.get(outcome, outcome)


def _verdict(comparison: StoredComparison) -> str:
    words = Counter(_word(own[0].outcome, own[0]) for own in comparison.cases)
    tally = ", ".join(f"{count} {word}" for word, count in words.items())
    verdict = ("Passed", "Failed", "Nothing could be compared")[comparison.exit_code]
    return f"{verdict}: {tally}." if tally else f"{verdict}."


def _sides(comparison: StoredComparison, names: Mapping[str, str]) -> Iterator[str]:
    head, base = (
        f"{name} ({r.commit[:8]})" if (name := names.get(r.commit)) else r.commit[:8]
        for r in (comparison.head, comparison.base)
    )
    subject = comparison.branch.subjects.get(comparison.head.commit, "")
    yield f'{head} "{subject}" against {base}' if subject else f"{head} against {base}"
    old, new = (
        sorted({run.card_id for run in side.journal.measured_under.values() if run.card_id})
        for side in (comparison.base, comparison.head)
    )
    cards = ", ".join(old) if old == new else f"{', '.join(old) or '?'} → {', '.join(new) or '?'}"
    first, second = comparison.base, comparison.head
    if first.machine != second.machine:
        yield f"Two machines, so the differences may be theirs: {first.machine} → {second.machine}"
    else:
        yield f"Machine: {second.machine}" + f", card {cards}" * bool(cards)
    if first.environment != second.environment:
        yield f"Two environments: {first.environment} → {second.environment}"
    for side in dict.fromkeys((first, second)):
        yield from copies(side.commit, side.journal, side.journal.cases)


def _values(row: Row) -> list[str]:
    unit = row.trend.traits.get("unit", "") if row.trend else ""
    return [
        "failed" if value is None else "n/a" if math.isnan(value) else units.quantity(value, unit)
        for value in (row.before, row.after)
    ]


def _moved(comparison: StoredComparison) -> str:
    """A row for each case, with the metric that decided it."""
    leading = [own[0] for own in comparison.cases]
    unsure = [row for row in leading if row.outcome == "undecided" and row.past_threshold]
    shown = [row for row in leading if row.outcome in _MOVED] + unsure[:_MOST_UNDECIDED_ROWS]
    several = len({row.environment for row in leading}) > 1
    rows = [
        [
            _word(row.outcome, row),
            units.percent(row.ratio) if row.ratio is not None else "",
            *(_values(row) if row.trend else ["", ""]),
            row.metric.replace("_", " "),
            row.subject + f" [{row.environment}]" * several,
        ]
        for row in sorted(shown, key=lambda row: row.rank)
    ]
    if not rows:
        return ""
    header = ["verdict", "change", "before", "after", "metric", "case"]
    taken = sum(max(len(header[n]) + 2, *(len(row[n]) for row in rows)) + 2 for n in range(5))
    return tabulate(
        rows,
        header,
        disable_numparse=True,
        colalign=("left", "right", "right", "right", "left", "left"),
        maxcolwidths=[None] * 5 + [max(20, markup.WIDTH - taken)],
    )


def _undecided(comparison: StoredComparison) -> Iterator[str]:
    rows = [own[0] for own in comparison.cases if own[0].outcome == "undecided"]
    if not rows:
        return
    metrics = Counter(row.metric.replace("_", " ") for row in rows)
    which = ", ".join(f"{metric} of {count}" for metric, count in metrics.most_common())
    yield f"Undecided: {which}. These runs cannot tell a change of that size from noise."
    for text in dict.fromkeys(c.text for row in rows for c in row.causes if c.kind == "noise"):
        yield f"For some, {text}."
    commits = [side.commit[:8] for side in (comparison.base, comparison.head)]
    cases = [
        row.trend.key.case for row in rows if row.trend and row.trend.traits.get("kernel_case")
    ]
    plain = [row.subject for row in rows if row.trend and not row.trend.traits.get("kernel_case")]
    if comparison.base.setting != comparison.head.setting:
        if comparison.base.machine == comparison.head.machine and cases:
            yield "`kernelzoo check --base-with REQ --head-with REQ` measures both side by side."
        return
    if cases:
        yield "To settle that:"
        yield from _command(["kernelzoo", "check", *commits], cases)
    if plain:
        yield "To measure the plain benchmarks again, in turns:"
        yield from _command(["asv", "continuous", "--interleave-rounds", *commits], plain)


def _command(words: list[str], names: list[str]) -> Iterator[str]:
    """Name the cases if they are few, or else their suites or modules."""
    for patterns in (
        [f"^{re.escape(name)}$" for name in names],
        [f"^{re.escape(name.partition('(')[0])}\\b" for name in names],
        [f"^{re.escape(name.partition('.')[0])}\\." for name in names],
        [],
    ):
        readable = (
            pattern.replace("\\ ", " ").replace("'", ".") for pattern in dict.fromkeys(patterns)
        )
        options = [f"-b {shlex.quote(pattern)}" for pattern in readable]
        if len(options) <= _MOST_SUITES and all(len(own) < markup.WIDTH - 8 for own in options):
            break
    line = "  " + " ".join(words)
    for option in options:
        if len(line) + len(option) + 3 > markup.WIDTH:
            yield f"{line} \\"
            line = "   "
        line += f" {option}"
    yield line


def _notes(comparison: StoredComparison) -> Iterator[str]:
    leading = [own[0] for own in comparison.cases]
    if moved := [row for row in leading if row.outcome == "environment"]:
        metrics = ", ".join(dict.fromkeys(row.metric.replace("_", " ") for row in moved))
        why = Counter(c.text for row in moved for c in row.causes if c.kind == "machine")
        reason = f" ({why.most_common(1)[0][0].partition(':')[0]})" if why else ""
        yield f"The machine's doing: {metrics} of {units.counted(len(moved), 'case')}{reason}."
    skips = Counter(r.causes[0].text if r.causes else "" for r in leading if r.outcome == "skipped")
    for reason, count in skips.most_common(_MOST_LISTED):
        yield f"Now skipped: {units.counted(count, 'case')}{reason and f', {reason}'}."
    yield from _not_compared(comparison, [r for r in leading if r.outcome == "not compared"])
    rows = [r for r in comparison.rows if r.trend and r.seen and r.counts]
    for metric in (*LATENCIES, metric_named("time")):
        if seen := [row.seen for row in rows if row.metric == metric.name]:
            size = units.percent(1 + median(seen))[1:]
            name = metric.name.replace("_", " ")
            yield f"Could have seen a change in {name} of {size} in the median case."
    warnings = [
        warning
        for side in (comparison.base, comparison.head)
        if side.journal.conditions
        for warning in run_warnings(side.journal.conditions, [*side.journal.cases.values()])
        if "busy" in warning
    ]
    yield from dict.fromkeys(warnings)
    for side in dict.fromkeys((comparison.base, comparison.head)):
        yield from earlier_peers(side.journal.cases.values(), side.commit)
    yield from caveats(comparison.head.journal.cases.values())[:_MOST_LISTED]
    yield from comparison.notes[:_MOST_LISTED]
    if len(comparison.notes) > _MOST_LISTED:
        yield f"{units.counted(len(comparison.notes) - _MOST_LISTED, 'more file')} skipped."
    if comparison.exit_code == 2:
        commits = " ".join(side.commit[:8] for side in (comparison.base, comparison.head))
        yield "The commits share no measured benchmark of the same version."
        yield f"Measure both with: asv continuous {commits}"


def _not_compared(comparison: StoredComparison, rows: list[Row]) -> Iterator[str]:
    def has(value: float | None) -> bool:
        return value is None or not math.isnan(value)

    for side, own in (
        (comparison.base, [row for row in rows if has(row.before) and not has(row.after)]),
        (comparison.head, [row for row in rows if has(row.after) and not has(row.before)]),
    ):
        if own:
            suites = list(dict.fromkeys(row.subject.partition("(")[0] for row in own))
            more = f" and {len(suites) - _MOST_LISTED} more" * (len(suites) > _MOST_LISTED)
            what = f"{units.counted(len(own), 'case')} of {', '.join(suites[:_MOST_LISTED])}{more}"
            yield f"Measured only at {side.commit[:8]}: {what}."
