"""Tile rules of the FP8 feed-forward block. They depend on sizes and the device, never on a timing.

The constants are fits to timings on the H100 and H200, at widths of 256 to 16,384.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.sizes import ceil_div, power_of_two

# Hopper's FP8 products round their running sum to about 14 bits, so long ones are cut into runs.
# The end of a run stalls the products, which the largest tiles have no time to spare for.
_RUN_DEPTH, _LARGE_RUN_DEPTH = 512, 1024
# Weights up to this size are asked into L2 while the kernel before drains.
_PREFETCH_BYTES = 12 << 20


class Product(NamedTuple):
    """[rows, depth] by [depth, width]."""

    rows: int
    depth: int
    width: int

    def tiles(self, tokens: int, channels: int) -> int:
        return ceil_div(self.rows, tokens) * ceil_div(self.width, channels)


@dataclass(frozen=True)
class Resident:
    """A tile of `hopper_kernels`, whose operands all lie in shared memory at once."""

    channels: int
    tokens: int
    fold: int
    cluster: int
    step: int
    steps: int
    warps: int
    spare_kib: int = 0
    """Shared memory that only serves to keep a second program off the multiprocessor."""

    def programs(self, sizes: Product) -> int:
        return sizes.tiles(self.tokens, self.channels) * self.cluster

    @property
    def depth(self) -> int:
        return self.steps * self.fold * self.step

    @property
    def run(self) -> int:
        """Steps for each separate sum. There are four sums, where the registers allow."""
        return ceil_div(self.steps, 4 if self.tokens * self.fold <= 32 else 2)

    @property
    def shared_bytes(self) -> int:
        """At most: the sums can take the operands' place."""
        sums = 4 * self.channels * self.tokens * self.fold
        operands = (self.channels + self.tokens) * self.depth
        return (operands + sums if self.cluster > 1 else max(operands, sums)) + 1024


@dataclass(frozen=True)
class Streamed:
    """A tile of `kernels`, which loops over the depth."""

    channels: int
    tokens: int
    fold: int = 1
    step: int = 128
    stages: int = 4
    warps: int = 4
    run: int = 0
    """Steps for each separate sum, or 0 for one sum."""
    prefetch: bool = False


@dataclass(frozen=True)
class Persistent:
    """A tile of `persistent_kernels`."""

    tokens: int
    stages: int
    cluster: int = 1
    """1, or 2 for programs that share their loads of x."""
    run: int = _LARGE_RUN_DEPTH // 128
    """Steps for each separate sum."""
    band: int = 16
    """How many tiles of tokens run side by side."""
    channels: int = 128
    step: int = 128

    @property
    def stage_bytes(self) -> int:
        return (self.channels + self.tokens) * self.step

    def clusters(self, sizes: Product) -> int:
        return sizes.tiles(self.tokens, self.channels * self.cluster)


Tile = Resident | Streamed | Persistent


class Tiles(NamedTuple):
    up: Tile
    down: Tile
    quantizes_first: bool
    """Whether x gets a kernel of its own, instead of being quantised by each program reading it."""


def block(device: Device, up: Product, down: Product, x_bytes: int) -> Tiles:
    """`x_bytes` is the size of an element. A product can quantise those of two bytes itself."""
    if not (device.warp_groups and all(up) and all(down)):
        fuses = x_bytes == 2 and up.rows <= 256
        return Tiles(
            _streamed(device, up, fuses), _streamed(device, down), x_bytes > 1 and not fuses
        )
    fused = _resident_up(device, up, quantizing=True) if x_bytes == 2 else None
    first = fused or _resident_up(device, up, quantizing=False)
    # Programs start where there is most room, and two that quantise side by side hold up the rest.
    # With over half of the shared memory, each has a multiprocessor to itself.
    wanted = max(
        first.shared_bytes if first else 0, device.shared_bytes // 2 + 2048 if fused else 0
    )
    second = _resident_down(device, down, room=device.shared_bytes - wanted)
    if fused and second and wanted + second.shared_bytes <= device.shared_bytes:
        crowded = fused.programs(up) + second.programs(down) > device.multiprocessors
        first = replace(fused, spare_kib=crowded * ceil_div(wanted - fused.shared_bytes, 1024))
    return Tiles(
        first or _persistent(device, up, up=True) or _streamed(device, up),
        second or _persistent(device, down, up=False) or _streamed(device, down),
        x_bytes > 1 and not fused,
    )


