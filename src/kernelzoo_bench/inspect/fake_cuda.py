"""A fake CUDA device, so that a case compiles its kernels on a machine without a GPU.

Its CUDA tensors are meta tensors that claim to be on `cuda:0`. They hold nothing, so a case of any
size takes no memory, and code that reads a tensor's values fails. It cannot be uninstalled.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch._C._dynamo import guards
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from triton.runtime.autotuner import Autotuner

from ..case import Case, Draw
from ..schema.gpu import Gpu
from .fake_driver import STREAM, FakeDriver

_CUDA, _META = torch.device("cuda", 0), torch.device("meta")
_ADDRESS_BITS = 40


def install(gpu: Gpu) -> None:
    """Call this before the package is imported, which may keep hold of what is replaced."""
    properties = SimpleNamespace(
        name=f"a fake sm_{gpu.capability}",
        major=gpu.capability // 10,
        minor=gpu.capability % 10,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block_optin=gpu.shared_bytes,
        L2_cache_size=gpu.l2_bytes,
        total_memory=gpu.memory_bytes,
        warp_size=32,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "device": nullcontext(),
        "synchronize": None,
        "current_stream": SimpleNamespace(cuda_stream=STREAM),
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    vars(torch._C).update(_cuda_getDevice=_always(0), _cuda_getCurrentRawStream=_always(STREAM))
    vars(guards).update(
        _empty_strided_cuda=lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=_META
        )
    )
    # Made-up times must not reach the cache from which a real GPU would take its tiles.
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
    triton.runtime.driver.set_active(FakeDriver(gpu))


def prepare(case: Case) -> Callable[[], object]:
    """Return a function that calls ours on inputs of the declared shapes."""
    mode = _MetaAsCuda()
    draw = Draw(torch.device("cpu"))
    draw.device = _CUDA
    with mode:
        inputs = case.inputs(draw)

    def call() -> object:
        with mode:
            return case.runner(case.ours)(*inputs)

    return call


def _always(answer: object) -> Callable[..., object]:
    return lambda *arguments, **options: answer


class _MetaAsCuda(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, int] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if args and isinstance(args[0], Tensor) and args[0].is_meta:
            if name in ("device", "is_cuda", "is_meta"):
                return {"device": _CUDA, "is_cuda": True, "is_meta": False}[name]
            if func is Tensor.data_ptr:
                return self._address(args[0])
        if func in (torch.autograd.grad, torch.autograd.backward):
            # A mode is off while the function that it caught runs, and the backward pass needs it.
            with self, mock.patch("torch.autograd.has_torch_function", _always(False)):
                return func(*args, **kwargs)
        if op := _custom_op(func):  # On meta tensors it would run its fake, and no kernel.
            real = self._within(op._backend_fns.get("cuda") or op._init_fn)
            with mock.patch.object(op, "_abstract_fn", real):
                return func(*args, **kwargs)
        if func is torch.addmm and "out" in kwargs:  # On meta tensors, torch 2.11 fails on a dtype.
            return kwargs["out"]
        if func is Tensor.cuda:
            return args[0].to(_META)
        if func is Tensor.to:
            args = [_META if _names_cuda(argument) else argument for argument in args]
        if _names_cuda(kwargs.get("device")):
            kwargs["device"] = _META
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)

    def _within(self, function: Any) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            with self:
                return function(*arguments, **options)

        return call

    def _address(self, tensor: Tensor) -> int:
        """Keep storages apart and aligned, for code that checks for overlap or alignment."""
        place = self._storages.setdefault(tensor.untyped_storage()._cdata, len(self._storages) + 1)
        return (place << _ADDRESS_BITS) + int(tensor.storage_offset()) * tensor.element_size()


def _names_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _custom_op(func: object) -> Any:
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "")
    return None if name.startswith("prims::") else OPDEFS.get(name)  # torch's own meta kernels.
