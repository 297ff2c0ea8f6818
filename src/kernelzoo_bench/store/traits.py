"""A benchmark's traits: what `benchmarks.json` lists, or else what its name tells."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..schema.metrics import CONTROL_TRAIT, PLAIN_VALUE, tracked_by

UNKNOWN_DIRECTION = "unknown_direction"
_UNITS = {"time": "seconds", "timeraw": "seconds", "mem": "bytes", "peakmem": "bytes"}


def listed_traits(given: dict[str, Any]) -> dict[str, Any]:
    traits = {key: value for key, value in given.items() if value is not None}
    for key in traits.keys() & {"unit", "version", "pretty_name", "type", "op_name", CONTROL_TRAIT}:
        traits[key] = str(traits[key])
    if "params" in traits:
        traits["params"] = [list(labels(axis)) for axis in traits["params"]]
    traits["param_names"] = list(map(str, traits.get("param_names", [])))
    return traits


def traits_by_name(benchmark: str, journalled: bool) -> dict[str, Any]:
    """`journalled` is whether a journal has its case. Of most `track_` names nothing is known."""
    metric = tracked_by(benchmark)
    if metric is not PLAIN_VALUE:
        return {
            "unit": metric.unit,
            "higher_is_better": metric.higher_is_better,
            "host_clock": metric.host_clock,
            "kernel_case": journalled,
        }
    unit = _UNITS.get(benchmark.rpartition(".")[2].partition("_")[0])
    return {"unit": unit} if unit else {UNKNOWN_DIRECTION: True}


def labels(axis: Iterable[object]) -> tuple[str, ...]:
    """Number the values that print alike, as asv itself does from 0.6."""
    texts = tuple(map(str, axis))
    if len(set(texts)) == len(texts):
        return texts
    counts, seen, numbered = Counter(texts), Counter[str](), []
    for text in texts:
        numbered.append(f"{text} ({seen[text]})" if counts[text] > 1 else text)
        seen[text] += 1
    return tuple(numbered)
