"""The facts about a device that tile rules depend on."""

import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    """A device that runs Triton kernels."""

    index: int | None
    """The CUDA ordinal, or None for Triton's interpreter."""
    capability: int
    """Compute capability, as in sm_90."""
    sm_count: int
    shared_bytes: int
    """The most shared memory that one program (a CTA) can have."""
    allow_pdl: bool = True

    @property
    def pdl(self) -> bool:
        """Whether launches use programmatic dependent launch: see `pdl.py`."""
        return self.allow_pdl and self.capability >= 90

    @property
    def fp8(self) -> bool:
        """Whether it has instructions that convert and multiply float8."""
        return self.capability >= 89


# Few SMs, so that small inputs already take several trips round a persistent loop.
_INTERPRETER = Device(index=None, capability=0, sm_count=2, shared_bytes=99 << 10)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def describe(device: torch.device) -> Device | None:
    """Return the facts about `device`, or None where ops take the portable path."""
    if device.type != "cuda":
        return _INTERPRETER if device.type == "cpu" and _interpreting() else None
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    if torch.version.hip or capability < 80:
        raise RuntimeError(
            f"kernelzoo needs an NVIDIA GPU of compute capability 8.0 or later; {device} is "
            f"{properties.name} ({properties.major}.{properties.minor})"
        )
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Device(device.index, capability, properties.multi_processor_count, shared_bytes)
