"""Tile rules of the sm_90 kernels."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...runtime.device import Device
from ..specs import Gemm, WeightGemm, WeightTile
from ..tiles import Load, program_count


@dataclass(frozen=True)
class Persistent:
    """Each warp group has 64 rows of the tile, and a step covers 128 bytes of K."""

    paired: bool
    """Whether each even step also asks L2 for the weights of the next.

    A TMA descriptor that promotes reads to 256 bytes is 1 to 2% faster, but Triton fixes it at 128.
    """
    staggered: bool = False
    """Whether the second group starts an FP8 tile a step late, so that their epilogues take turns.

    That takes more steps than stages.
    """
    skipping: bool = True
    """Whether a group without rows sits a tile out. That makes an expert's last tile quicker."""
    spare: int = 0
    """Rows that an expert's last tile may take beyond `rows`, to save a tile. Not with FP8."""
    rows: int = 128
    weight_rows: int = 256
    stages: int = 4


@dataclass(frozen=True)
class PersistentWeightTile(WeightTile):
    """With what `tma_pipeline` needs to know."""

    element: str = ""
    cluster: ClassVar[int] = 1
    transposed: ClassVar[bool] = True
    left_transposed: ClassVar[bool] = True

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.gathered + self.dense) * self.block_k

    @property
    def ring_bytes(self) -> int:
        """The results, and the notes on the stages."""
        return 2 * self.gathered * self.dense + 1024


def weight_gradient(device: Device, gemm: WeightGemm, element: str) -> PersistentWeightTile | None:
    """Return None where there are too few tiles to fill the GPU. Shorter steps are no faster."""
    tile = PersistentWeightTile(128, 256, 64, stages=3, element=element)
    return tile if tile.count(gemm) >= device.sm_count // 4 else None


def projections(
    device: Device, load: Load, up: Gemm, down: Gemm
) -> tuple[Persistent, Persistent] | None:
    """Return None where there are too few tiles to fill the GPU."""
    if load.rows_per_expert <= 4:
        return None
    reading = load.rows_per_expert <= 64  # Whether fetching the weights is what takes the time.
    tile = Persistent(
        # Pairs of lines come faster from DRAM, but hold up tiles that share their weights.
        paired=load.rows_per_expert <= 128,
        spare=32 if load.item_bytes == 2 else 0,  # FP8 has no registers left for them.
    )
    programs = min(program_count(load, tile, up), program_count(load, tile, down))
    if programs < device.sm_count // (2 if reading else 5):
        return None
    first, second = (replace(tile, paired=tile.paired and not g.transposed) for g in (up, down))
    return _persistent_up(first, load, up), second


def _persistent_up(tile: Persistent, load: Load, up: Gemm) -> Persistent:
    if load.item_bytes == 1:
        return replace(tile, staggered=up.k >= 4096 and not tile.paired)
    # In a tall band, a tile that runs ahead of those that share its weights slows them all.
    return replace(tile, skipping=load.rows_per_expert < 1024)
