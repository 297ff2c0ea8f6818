"""The entry point that asv.conf.json names: `".kernelzoo_bench.asv.plugin"`.

A config's plugin cannot add commands, so this one wraps asv's own. Importing `environment`
registers the `layered` environment type.
"""

from functools import cache

from . import environment, machine, storage  # noqa: F401
from .commands import compare, find, publish, run


@cache
def setup() -> None:
    for part in (storage, machine, run, find, compare, publish):
        part.install()
