"""Argument checks. Each error names the argument, what came and what was expected."""

import math
from typing import Any

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DEVICE_TYPES = ("cuda", "cpu", "meta")


def are_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")


def float_tensors(**tensors: object) -> None:
    """Require dense fp32, fp16 or bf16 tensors, all on the device of the first."""
    typed_tensors({name: (tensor, FLOATS) for name, tensor in tensors.items()})


def typed_tensors(tensors: dict[str, tuple[Any, tuple[torch.dtype, ...]]]) -> None:
    """Require dense tensors, each in one of its dtypes, and all on the device of the first."""
    first: tuple[str, torch.device] | None = None
    for name, (tensor, dtypes) in tensors.items():
        are_tensors(**{name: tensor})
        if tensor.dtype not in dtypes:
            *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
            expected = f"{', '.join(others)} or {last}" if others else last
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
        if tensor.device.type not in _DEVICE_TYPES:
            raise ValueError(f"{name} is on {tensor.device}; expected a CUDA device or the CPU")
        if first is None:
            first = (name, tensor.device)
        elif tensor.device != first[1]:
            raise ValueError(f"{name} is on {tensor.device}; expected {first[1]}, like {first[0]}")


def has_axis(name: str, tensor: torch.Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} has shape []; expected at least one axis")


def shape(name: str, tensor: torch.Tensor, expected: tuple[int, ...], why: str) -> None:
    if tuple(tensor.shape) != tuple(expected):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(expected)}, {why}")


def dtype(name: str, tensor: torch.Tensor, expected: torch.dtype, why: str) -> None:
    if tensor.dtype != expected:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}, {why}")


def number(name: str, value: object, minimum: float = -math.inf) -> None:
    """Require a finite Python number that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a float")
    if not (-math.inf < value < math.inf and value >= minimum):
        bound = "" if minimum == -math.inf else f" of at least {minimum}"
        raise ValueError(f"{name} is {value}; expected a finite number{bound}")


def integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an int")


def size(name: str, value: object) -> None:
    integer(name, value)
    number(name, value, minimum=0)


def count(name: str, value: object) -> None:
    integer(name, value)
    number(name, value, minimum=1)


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}; expected True or False")
