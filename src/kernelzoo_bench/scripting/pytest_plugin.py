"""The `kernelzoo_bench` fixture. pytest loads this in every project, so it imports nothing else."""

from collections.abc import Callable
from typing import Any

import pytest

_PROPERTY = "kernelzoo_bench"


@pytest.fixture
def kernelzoo_bench(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Call it with a `Case`, as `kernelzoo_bench.bench`. A wrong result fails the test."""
    from .measuring import bench

    def measure(case: Any, name: str | None = None, **options: Any) -> Any:
        __tracebackhide__ = True
        result = bench(case, name or request.node.nodeid, **options)
        # A report's properties reach the main process under xdist too.
        request.node.user_properties.append((_PROPERTY, repr(result)))
        return result

    return measure


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [r for outcome in ("passed", "failed") for r in terminalreporter.getreports(outcome)]
    properties = (own for r in reports if r.when == "call" for own in r.user_properties)
    if tables := [text for name, text in properties if name == _PROPERTY]:
        terminalreporter.section("kernelzoo")
        terminalreporter.write_line("\n\n".join(tables))
