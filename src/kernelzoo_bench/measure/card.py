"""What the NVIDIA driver says about the cards, read without starting CUDA."""

from collections.abc import Callable
from typing import Any

import pynvml

from ..schema.records import CardState

# Bits of NVML's clock event reasons. Idling and application clocks are not throttling.
_THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


class Card:
    def __init__(self, handle: object) -> None:
        self._handle = handle
        self.uuid = str(_ask(pynvml.nvmlDeviceGetUUID, handle)).removeprefix("GPU-")
        self.driver: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
        self.max_sm_clock_mhz: int | None = _ask(
            pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM
        )
        milliwatts = _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
        self.power_limit_watts: float | None = milliwatts and milliwatts / 1000

    def state(self, own_processes: int) -> CardState:
        """Processes are counted, not named: in a container the driver's ids are not ours."""
        handle = self._handle
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        utilization = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
        return CardState(
            sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            temperature_celsius=_ask(
                pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
            ),
            utilization_percent=None if utilization is None else utilization.gpu,
            other_processes=None if processes is None else max(0, len(processes) - own_processes),
            throttling=[name for bit, name in _THROTTLING.items() if reasons & bit],
        )


def cards() -> list[Card]:
    """Return every card, or none where there is no driver."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    return [Card(handle) for handle in handles if handle is not None]
