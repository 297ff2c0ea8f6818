"""Tile rules of the sm_90 kernels. The constants are fits to timings on the H100 and H200."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from ...runtime.device import Device
from ...runtime.sizes import ceil_div
from ..tiles import LARGE_PROMOTION_K, GemmShape, Tiles, streamed


@dataclass(frozen=True)
class Resident:
    """A tile of `resident_kernels`, whose operands all lie in shared memory at once."""

    can_quantize: ClassVar[bool] = True
    channels: int
    tokens: int
    fold: int
    cluster: int
    block_k: int
    steps: int
    warps: int
    spare_kib: int = 0
    """Shared memory that only serves to keep a second CTA off the SM."""

    def programs(self, sizes: GemmShape) -> int:
        return sizes.tiles(self.tokens, self.channels) * self.cluster

    @property
    def k(self) -> int:
        return self.steps * self.fold * self.block_k

    @property
    def promote_every(self) -> int:
        """K steps for each separate accumulator. There are four, where the registers allow."""
        return ceil_div(self.steps, 4 if self.tokens * self.fold <= 32 else 2)

    @property
    def shared_bytes(self) -> int:
        """An upper bound. Without a cluster, the accumulators reuse the operands' memory."""
        acc = 4 * self.channels * self.tokens * self.fold
        operands = (self.channels + self.tokens) * self.k
        return (operands + acc if self.cluster > 1 else max(operands, acc)) + 1024


@dataclass(frozen=True)
class Persistent:
    """A tile of `persistent_kernels`."""

    can_quantize: ClassVar[bool] = False
    element: ClassVar[str] = "e4m3"
    left_transposed: ClassVar[bool] = False
    transposed: ClassVar[bool] = False
    tokens: int
    stages: int
    cluster: int = 1
    """1, or 2 for CTAs that share their loads of x."""
    promote_every: int = LARGE_PROMOTION_K // 128
    """K steps between promotions of the accumulators to fp32."""
    group_m: int = 16
    """How many tiles of tokens run side by side."""
    channels: int = 128
    block_k: int = 128

    @property
    def stage_bytes(self) -> int:
        return (self.channels + self.tokens) * self.block_k

    def clusters(self, sizes: GemmShape) -> int:
        return sizes.tiles(self.tokens, self.channels * self.cluster)


def block(device: Device, up: GemmShape, down: GemmShape, x_bytes: int) -> Tiles:
    """`x_bytes` is the size of an element. A GEMM can quantise those of two bytes itself."""
    fused = _resident_up(device, up, quantizing=True) if x_bytes == 2 else None
    first = fused or _resident_up(device, up, quantizing=False)
    # CTAs start where there is most room, and two that quantise side by side hold up the rest.
    # With over half of the shared memory, each has an SM to itself.
    wanted = max(
        first.shared_bytes if first else 0, device.shared_bytes // 2 + 2048 if fused else 0
    )
    second = _resident_down(device, down, room=device.shared_bytes - wanted)
    if fused and second and wanted + second.shared_bytes <= device.shared_bytes:
        crowded = fused.programs(up) + second.programs(down) > device.sm_count
        first = replace(fused, spare_kib=crowded * ceil_div(wanted - fused.shared_bytes, 1024))
    return Tiles(
        first or _persistent(device, up, up=True) or streamed(device, up),
        second or _persistent(device, down, up=False) or streamed(device, down),
        x_bytes > 1 and not fused,
    )


