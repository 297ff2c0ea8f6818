"""The plan for rotary embedding on a GPU."""

from collections.abc import Callable

from torch import Tensor

from ..runtime import layout
from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import kernels

_TILE_PAIRS = 1024
_PAIRS_PER_WARP = 256


def rotate(device: Device, examples: tuple[Tensor, ...], backward: bool) -> Callable[..., None]:
    """Return a function of q, k, cos, sin and the two outputs."""
    batch, q_heads, positions, width = examples[0].shape
    k_heads = examples[1].shape[1]
    if not batch * positions * width * (q_heads + k_heads):
        return lambda *tensors: None
    copied = [t.stride(-1) != 1 for t in examples]
    strides = {}
    for name, tensor, copy in zip(("q", "k", "cos", "sin"), examples, copied, strict=True):
        seen = tensor.new_empty(tensor.shape, device="meta") if copy else tensor
        axes = ("batch", "head", "position") if tensor.dim() == 4 else ("batch", "position")
        for axis, size, stride in zip(axes, seen.shape, seen.stride(), strict=False):
            strides[f"{name}_{axis}_stride"] = stride if size > 1 else 0
    half, pairs = examples[2].shape[2] // 2, power_of_two(width // 2)
    rows = min(max(1, _TILE_PAIRS // pairs), power_of_two(max(q_heads, k_heads)))
    launch = Launch(
        kernels.rope,
        (batch * positions * (ceil_div(q_heads, rows) + ceil_div(k_heads, rows)),),
        device,
        warps=min(max(1, rows * pairs // _PAIRS_PER_WARP), 16),
        positions=positions,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        WIDTH=width,
        HALF=half,
        ALIGN=layout.alignment(*strides.values()),
        ROWS=rows,
        BLOCK=power_of_two(half),
        REST=power_of_two(width - 2 * half) if 2 * half < width else 0,
        BACKWARD=backward,
        **strides,
    ).run
    if not any(copied):
        return launch
    return lambda *tensors: launch(
        *(t.contiguous() if copy else t for t, copy in zip(tensors, copied, strict=False)),
        *tensors[4:],
    )
