"""The tile rule of the sm_90 kernels. Its costs are estimates, and not fitted to timings."""

from dataclasses import dataclass
from typing import ClassVar

from ...moe.formats import GROUP
from ...moe.specs import Gemm
from ...runtime.device import Device
from ...runtime.sizes import ceil_div

_NARROW_COST = 0.65
"""The time of a tile with half the weights, as a share of a wide tile's."""


@dataclass(frozen=True)
class Persistent:
    """Each warp group has 64 tokens, and multiplies them by each half of the weights in turn."""

    element: ClassVar[str] = "e4m3"
    left_transposed: ClassVar[bool] = False
    transposed: ClassVar[bool] = False
    quantizes: ClassVar[bool] = False
    weight_rows: int
    stages: int
    cluster: int = 1
    """1, or 2 for CTAs that take neighbouring tokens, and share their loads of the weights."""
    requantizes: bool = False
    group_m: int = 8
    """How many clusters' tokens run side by side."""
    rows: int = 128

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.weight_rows) * GROUP

    def clusters(self, gemm: Gemm, rows: int) -> int:
        across = ceil_div(gemm.weight_count, self.weight_rows)
        return ceil_div(rows, self.cluster * self.rows) * across

    def waves(self, device: Device, gemm: Gemm, rows: int) -> int:
        return ceil_div(self.clusters(gemm, rows), device.sm_count // self.cluster)


def pick(device: Device, gemm: Gemm, rows: int, in_groups: bool) -> Persistent | None:
    """Return None where the tiles would leave much of the card idle. The plain kernels split K."""
    # The experts' epilogue makes groups only where its own GEMM has blocks, and only whole ones.
    requantizes = in_groups and gemm.blocks and gemm.width % GROUP == 0
    wide, narrow = Persistent(2 * GROUP, 4, requantizes=requantizes), Persistent(GROUP, 6)
    fewer_waves = _NARROW_COST * narrow.waves(device, gemm, rows) < wide.waves(device, gemm, rows)
    tile = narrow if fewer_waves else wide
    if tile.clusters(gemm, rows) < 0.6 * device.sm_count:
        return None
    # With one wave, the hardware merges neighbours' loads by itself.
    paired = Persistent(tile.weight_rows, tile.stages, 2, tile.requantizes)
    waves = tile.waves(device, gemm, rows)
    return paired if 1 < paired.waves(device, gemm, rows) <= 1.03 * waves else tile