def _residents(device: Device, sizes: Product, shapes: list[tuple[int, int]]) -> Iterator[Resident]:
    """Yield the tiles that run in one wave. Each of `shapes` is the channels and the cluster."""
    for (channels, cluster), tokens in product(shapes, (1, 2, 4, 8, 16, 32, 64)):
        fold = max(1, 64 // channels)
        programs = sizes.tiles(tokens, channels) * cluster
        if programs > device.multiprocessors or not 8 <= tokens * fold <= 64:
            continue
        lines = ceil_div(sizes.depth, 128 * fold * cluster)
        step = 256 if lines >= 8 and lines % 2 == 0 else 128
        warps = channels * fold // 16
        tile = Resident(channels, tokens, fold, cluster, step, lines * 128 // step, warps)
        if tile.shared_bytes <= device.shared_bytes:
            yield tile


def _crowds(device: Device, tile: Resident, sizes: Product) -> bool:
    """The kernels overlap. While each takes half the multiprocessors, none runs two programs."""
    return 2 * tile.programs(sizes) > device.multiprocessors


def _resident_up(device: Device, sizes: Product, quantizing: bool) -> Resident | None:
    def cost(tile: Resident) -> float:
        """As the KiB that a program could load in the time."""
        token_cost, crowding = (5, 24) if quantizing else (1, 64)
        operands = (tile.channels + token_cost * tile.tokens) * tile.depth / 1024
        return operands + crowding * _crowds(device, tile, sizes)

    candidates = [
        tile
        for tile in _residents(device, sizes, [(128, 1), (64, 1), (32, 1)])
        if not quantizing or tile.depth <= 512 or tile.tokens * tile.depth <= 16 << 10
    ]
    best = min(candidates, key=cost, default=None)
    if best and quantizing and best.tokens * best.depth >= 16 << 10 and best.tokens >= 16:
        return replace(best, warps=8)  # Or x would not fit in the registers.
    return best


def _resident_down(device: Device, sizes: Product, room: int) -> Resident | None:
    """`room` is the shared memory that is left beside a program of the up projection."""

    def cost(tile: Resident) -> float:
        # The weights arrive while the up projection runs, so they count for less.
        operands = (max(tile.tokens, 8) + 0.3 * tile.channels + tile.fold / 2) * tile.depth / 1024
        exchange = 20 + 12 * tile.channels * tile.tokens / 1024 if tile.cluster > 1 else 0
        return (
            operands + exchange + 32 * (_crowds(device, tile, sizes) + (tile.shared_bytes > room))
        )

    shapes = [(64, 1), (32, 1), (16, 1), (8, 1), (64, 2), (64, 4)]
    return min(_residents(device, sizes, shapes), key=cost, default=None)


# Any multiple of 8 would do, but each is a binary to compile when the token count changes.
_PERSISTENT_TOKENS = (40, 64, 80, 104, 128, 152, 176, 192)
# The shared memory that the ring leaves, for the epilogue's transposes and its own alignment.
_UP_SCRATCH_BYTES, _DOWN_SCRATCH_BYTES = 6 << 10, 18 << 10


def _persistent(device: Device, sizes: Product, up: bool) -> Persistent | None:
    """Plain kernels are as fast on a shallow product, and have smaller tiles for few tokens."""
    few = sizes.rows <= 64 or 3 * sizes.tiles(128, 64) < device.multiprocessors
    if few or sizes.depth <= (_LARGE_RUN_DEPTH if up else 256):
        return None

    def cost(tile: Persistent) -> float:
        """In microseconds on an H100. Only the last tile's epilogue is not overlapped."""
        waves = ceil_div(tile.clusters(sizes), device.multiprocessors // tile.cluster)
        fixed, each_token = (0.09, 0.0027) if tile.cluster == 1 else (0.03, 0.0029)
        each_step = max(0.235, fixed + each_token * tile.tokens)
        return waves * each_step * ceil_div(sizes.depth, tile.step) + 0.012 * tile.tokens

    # With few tiles of tokens, or one wave, the hardware merges neighbours' loads by itself.
    candidates = [
        fitted(device, tokens, cluster, up)
        for tokens, cluster in product(_PERSISTENT_TOKENS, (1, 2))
        if cluster == 1
        or (128 <= tokens <= sizes.rows // 7 and sizes.tiles(tokens, 128) > device.multiprocessors)
    ]
    return min(candidates, key=cost)


def fitted(device: Device, tokens: int, cluster: int, up: bool) -> Persistent:
    """Return such a tile with as many stages as fit, up to eight."""
    tile = Persistent(tokens, 8, cluster)
    room = device.shared_bytes - (_UP_SCRATCH_BYTES if up else _DOWN_SCRATCH_BYTES)
    return replace(tile, stages=min(tile.stages, room // tile.stage_bytes))


_LARGEST_FIRST = (
    Streamed(128, 128, warps=8),
    Streamed(128, 64),
    Streamed(64, 64, stages=6),
    Streamed(64, 32, stages=8),
    Streamed(64, 16, step=256, stages=5),
    Streamed(32, 16, fold=2, step=256),
    Streamed(16, 16, fold=4),
)


def _streamed(device: Device, sizes: Product, quantizing: bool = False) -> Streamed:
    """Take the largest tile that keeps nearly every multiprocessor busy."""
    tokens = power_of_two(max(sizes.rows, 1))
    for tile in _LARGEST_FIRST:
        count = sizes.tiles(tile.tokens, tile.channels)
        if tile.tokens <= max(tokens, 16) and count >= 0.9 * device.multiprocessors:
            break
    tile = replace(tile, tokens=min(tile.tokens, max(tokens, 16 // tile.fold)))
    run_depth = _LARGE_RUN_DEPTH if tile.tokens == 128 else _RUN_DEPTH
    if sizes.depth > run_depth * tile.fold:
        tile = replace(tile, run=run_depth // tile.step)
    elif tile.tokens == 128 and count > device.multiprocessors:
        # With one sum, two programs fit, and each multiplies while the other finishes its tile.
        tile = replace(tile, stages=3)
    token_bytes = 4 if quantizing else 1  # A value and its inverse scale.
    stage_bytes = (tile.channels + token_bytes * tile.tokens) * tile.fold * tile.step
    return replace(
        tile,
        stages=min(tile.stages, device.shared_bytes // stage_bytes),
        prefetch=sizes.depth * sizes.width <= _PREFETCH_BYTES,
    )
