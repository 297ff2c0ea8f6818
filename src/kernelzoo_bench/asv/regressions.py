"""The Regressions page and its feed, held to the rules that `asv compare` judges by."""

from collections.abc import Callable
from typing import Any

from asv.benchmarks import Benchmarks
from asv.plugins.regressions import Regressions

from ..history.records import is_cpu
from .patching import replaced, wrap_classmethod
from .verdicts import Rule


def install() -> None:
    wrap_classmethod(Regressions, "publish", _publish)


def _publish(
    stock: Callable[..., Any], conf: Any, repo: Any, benchmarks: Benchmarks, *rest: Any
) -> None:
    stock_process = Regressions._process_regression

    def process(found: list[Any], *args: Any) -> None:
        *context, (index, name, steps, threshold), graph = args
        benchmark = name.partition("(")[0]
        rule = Rule.of(benchmark, benchmarks, on_cpu=is_cpu(graph.params.get("device")))
        if rule.witness:  # It would count only if its witness did, and that has its own entry.
            return
        threshold = max(threshold, rule.least_factor - 1)
        if not rule.higher_is_better:
            stock_process(found, *context, (index, name, steps, threshold), graph)
            return
        # asv's detector only sees rises, so show it the reciprocal and translate its answer.
        inverted = [
            (left, right, 1 / value, 1 / value, error / value**2)
            for left, right, value, _, error in steps
            if value > 0
        ]
        drops: list[Any] = []
        stock_process(drops, *context, (index, name, inverted, threshold), graph)
        for *where, last, best, jumps in drops:
            found.append(
                [*where, 1 / last, 1 / best, [(a, b, 1 / v, 1 / w) for a, b, v, w in jumps]]
            )

    with replaced(Regressions, "_process_regression", staticmethod(process)):
        stock(conf, repo, benchmarks, *rest)
