"""Call a case's implementations once, so that their compilers fill the caches on disk."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ..case import Case, Draw, Function
from ..workload import SetUp, Workload
from .ring import Ring
from .workloads import why_not


def rehearse(case: Case | Workload, device: torch.device, peers: bool) -> None:
    """A peer raises only if it runs out of memory. Its other faults show when it is measured."""
    from .binaries import disassembling  # Imports Triton, which most workers on a CPU do without.

    _keep_no_tuning()
    call: Callable[[Any], None]
    if isinstance(case, Case):
        call = partial(_call, case, Ring(case.inputs(Draw(device)), 1))
    elif why_not(case, device):
        return
    else:
        call = partial(_step, case.build(Draw(device)))
    with disassembling():
        call(case.ours)
    for load in case.peers.values() if peers else ():
        try:
            call(load())
        except torch.OutOfMemoryError:
            raise
        except Exception:
            continue


def _call(case: Case, ring: Ring, function: Function) -> None:
    ring.restore()
    case.runner(function)(*ring.sets[0])


def _step(state: Any, set_up: SetUp) -> None:
    with set_up(state) as step:
        step()


@cache
def _keep_no_tuning() -> None:
    """The card is shared here, so an autotuner's choice must not outlive this process."""
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from triton.runtime.autotuner import Autotuner

    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()

    # Inductor pickles this method by name into its cache, for other processes to look up.
    def save(*arguments: object, **options: object) -> None:
        pass

    AutotuneCache.save = save  # type: ignore[method-assign]
