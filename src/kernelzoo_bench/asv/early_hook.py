"""Installed into asv's own plugins folder, because a config's plugins load too late to check it."""

from typing import Any

from asv.config import Config


def setup() -> None:
    stock_load = Config.load

    def load(path: str | None = None) -> Any:
        # Imported here, since asv is still importing itself when `setup` runs.
        from kernelzoo_bench.asv.config import load_checked

        return load_checked(stock_load, path)

    Config.load = staticmethod(load)
