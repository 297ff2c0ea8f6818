"""Call a case's implementations once, so that their compilers fill the caches on disk."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ..case import Case, Draw, Function
from ..measure.peer_choice import left_out
from ..measure.rotating_buffers import RotatingBuffers
from ..measure.workloads import why_not
from ..workload import SetUp, Workload


def precompile(case: Case | Workload, device: torch.device, peers: bool) -> None:
    """Call ours, or else its peers.

    A peer raises only if it runs out of memory. Its other faults show when it is measured.
    """
    # Imports Triton, which most workers on a CPU do without.
    from .machine_code import disassembling

    loaders = early_peers(case)
    if peers and not loaders:
        return
    _keep_no_tuning()
    call: Callable[[Any], None]
    if isinstance(case, Workload) and case.build_small:
        case = replace(case, build=case.build_small, memory_bytes=0)
    if isinstance(case, Case):
        call = partial(_call, case, RotatingBuffers(case.inputs(Draw(device)), 1))
    elif why_not(case, device):
        return
    else:
        call = partial(_step, case.build(Draw(device)))
    if not peers:
        with disassembling():
            call(case.ours)
        return
    for load in loaders:
        try:
            call(load())
        except torch.OutOfMemoryError:
            raise
        except Exception:
            continue


def early_peers(case: Case | Workload) -> list[Callable[[], Any]]:
    """Return the loaders of the peers that may run while other workers share the card."""
    # What a tuning peer chose there would stay in its own cache.
    skipped = {*left_out(case.peers), *(case.tuning if isinstance(case, Case) else ())}
    return [load for name, load in case.peers.items() if name not in skipped]


def _call(case: Case, buffers: RotatingBuffers, function: Function) -> None:
    buffers.restore()
    case.runner(function)(*buffers.sets[0])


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
