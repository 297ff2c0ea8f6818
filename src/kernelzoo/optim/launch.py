"""The plan for AdamW on a GPU: the tables of addresses, and the two launches."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from ..runtime import dispatch
from ..runtime.device import Device
from ..runtime.launcher import Chain, Launch
from ..runtime.sizes import ceil_div, power_of_two
from . import kernels
from .records import NUMBERS, Settings, Slot

MOST_TENSORS = 512
"""In one launch, since each program looks through them all for its own."""

_BLOCK_BYTES, _WARPS = 8192, 8
_PREPARE_BLOCK = 32
_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_PREPARE = ("table", "factors", "lr_tensor", "found_inf", "lr", "rate1", "rate2", "weight_decay")
_UPDATE = ("table", "factors", "grad_scale", "found_inf", "rate1", "rate2", "eps")


class Update:
    """Updates parameters that share a device and dtypes, for as long as none of them moves."""

    def __init__(
        self, device: Device, slots: Sequence[Slot], grad_dtype: torch.dtype, maximize: bool
    ) -> None:
        like, count = slots[0].param, len(slots)
        sizes = [slot.param.numel() for slot in slots]
        block = _BLOCK_BYTES // like.element_size()
        *firsts, programs = accumulate((ceil_div(size, block) for size in sizes), initial=0)
        rows = [
            [*(0 if t is None else t.data_ptr() for t in slot), size, first]
            for slot, size, first in zip(slots, sizes, firsts, strict=True)
        ]
        self._where = like.device
        self._lasting = _integers([*(number for row in rows for number in row), *firsts])
        self._new_factors = dispatch.empty((count, 3), torch.float32, like.device)
        prepare = Launch(
            kernels.adamw_prepare,
            (ceil_div(count, _PREPARE_BLOCK),),
            device,
            warps=1,
            count=count,
            BLOCK=_PREPARE_BLOCK,
        )
        update = Launch(
            kernels.adamw_update,
            (programs,),
            device,
            warps=_WARPS,
            count=count,
            DTYPE=_DTYPES[like.dtype],
            GRAD_DTYPE=_DTYPES[grad_dtype],
            AMSGRAD=slots[0].max_exp_avg_sq is not None,
            MAXIMIZE=maximize,
            SEARCH=max(32, power_of_two(count)),
            BLOCK=block,
            RAGGED_BLOCK=4 * 32 * _WARPS,
        )
        self._steps = [(prepare, _PREPARE), *([(update, _UPDATE)] if programs else [])]
        self._chain: Chain | None = None

    def __call__(self, grads: Sequence[Tensor], settings: Settings) -> None:
        """Every call has the same kinds of `settings`."""
        # A copy from pinned memory waits for nothing. Under capture, torch keeps it for replays.
        size, pinned = len(self._lasting) + len(grads), self._where.type == "cuda"
        table = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        torch.cat([self._lasting, _integers([grad.data_ptr() for grad in grads])], out=table)
        given = {
            "table": table,
            "factors": self._new_factors(),
            "lr_tensor": settings.lr,
            "grad_scale": settings.grad_scale,
            "found_inf": settings.found_inf,
        }
        tensors = {
            name: value.to(self._where, non_blocking=True)
            for name, value in given.items()
            if isinstance(value, Tensor)
        }
        self._chain = self._chain or Chain([*tensors, *NUMBERS], self._steps)
        self._chain.run([*tensors.values()], settings.numbers())


def _integers(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")
