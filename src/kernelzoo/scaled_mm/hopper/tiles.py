"""The tile rule of the sm_90 kernels. It estimates times, from constants measured on an H200."""

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from ...moe.formats import GROUP
from ...moe.specs import Gemm
from ...runtime.device import Device
from ...runtime.sizes import ceil_div, power_of_two
from ..tiles import SHORT_K

SCALE_SLOT_BYTES = 528
_WIDE, _NARROW = 2 * GROUP, GROUP
_STEP_US = {
    (_WIDE, 128): 0.70,
    (_NARROW, 128): 0.42,
    (_WIDE, 64): 0.62,
    (_NARROW, 64): 0.37,
    (_WIDE, 32): 0.60,
    (_NARROW, 32): 0.34,
}
"""A K step that DRAM does not hold up, by rows of weights and at most so many tokens."""
_QUANTIZING_STEP_US = {8: 0.30, 16: 0.45}
"""The least, by tokens. For more tokens, a launch of the quantiser costs less."""
_DRAM_BYTES_PER_US, _L2_BYTES_PER_US = 4.3e6, 6.5e6
_LAUNCH_US = 1.4


@dataclass(frozen=True)
class Persistent:
    cluster: ClassVar[int] = 1
    weight_rows: int
    tokens: int
    """A power of two, from 8 to 128."""
    stages: int = 4
    splits: int = 1
    """How many CTAs share a tile by split-K."""
    promote_every: int = 1
    """K steps between promotions. It divides the stages, and is 1 with blocks or splits."""
    all_tokens: bool = False
    """Whether the tile has all the tokens, so that each weight is read once."""
    quantizes: bool = False
    """Whether it quantises x, in groups. That needs `all_tokens`."""
    requantizes: bool = False
    """Whether it quantises its results, which are then one group."""
    launches_next: bool = False
    """Whether the next kernel may start once the last load is on its way."""
    group_m: int = 16
    """How many tiles' tokens run side by side."""

    @property
    def weights_left(self) -> bool:
        return self.tokens < 64

    @property
    def prefetches(self) -> bool:
        """Whether some weights are asked into L2 while the op before is finishing."""
        return self.quantizes and self.weight_rows == _WIDE

    @property
    def consumers(self) -> int:
        return ceil_div(self.tokens, 64)

    @property
    def stage_bytes(self) -> int:
        return (self.tokens + self.weight_rows) * GROUP

    def count(self, gemm: Gemm, rows: int) -> int:
        across = ceil_div(gemm.weight_count, self.weight_rows)
        return ceil_div(rows, self.tokens) * across * self.splits

    def waves(self, device: Device, gemm: Gemm, rows: int) -> int:
        return ceil_div(self.count(gemm, rows), device.sm_count)

    def ctas(self, device: Device, gemm: Gemm, rows: int) -> int:
        """The fewest that need no more waves. A thin last wave could not keep DRAM busy."""
        return ceil_div(self.count(gemm, rows), self.waves(device, gemm, rows))


def pick(
    device: Device, gemm: Gemm, rows: int, may_quantize: bool, in_groups: bool
) -> Persistent | None:
    """Return None where the plain kernels, which have smaller tiles, are to run."""
    # On few tokens, wide tiles would only need more splits of K.
    widths = [_NARROW] if rows <= 128 and not gemm.activation else [_WIDE, _NARROW]
    may_quantize = may_quantize and gemm.blocks and rows <= max(_QUANTIZING_STEP_US)
    choices = product(widths, [1] if gemm.activation else range(1, 9), {False, may_quantize})
    tiles = [shaped(gemm, rows, *choice, in_groups) for choice in choices]
    tile = min(
        (tile for tile in tiles if _suits(device, gemm, rows, tile)),
        key=lambda tile: _microseconds(device, gemm, rows, tile, in_groups),
        default=None,
    )
    return None if tile and tile.consumers > 1 and tile.splits > 1 and gemm.k <= SHORT_K else tile


def _suits(device: Device, gemm: Gemm, rows: int, tile: Persistent) -> bool:
    """K is split only to fill one wave, and so that each split has a step."""
    steps, count = ceil_div(gemm.k, GROUP), tile.count(gemm, rows)
    each_has_one = (tile.splits - 1) * ceil_div(steps, tile.splits) < steps
    return (
        each_has_one
        and device.sm_count / 3 <= count
        and (tile.splits == 1 or count <= device.sm_count)
    )


def shaped(
    gemm: Gemm, rows: int, weight_rows: int, splits: int, quantizes: bool, in_groups: bool
) -> Persistent:
    """Return the tile of that shape, with all else that follows from it."""
    tokens = min(max(power_of_two(rows), 8), 128)
    tile = Persistent(weight_rows, tokens, splits=splits, all_tokens=rows <= tokens)
    requantizes = in_groups and weight_rows == _WIDE and gemm.width % GROUP == 0
    # A down projection fills its stages before its input is ready, so it has all that fit. With
    # more loads in flight than DRAM needs, some CTAs of an up projection fall far behind.
    held_bytes = (144 if gemm.activation and tile.weights_left else 200) << 10
    return replace(
        tile,
        stages=held_bytes // tile.stage_bytes,
        promote_every=1 if gemm.blocks or tile.all_tokens or splits > 1 else 2,
        quantizes=quantizes,
        requantizes=requantizes,
        # A kernel of many small CTAs would crowd onto the few idle SMs.
        launches_next=requantizes or tokens <= 16,
    )


def _microseconds(
    device: Device, gemm: Gemm, rows: int, tile: Persistent, in_groups: bool
) -> float:
    steps = ceil_div(ceil_div(gemm.k, GROUP), tile.splits)
    step = _STEP_US[tile.weight_rows, max(tile.tokens, 32)]
    if tile.quantizes:
        step = max(step, _QUANTIZING_STEP_US[tile.tokens])
    epilogue = (2.8 if gemm.activation else 1.2) * tile.weight_rows / _WIDE * tile.tokens / 128
    looping = tile.waves(device, gemm, rows) * (steps * step + epilogue) - epilogue
    reading = gemm.k * gemm.weight_count / _DRAM_BYTES_PER_US
    # A soft maximum, since the two overlap badly where they are alike.
    total: float = (looping**4 + reading**4) ** 0.25 + epilogue
    result_bytes = 2 * rows * gemm.width
    if not tile.quantizes:
        total += _LAUNCH_US
    if tile.splits > 1:  # The partial results are written and read, in fp32.
        total += _LAUNCH_US + 4 * tile.splits * result_bytes / _L2_BYTES_PER_US
    if in_groups and not tile.requantizes:
        total += _LAUNCH_US + 2 * result_bytes / _DRAM_BYTES_PER_US
    return total
