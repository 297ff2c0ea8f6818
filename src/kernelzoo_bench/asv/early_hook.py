"""Installed into asv's own plugins folder, because a config's plugins load too late to check it.

So asv runs this for every project. For one whose config does not name kernelzoo's plugin, it
imports nothing and changes nothing.
"""

from pathlib import Path
from typing import Any

from asv import config


def setup() -> None:
    stock_load = config.Config.load

    def load(path: str | None = None) -> Any:
        file = Path(path or config._get_config_path())
        # Without its zero bytes, UTF-16 text reads as ASCII.
        if not (file.is_file() and b"kernelzoo_bench" in file.read_bytes().replace(b"\0", b"")):
            return stock_load(path)
        from kernelzoo_bench.asv.config import load_checked

        return load_checked(stock_load, path)

    config.Config.load = staticmethod(load)
