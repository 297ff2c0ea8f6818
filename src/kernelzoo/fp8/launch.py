"""Bound launches of the FP8 feed-forward block, and the copies that its kernels may need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import layout
from ..runtime.architectures import specialized
from ..runtime.device import Device
from ..runtime.dispatch import empty
from ..runtime.launcher import Chain, Launch
from ..runtime.sizes import ceil_div
from . import kernels, tiles
from .arguments import BUFFERS, FP8, UNIT, Block, Scales, require_fp8
from .tiles import GemmShape, Streamed, Tile

Again = Callable[[Block, Scales], Tensor]

_INPUT_RUNS = 128
_NUMBERS = ("up_alpha", "down_alpha", "input_reciprocal", "hidden_reciprocal")
_READ_IN_16_BYTES = ("x", "up_weight", "down_weight", "up_inverse_scale", *BUFFERS[1:])


def block(device: Device, named: dict[str, Tensor], again: Again) -> Callable[..., Tensor]:
    """Return a function of such tensors, in this order, and the scales.

    `again` runs a block that has copies in place of the tensors that kernels cannot read.
    """
    example = Block(**named)
    require_fp8("the FP8 blocks", example.x.device)
    on_copies = partial(_on_copies, again, tuple(named))
    if unreadable := _unreadable(example):
        return partial(on_copies, unreadable)
    (width, k), rows = example.up_weight.shape, layout.row_count(example.x)
    up, down = GemmShape(rows, k, width), GemmShape(rows, width, example.out_shape[-1])
    chosen = pick_tiles(device, up, down, example.x.element_size())
    buffers = {"out": (example.out_shape, example.residual.dtype)}
    buffers["hidden_scratch"] = ((rows, width), FP8)
    if chosen.quantizes_first:
        buffers["input_scratch"] = ((rows, k), FP8)
    missing = {n: empty(*form, example.x.device) for n, form in buffers.items() if n not in named}
    names, allocators = [*named, *missing], tuple(missing.values())
    chain = Chain([*names, *_NUMBERS], _steps(device, example, chosen, up, down))
    out = names.index("out")

    def run(*arguments: Any) -> Tensor:
        *tensors, (up_alpha, down_alpha, input_scale, hidden_scale) = arguments
        for allocate in allocators:
            tensors.append(allocate())
        numbers = (up_alpha, down_alpha, 1 / input_scale, 1 / hidden_scale)
        if not chain.run_directly([*map(Tensor.data_ptr, tensors)], numbers):
            pairs = zip(names, tensors, strict=True)
            if misaligned := [n for n, t in pairs if n in _READ_IN_16_BYTES and t.data_ptr() % 16]:
                return on_copies(misaligned, *arguments)
            chain.run(tensors, numbers)
        result: Tensor = tensors[out]
        return result

    return run


def pick_tiles(device: Device, up: GemmShape, down: GemmShape, x_bytes: int) -> tiles.Tiles:
    own = specialized(device, __package__) if all(up) and all(down) else None
    rule = own.pick_tiles if own else tiles.block
    return rule(device, up, down, x_bytes)


def _stride(tensor: Tensor | None, shape: tuple[int, ...]) -> int | None:
    return shape[-1] if tensor is None else layout.row_stride(tensor.expand(shape))


def _unreadable(example: Block) -> list[str]:
    def readable(name: str, tensor: Tensor) -> bool:
        if name in ("gate", "residual", "out"):
            return _stride(tensor, example.out_shape) is not None
        if name == "x":
            stride = layout.row_stride(tensor)  # TMA takes no rows that overlap.
            return stride is not None and stride % UNIT == 0 and stride >= tensor.shape[-1]
        return tensor.is_contiguous()

    named = example._asdict().items()
    return [name for name, t in named if t is not None and t.numel() and not readable(name, t)]


def _on_copies(again: Again, names: tuple[str, ...], unfit: list[str], *arguments: Any) -> Tensor:
    """Copy the operands that are `unfit`, and do without such buffers."""
    given = Block(**dict(zip(names, arguments, strict=False)))
    copies: dict[str, Any] = dict.fromkeys(unfit)
    for name in copies.keys() - BUFFERS:
        tensor = getattr(given, name)
        if name in ("gate", "residual"):
            tensor = tensor.expand(given.out_shape)
        copies[name] = tensor.clone(memory_format=torch.contiguous_format)
    result = again(given._replace(**copies), arguments[-1])
    return result if given.out is None or given.out is result else given.out.copy_(result)


def _steps(
    device: Device, example: Block, chosen: tiles.Tiles, up: GemmShape, down: GemmShape
) -> list[tuple[Launch, tuple[str, ...]]]:
    """Return each launch that has any programs, with the names of its leading arguments."""
    steps: list[tuple[Launch, tuple[str, ...]]] = []
    x, x_stride = ("x", "up_inverse_scale"), layout.dense_row_stride(example.x)
    if chosen.quantizes_first:
        if up.rows * up.k:
            steps.append((_input(device, up, x_stride), (*x, "input_scratch", "input_reciprocal")))
        x, x_stride = ("input_scratch", "nothing"), up.k
    if up.rows * up.width:
        names = ("up_weight", "up_bias", "down_inverse_scale", "hidden_scratch", "up_alpha")
        leading: tuple[str, ...] = (*x, *names, "input_reciprocal", "hidden_reciprocal")
        if not chosen.up.can_quantize:
            leading = (x[0], *names, "hidden_reciprocal")
        steps.append((_up(device, chosen.up, up, x_stride=x_stride), leading))
    if down.rows * down.width:
        by_rows = ("gate", "residual", "out")
        strides = {f"{n}_stride": _stride(getattr(example, n), example.out_shape) for n in by_rows}
        launch = _down(device, chosen.down, down, **strides)
        steps.append(
            (launch, ("hidden_scratch", "down_weight", "down_bias", *by_rows, "down_alpha"))
        )
    return steps


def _input(device: Device, sizes: GemmShape, stride: int) -> Launch:
    return Launch(
        kernels.fp8_input,
        (ceil_div(sizes.rows * sizes.k, UNIT * _INPUT_RUNS),),
        device,
        warps=4,
        rows=sizes.rows,
        x_stride=stride,
        WIDTH=sizes.k,
        BLOCK=_INPUT_RUNS,
        NATIVE=device.fp8,
    )


def _up(device: Device, tile: Tile, sizes: GemmShape, **strides: object) -> Launch:
    if isinstance(tile, Streamed):
        return _streamed(kernels.fp8_up_streamed, device, tile, sizes, **strides)
    launch: Launch = specialized(device, __package__).up(device, tile, sizes, **strides)
    return launch


def _down(device: Device, tile: Tile, sizes: GemmShape, **strides: object) -> Launch:
    if isinstance(tile, Streamed):
        return _streamed(kernels.fp8_down_streamed, device, tile, sizes, **strides)
    launch: Launch = specialized(device, __package__).down(device, tile, sizes, **strides)
    return launch


def _streamed(
    kernel: object, device: Device, tile: Streamed, sizes: GemmShape, **strides: object
) -> Launch:
    return Launch(
        kernel,
        (sizes.tiles(tile.tokens, tile.channels),),
        device,
        warps=tile.warps,
        rows=sizes.rows,
        k=sizes.k,
        K=sizes.k,
        WIDTH=sizes.width,
        CHANNELS=tile.channels,
        TOKENS=tile.tokens,
        FOLD=tile.fold,
        BLOCK_K=tile.block_k,
        STAGES=tile.stages,
        PROMOTE_EVERY=tile.promote_every,
        PREFETCH=tile.prefetch,
        NATIVE=device.fp8,
        **strides,
    )
