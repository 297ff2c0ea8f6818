"""Keep Triton's cache keys, folder and assembler the same in every process."""

import os
import sys
from functools import cache
from typing import Any

import triton
from triton.runtime.jit import DependenciesFinder

_PTXAS = "TRITON_PTXAS_PATH"
_CHOSEN_PTXAS = os.environ.get(_PTXAS)


def restore_ptxas() -> None:
    """Undo Inductor's switch to torch's own ptxas, until Inductor next compiles.

    The cache's key does not follow that switch. So the machine code of a case would depend on
    whether an earlier case in that process had a compiled peer.
    """
    inductor = sys.modules.get("torch._inductor.runtime.compile_tasks")
    if inductor and _CHOSEN_PTXAS is None and os.environ.pop(_PTXAS, None):
        inductor._set_triton_ptxas_path.cache_clear()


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
