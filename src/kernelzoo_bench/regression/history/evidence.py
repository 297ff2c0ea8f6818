"""What stored results say about a change in one series, as evidence for the verdict.

The margin is the larger of two estimates of the noise:

- How far runs of the same code are known to differ, on one card or on two, together with the spread
  of these runs' own samples.
- How far this series' nearby runs of the same code have differed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import Literal

from ...schema import derive
from ...schema.comparisons import Cause
from ...schema.metrics import HOST_CLOCK_REPEATS_WITHIN
from ...schema.records import Conditions, Measurement, is_cpu
from ...schema.traces import Trace, kernel_seconds
from ...store.results import Result
from .. import causes
from ..controls import control_changes, peers_effect
from ..verdict import Answer, Code, Evidence, decide
from .shifts import Shift, SuiteShifts, is_plain_timing
from .trends import Trend

NEAREST_POINTS = 5
SHARED = Cause("suite", "", "most of the suite moved with it, to a level not seen before")

_NEARBY_POINTS = 15
_LEAST_REPEATS = 4
# The median absolute value of a normal distribution, in deviations.
_MEDIAN_DEVIATIONS = 0.675
# A margin rules out nearly every false alarm. This share of it holds 19 times in 20.
_DOUBT_SHARE = 0.5
_TRACED_SHARE = 0.25
_LEAST_FLIPS, _FLIP_OVER_NOISE = 5, 5
_BY_KERNELS = ("device_time", "wall_time")
_LIBRARIES = ("torch", "triton", "cuda")
_SEEN_BEFORE = Cause("machine", "", "most of the suite moved with it, back to a level seen before")
_BEYOND_THE_SUITE = Cause("beyond", "", "most of the suite moved with it, but by less")
_UNTRACED = Cause("untraced", "", "a run has no trace; `kernelzoo check` can find the cause")
_IDENTICAL = Cause("machine", "", "both commits have the same package")
_FLIPS = Cause("noise", "", "the series keeps flipping between these two levels")
_NO_DIRECTION = Cause("noise", "", "benchmarks.json does not say whether higher is better")


@dataclass(frozen=True)
class Level:
    """One run, or several in a row between which nothing changed."""

    results: Sequence[Result]
    value: float


@dataclass(frozen=True)
class Judged:
    verdict: Answer
    before: Level
    after: Level
    evidence: Evidence
    remarks: tuple[Cause, ...] = ()

    @property
    def ratio(self) -> float | None:
        old, new = self.before.value, self.after.value
        return None if min(old, new) < 0 else new / old if old else math.inf if new else 1

    @property
    def across(self) -> bool:
        """Whether the two sides are of different environments or machines."""
        return self.before.results[-1].setting != self.after.results[0].setting

    @property
    def outcome(self) -> Answer | Literal["upgrade"]:
        return "upgrade" if self.moved and self.across else self.verdict

    @property
    def moved(self) -> bool:
        return self.verdict in ("slower", "faster")


class Scales:
    """Weighs any two levels of one series."""

    def __init__(self, trend: Trend, shifts: SuiteShifts) -> None:
        self.trend, self._shifts = trend, shifts
        self._results = list(trend.points)
        self._index = {result: number for number, result in enumerate(self._results)}
        self._past: dict[tuple[Result, bool], float | None] = {}
        self._recompiled: dict[tuple[Result, Result], bool] = {}

    def judge(self, before: Level, after: Level, detected: bool = False) -> Judged:
        """`detected` is for a step that has already passed the change-point test of the noise."""
        trend = self.trend
        evidence = Evidence(
            trend.worsening(before.value, after.value),
            code=self.code(before.results[-1], after.results[0]),
        )
        remarks = [_IDENTICAL] if evidence.code == "identical" else []
        copied = evidence.code == "identical" and before.value == after.value
        if not (trend.exact or copied):
            margin, doubt = self._noise(before, after, evidence.code, detected)
            evidence = replace(evidence, margin=margin, doubt=doubt)
            beyond_noise = abs(evidence.change) > margin
            if shift := self._shift(before, after, evidence.change):
                evidence = self._with_shift(evidence, shift, before)
                remarks.append(_SEEN_BEFORE if shift.alike else SHARED)
            elif evidence.code != "recompiled" and beyond_noise and self._flips(before, after):
                evidence = replace(evidence, margin=math.inf)
                remarks.append(_FLIPS)
            if controls := self._controls(before, after):
                along = max(controls, key=lambda control: control * evidence.change)
                evidence = replace(evidence, control=along)
        if not trend.has_direction:
            evidence = replace(evidence, margin=math.inf)
            remarks.append(_NO_DIRECTION)
        return Judged(decide(evidence, trend.threshold), before, after, evidence, tuple(remarks))

    def judge_by_factor(self, before: Level, after: Level, factor: float, stats: bool) -> Judged:
        """The user's factor is the threshold. With `stats`, the samples must differ too."""
        trend, judged = self.trend, self.judge(before, after)
        margin = self._sampling(before, after) if stats and not trend.exact else 0
        if trend.host_clock or trend.definition.kind == "cpu_time":
            margin = max(margin, math.log1p(trend.repeats_within[0]))
        evidence = replace(judged.evidence, doubt=0)
        if trend.has_direction:
            evidence = replace(evidence, margin=margin)
        return replace(judged, verdict=decide(evidence, factor - 1), evidence=evidence)

    def causes(self, judged: Judged) -> tuple[Cause, ...]:
        """The likeliest first."""
        trend, before, after = self.trend, judged.before, judged.after
        controlled = not trend.exact and self._controls(before, after)
        traces = self._traces(before.results[-1], after.results[0])
        found = causes.explain(
            trend.metric,
            *traces,
            before=before.value,
            after=after.value,
            control_moved=bool(judged.evidence.explained) if controlled else None,
        )
        outside, remarks = self._new_conditions(before, after), list(judged.remarks)
        if judged.across:
            return (
                self._upgrade(before.results[-1], after.results[0]),
                *(c for c in found if c.kind != "same"),
            )
        if judged.verdict == "environment":
            kept = [cause for cause in found if cause.kind not in ("same", "host")]
            kept.sort(key=lambda cause: cause.kind != "machine")
            if (
                judged.evidence.explained
                and controlled
                and not (kept and kept[0].kind == "machine")
            ):
                kept.insert(0, causes.MACHINE)
            return (*outside, *judged.remarks, *kept)
        if judged.moved:
            outside = [
                replace(c, text=f"{c.text}, which is not seen to explain it") for c in outside
            ]
            found = [cause for cause in found if cause.kind != "machine"]
            remarks = [_BEYOND_THE_SUITE if own is _SEEN_BEFORE else own for own in remarks]
            if trend.definition.kind == "device_time" and not all(traces):
                found.append(_UNTRACED)
        return (*remarks, *found, *outside)

    def _upgrade(self, before: Result, after: Result) -> Cause:
        if before.machine != after.machine:
            return Cause(
                "upgrade", "upgrade", f"another machine: {before.machine} → {after.machine}"
            )
        text = causes.upgrades(before.params, after.params)
        text = f"the upgrade: {text or f'{before.environment} → {after.environment}'}"
        old, new = (run and run.package_digest for run in map(self._run, (before, after)))
        same = before.commit == after.commit or (old and old == new)
        return Cause("upgrade", "upgrade", text + ", or a commit that came with it" * (not same))

    def on_one_card(self, *results: Result) -> bool:
        """A card that was not recorded may be any."""
        runs = [self._run(result) for result in results]
        places = {
            run and (run.processor if is_cpu(run.device) else run.card_id, run.driver)
            for run in runs
        }
        return len(places) == 1 and all(place and place[0] for place in places)

    def may_repeat(self, first: Result, second: Result) -> bool:
        """Whether two runs can be taken for the same code on the same card."""
        if self.trend.definition.kind != "device_time":
            return self.code(first, second) != "recompiled"
        return self.on_one_card(first, second) and self._same_kernels(first, second)

    def _same_kernels(self, first: Result, second: Result) -> bool:
        code = self.code(first, second)
        return code == "identical" or (code == "other" and all(self._traces(first, second)))

    def _noise(
        self, before: Level, after: Level, code: Code, detected: bool
    ) -> tuple[float, float]:
        """Return the margin and the doubt."""
        trend, near = self.trend, (before.results[-1], after.results[0])
        one_card = self.on_one_card(*near)
        kind, within = trend.definition.kind, trend.repeats_within[not one_card]
        method = peers_effect(*map(self._measurement, near)) if kind == "device_time" else 0
        unseen = kind in _BY_KERNELS and code == "other" and self._kernels_held_still(before, after)
        new_host = False
        if unseen and kind == "device_time":
            # The traces have timed it again and disagree, so it varies from process to process.
            within = max(trend.repeats_within)
        elif unseen and not one_card:
            # What is left is the host's time, and another card comes with another host.
            within, new_host = HOST_CLOCK_REPEATS_WITHIN[1], self.on_one_card(*after.results)
        known = math.log1p(within)
        if detected:  # The test knows the noise of the cards that it has seen, and of no others.
            new_card = new_host or (trend.of_a_case and self._new_conditions(before, after))
            return (known if new_card else 0) + method, 0
        averaged = math.sqrt((1 / len(before.results) + 1 / len(after.results)) / 2)
        past = self._past_noise(near[1], one_card)
        if past is not None and not trend.traits.get("kernel_case"):
            return past * averaged, _DOUBT_SHARE * past * averaged
        sampling = self._sampling(before, after)
        margin = max(math.hypot(known, sampling), (past or 0) * averaged) + method
        # Other kernels on another card: the card can hide what they changed.
        hidden = known if code == "recompiled" and not one_card else 0
        return margin, _DOUBT_SHARE * max(math.hypot(hidden, sampling), (past or 0) * averaged)

    def _kernels_held_still(self, before: Level, after: Level) -> bool:
        """Whether the value moved, and the traces of another process show next to none of it."""
        traces = self._traces(before.results[-1], after.results[0])
        old, new = (kernel_seconds(trace.kernels) if trace else 0 for trace in traces)
        change = after.value - before.value
        moved = abs(change) > self.trend.threshold * min(before.value, after.value)
        return bool(old and new and moved) and (new - old) / change < _TRACED_SHARE

    def _sampling(self, before: Level, after: Level) -> float:
        spreads = map(self._spread, (before.results[-1], after.results[0]))
        return self.trend.definition.spread_weight * max(spreads)

    def _spread(self, result: Result) -> float:
        """The logarithm of a run's upper quartile over its lower."""
        key, samples = self.trend.key, self.trend.definition.samples
        if not (samples and (measured := self._measurement(result))):
            low, high = result.quartiles.get((key.benchmark, key.params), (1, 1))
            return math.log(high / low)
        own = samples(measured) if derive.is_sound(measured) else []
        return math.log(max(own) / min(own)) if own and min(own) > 0 else 0

    def _past_noise(self, around: Result, one_card: bool) -> float | None:
        """Return a margin for two runs, or None if too few runs have repeated one another."""
        around = self.trend.copies.get(around, around)
        if (around, one_card) not in self._past:
            self._past[around, one_card] = self._estimate_past_noise(around, one_card)
        return self._past[around, one_card]

    def _estimate_past_noise(self, around: Result, one_card: bool) -> float | None:
        middle = self._index.get(around, len(self._results))
        start = max(0, min(middle - _NEARBY_POINTS, len(self._results) - 2 * _NEARBY_POINTS))
        points, by_kernels = self.trend.points, self.trend.definition.kind in _BY_KERNELS
        sizes = [
            abs(math.log(points[new] / points[old]))
            for old, new in pairwise(self._results[start : start + 2 * _NEARBY_POINTS])
            if new is not around
            and (not one_card or self.on_one_card(old, new))
            and (self._same_kernels(old, new) or not by_kernels)
        ]
        if len(sizes) < _LEAST_REPEATS:
            return None
        # Few repeats give a poor estimate, and call for more deviations, as with Student's t.
        return (3.5 + 8 / len(sizes)) * median(sizes) / _MEDIAN_DEVIATIONS

    def _flips(self, before: Level, after: Level) -> bool:
        if (middle := self._index.get(after.results[0])) is None:
            return False
        nearby = self._results[max(0, middle - _NEARBY_POINTS) : middle + _NEARBY_POINTS]
        size = math.log(after.value / before.value)
        if len(nearby) <= _LEAST_FLIPS or not size:
            return False
        shares = [math.log(self.trend.points[result] / before.value) / size for result in nearby]
        moves = sorted(abs(new - old) for old, new in pairwise(shares))
        distinct = _FLIP_OVER_NOISE * moves[len(moves) // 3] < 0.5
        sides = [share > 0.5 for share in shares if min(abs(share), abs(share - 1)) < 0.25]
        return distinct and sum(old != new for old, new in pairwise(sides)) >= _LEAST_FLIPS

    def _shift(self, before: Level, after: Level, change: float) -> Shift | None:
        if (
            not is_plain_timing(self.trend)
            or before.results[-1].setting != after.results[0].setting
        ):
            return None
        shift = self._shifts.between(before.results[-1], after.results[0])
        return shift if shift and shift.change * change * self.trend.sign > 0 else None

    def _with_shift(self, evidence: Evidence, shift: Shift, before: Level) -> Evidence:
        """The control is what this benchmark took when the suite was last at that level."""
        if not shift.alike:
            return evidence
        values = self.trend.values
        then = [values[result] for result in shift.alike if result in values][:NEAREST_POINTS]
        controls = [shift.change, *(self.trend.worsening(before.value, value) for value in then)]
        return replace(
            evidence,
            control=max(controls, key=lambda control: control * evidence.change),
            margin=max(evidence.margin, abs(shift.change)),
        )

    def _controls(self, before: Level, after: Level) -> list[float]:
        # Eager PyTorch changes with torch and with the model of card, so it is no control there.
        if not self.trend.of_a_case or before.results[-1].setting != after.results[0].setting:
            return []
        old, new = (
            [measured for result in side if (measured := self._measurement(result))]
            for side in (before.results[-NEAREST_POINTS:], after.results[:NEAREST_POINTS])
        )
        return control_changes(self.trend.definition.kind, old, new)

    def code(self, before: Result, after: Result) -> Code:
        if not self.trend.traits.get("kernel_case"):
            return "other"
        old, new = (run and run.package_digest for run in map(self._run, (before, after)))
        if old and old == new and before.setting == after.setting:
            return "identical"
        if self.trend.definition.kind not in _BY_KERNELS:
            return "other"  # The host's time does not depend on the machine code.
        if (before, after) not in self._recompiled:
            traces = self._traces(before, after)
            self._recompiled[before, after] = bool(causes.kernel_changes(*traces))
        return "recompiled" if self._recompiled[before, after] else "other"

    def _measurement(self, result: Result) -> Measurement | None:
        measured = result.journal.cases.get(self.trend.key.case)
        return measured if measured and measured.status == "ok" else None

    def _traces(self, first: Result, second: Result) -> tuple[Trace | None, Trace | None]:
        case = self.trend.key.case
        return first.journal.traces.get(case), second.journal.traces.get(case)

    def _run(self, result: Result) -> Conditions | None:
        return result.journal.measured_under.get(self.trend.key.case, result.journal.conditions)

    def _new_conditions(self, before: Level, after: Level) -> list[Cause]:
        """What already varied at the old level is part of its noise."""
        known = [self._conditions(result) for result in before.results[-NEAREST_POINTS:]]
        found = []
        for name, now in self._conditions(after.results[0]).items():
            old = {conditions[name] for conditions in known if name in conditions}
            if len(old) == 1 and now not in old:
                found.append(Cause("environment", name, f"a new {name}: {old.pop()} → {now}"))
        return found

    def _conditions(self, result: Result) -> dict[str, str]:
        facts = dict(result.params)
        if run := self._run(result):
            facts |= {name: run.versions.get(name) for name in _LIBRARIES}
            if not self.trend.exact:  # Memory and error are the same on every card of a model.
                facts |= {"driver": run.driver, "card": run.card_id}
                facts["power limit"] = run.power_limit_watts
            if not self.trend.exact and self.trend.definition.kind != "device_time":
                facts["processor"] = run.processor
        facts.pop("ram", None)  # It wanders by a few pages from one boot to the next.
        return {name: str(value) for name, value in facts.items() if value not in (None, "")}
