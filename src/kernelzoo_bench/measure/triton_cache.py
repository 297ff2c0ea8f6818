"""Keep Triton's cache keys and folder the same in every process."""

import os
from functools import cache
from typing import Any

import triton
from triton.runtime.jit import DependenciesFinder


@cache
def share_triton_cache() -> None:
    """Let a process find in Triton's cache what another has compiled.

    Unless the cache's folder is named, Inductor moves it when it meets its first kernel.

    Triton's key for a kernel covers its callees' constants only if they were hashed before it. So
    it depends on which kernels a process met first, unless callees are always hashed first.
    """
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    stock_update = DependenciesFinder._update_hash

    def update(finder: Any, callee: Any) -> None:
        callee.cache_key  # noqa: B018
        stock_update(finder, callee)

    DependenciesFinder._update_hash = update