def _residents(
    device: Device, sizes: GemmShape, shapes: list[tuple[int, int]]
) -> Iterator[Resident]:
    """Yield the tiles that run in one wave. Each of `shapes` is the channels and the cluster."""
    for (channels, cluster), tokens in product(shapes, (1, 2, 4, 8, 16, 32, 64)):
        fold = max(1, 64 // channels)
        programs = sizes.tiles(tokens, channels) * cluster
        if programs > device.sm_count or not 8 <= tokens * fold <= 64:
            continue
        lines = ceil_div(sizes.k, 128 * fold * cluster)
        block_k = 256 if lines >= 8 and lines % 2 == 0 else 128
        warps = channels * fold // 16
        tile = Resident(channels, tokens, fold, cluster, block_k, lines * 128 // block_k, warps)
        if tile.shared_bytes <= device.shared_bytes:
            yield tile


def _crowds(device: Device, tile: Resident, sizes: GemmShape) -> bool:
    """Whether it takes over half the SMs, so that with PDL some SM would get two of its CTAs."""
    return 2 * tile.programs(sizes) > device.sm_count


def _resident_up(device: Device, sizes: GemmShape, quantizing: bool) -> Resident | None:
    def cost(tile: Resident) -> float:
        """As the KiB that a CTA could load in the time."""
        token_cost, crowding = (5, 24) if quantizing else (1, 64)
        operands = (tile.channels + token_cost * tile.tokens) * tile.k / 1024
        return operands + crowding * _crowds(device, tile, sizes)

    candidates = [
        tile
        for tile in _residents(device, sizes, [(128, 1), (64, 1), (32, 1)])
        if not quantizing or tile.k <= 512 or tile.tokens * tile.k <= 16 << 10
    ]
    best = min(candidates, key=cost, default=None)
    if best and quantizing and best.tokens * best.k >= 16 << 10 and best.tokens >= 16:
        return replace(best, warps=8)  # Or x would not fit in the registers.
    return best


def _resident_down(device: Device, sizes: GemmShape, room: int) -> Resident | None:
    """`room` is the shared memory that is left beside a CTA of the up projection."""

    def cost(tile: Resident) -> float:
        # The weights arrive while the up projection runs, so they count for less.
        operands = (max(tile.tokens, 8) + 0.3 * tile.channels + tile.fold / 2) * tile.k / 1024
        exchange = 20 + 12 * tile.channels * tile.tokens / 1024 if tile.cluster > 1 else 0
        return (
            operands + exchange + 32 * (_crowds(device, tile, sizes) + (tile.shared_bytes > room))
        )

    shapes = [(64, 1), (32, 1), (16, 1), (8, 1), (64, 2), (64, 4)]
    return min(_residents(device, sizes, shapes), key=cost, default=None)


# Any multiple of 8 would do, but each is a binary to compile when the token count changes.
_PERSISTENT_TOKENS = (40, 64, 80, 104, 128, 152, 176, 192)
# The shared memory that the pipeline leaves, for the epilogue's transposes and its own alignment.
_UP_SCRATCH_BYTES, _DOWN_SCRATCH_BYTES = 6 << 10, 18 << 10


def _persistent(device: Device, sizes: GemmShape, up: bool) -> Persistent | None:
    """Plain kernels are as fast on a shallow GEMM, and have smaller tiles for few tokens."""
    few = sizes.rows <= 64 or 3 * sizes.tiles(128, 64) < device.sm_count
    if few or sizes.k <= (LARGE_PROMOTION_K if up else 256):
        return None

    def cost(tile: Persistent) -> float:
        """In microseconds on an H100. Only the last tile's epilogue is not overlapped."""
        waves = ceil_div(tile.clusters(sizes), device.sm_count // tile.cluster)
        fixed, each_token = (0.09, 0.0027) if tile.cluster == 1 else (0.03, 0.0029)
        each_step = max(0.235, fixed + each_token * tile.tokens)
        return waves * each_step * ceil_div(sizes.k, tile.block_k) + 0.012 * tile.tokens

    # With few tiles of tokens, or one wave, the hardware merges neighbours' loads by itself.
    candidates = [
        fitted(device, tokens, cluster, up)
        for tokens, cluster in product(_PERSISTENT_TOKENS, (1, 2))
        if cluster == 1
        or (128 <= tokens <= sizes.rows // 7 and sizes.tiles(tokens, 128) > device.sm_count)
    ]
    return min(candidates, key=cost)


def fitted(device: Device, tokens: int, cluster: int, up: bool) -> Persistent:
    """Return such a tile with as many stages as fit, up to eight."""
    tile = Persistent(tokens, 8, cluster)
    room = device.shared_bytes - (_UP_SCRATCH_BYTES if up else _DOWN_SCRATCH_BYTES)
    return replace(tile, stages=min(tile.stages, room // tile.stage_bytes))
