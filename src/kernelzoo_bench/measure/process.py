"""What every measuring process does at its start, and before and after each case."""

import gc
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import torch

from ..schema.gpu import Gpu
from ..schema.records import Conditions
from ..schema.timing_warnings import other_users
from ..store.packages import package_digest
from . import host
from .card import Card, cards
from .memory import held_bytes
from .timers import steady_cpu

_MOST_KEPT_BYTES = 1 << 30
_LOAD_SECONDS = 1.5


def start(package: str) -> tuple[torch.device, Card | None, Conditions]:
    """Set this process up for measuring, for good."""
    device, card, conditions = describe(package)
    if device.type == "cpu":
        steady_cpu()
    else:
        from .triton_cache import share_triton_cache  # Imports Triton, which a CPU can do without.

        share_triton_cache()
        # Graphs cannot be captured on the default stream, and autograd wants one stream throughout.
        torch.cuda.set_stream(torch.cuda.Stream())
    return device, card, conditions


def describe(package: str | None) -> tuple[torch.device, Card | None, Conditions]:
    own = int(holds_a_context())
    untouched = {card.uuid: (card, card.state(own_processes=own)) for card in cards()}
    conditions = Conditions(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device=host.device_name(None),
        processor=host.processor(),
        versions=host.library_versions(),
        package_digest=package_digest(package) if package else None,
    )
    if not torch.cuda.is_available():
        host.refuse_unusable_card()
        return torch.device("cpu"), None, conditions
    properties = torch.cuda.get_device_properties()
    versions = conditions.versions | {"cuda": str(torch.version.cuda)}
    conditions = replace(conditions, device=properties.name, versions=versions)
    card, state = untouched.get(str(properties.uuid), (None, None))
    if card and state:
        # The driver averages the load over up to a second, which can hold our own last workers'.
        deadline = time.monotonic() + _LOAD_SECONDS
        while other_users(state) and not state.other_processes and time.monotonic() < deadline:
            time.sleep(_LOAD_SECONDS / 10)
            state = card.state(own_processes=int(holds_a_context()))
        conditions = replace(
            conditions,
            driver=card.driver,
            max_sm_clock_mhz=card.max_sm_clock_mhz,
            power_limit_watts=card.power_limit_watts,
            card=state,
            card_id=card.uuid[:8],
        )
    return torch.device("cuda", torch.cuda.current_device()), card, conditions


def holds_a_context() -> bool:
    """Whether the driver counts this process as one of the card's."""
    bindings: Any = torch._C  # A CPU build lacks the function.
    return bool(torch.cuda.is_initialized() and bindings._cuda_hasPrimaryContext(0))


def clean_up(device: torch.device) -> bool:
    """Free the last case's memory, and return whether the device can still be used."""
    gc.collect()
    if held_bytes(device) > _MOST_KEPT_BYTES:
        gc.unfreeze()
        gc.collect()
    if device.type != "cuda":
        return True
    from .triton_cache import restore_ptxas

    restore_ptxas()
    gc.freeze()  # Cases import large libraries, which later collections need not visit.
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # A failed capture leaves torch's generator unusable, and only a draw shows it.
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


def current_gpu() -> Gpu:
    properties: Any = torch.cuda.get_device_properties()
    return Gpu(
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
        properties.L2_cache_size,
        properties.total_memory,
    )
