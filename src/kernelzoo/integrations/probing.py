"""Find out what a module computes, by running its own `forward` on small CPU tensors.

The forward runs on a replica, whose weights and children are stand-ins. So a probe needs no real
weights, runs no hook, and changes nothing in the model.
"""

import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from ..runtime.dispatch import call_outside_trace
from .forwards import RECIPE, stock_class

Result = TypeVar("Result")

_TORCHS_OWN = frozenset(vars(Module()))


class Mismatch(Exception):
    """Why a module is not replaced, as a clause about it."""


class Failure(Mismatch):
    """Its `forward` raised an error on a probe's inputs."""


def isolated(probe: Callable[..., Result], *arguments: Any) -> Result:
    """Run a probe in a new thread, where the caller's modes, autocast and tracing do not apply."""

    def run() -> Result:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return probe(*arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def recipe_of(module: Any, recognise: Callable[[Any], Any]) -> Any:
    """Return a module's recipe, after a probe at the first call. A mismatch is a `ValueError`."""
    if not hasattr(module, RECIPE):
        call_outside_trace(_learn, recognise, module)
    return module._kernelzoo_recipe


def _learn(recognise: Callable[[Any], Any], module: Module) -> None:
    try:
        vars(module)[RECIPE] = isolated(recognise, module)
    except Mismatch as reason:
        raise ValueError(f"kernelzoo cannot run a {type(module).__name__}: {reason}") from None


def attempt(function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Call code of the model's, which may fail in any way on inputs that it was not made for."""
    try:
        return function(*arguments, **keywords)
    except Mismatch:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise Failure(f"it fails on a probe ({type(error).__name__}: {cause})") from error


def replica(module: Module, training: bool, stand_ins: Mapping[str, object]) -> Any:
    """Return a shallow copy in which `stand_ins` take the place of the members with those names."""
    copy: Any = object.__new__(stock_class(module))
    members = {**vars(module), **module._parameters, **module._buffers}
    vars(copy).update(
        {
            name: unknown() if isinstance(value, Tensor) else value
            for name, value in members.items()
        },
        training=training,
    )
    for name, child in module._modules.items():
        if child is not None:
            vars(copy)[name] = partial(_call_child, name, child, training)
    vars(copy).update(stand_ins)
    return copy


def unknown() -> Tensor:
    """A stand-in for any tensor that a probe knows nothing of. Few steps are idle with it."""
    return torch.full((), 0.37, dtype=torch.float32)


class FakeChild:
    """A child module whose calls, and those of its own children and methods, go to `function`."""

    def __init__(self, child: object, function: Callable[..., Any]) -> None:
        self._child, self._function = child, function

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._child, name)
        if isinstance(value, Tensor):
            return unknown()
        return FakeChild(value, self._function) if callable(value) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _call_child(name: str, child: Module, training: bool, /, *args: Any, **kwargs: Any) -> Any:
    if next(child.parameters(), None) is not None:
        raise Mismatch(f"it also calls {name}, a {type(child).__name__}")
    return stock_class(child).forward(replica(child, training, {}), *args, **kwargs)


def observe(function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    """Return a function's outputs, and the gradients of a fixed weighted sum of them."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = attempt(function, *[leaf.clone() for leaf in leaves])
    outputs = list(result) if isinstance(result, tuple) else [result]
    if not all(isinstance(output, Tensor) and output.requires_grad for output in outputs):
        raise Mismatch("it returns something other than differentiable tensors")
    weights = [pattern(*output.shape, seed=9).to(output.dtype) for output in outputs]
    grads = attempt(torch.autograd.grad, outputs, leaves, weights, materialize_grads=True)
    return [*(output.detach() for output in outputs), *grads]


def agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether they differ only by fp32 rounding. It tells exact GELU from the tanh one."""
    return len(first) == len(second) and all(
        a.shape == b.shape
        and bool(((a - b).abs() <= 1e-4 * b.abs() + 4e-6 * b.abs().amax(-1, keepdim=True)).all())
        for a, b in zip(first, second, strict=True)
    )


def first_match(
    theirs: Sequence[Callable[..., Any]],
    formulas: Mapping[Result, Callable[..., Tensor]],
    inputs: Sequence[Tensor],
) -> Result | None:
    """Return the key of the first formula that agrees with all of `theirs` on the inputs."""
    seen = [observe(function, *inputs) for function in theirs]
    for key, formula in formulas.items():
        ours = observe(formula, *inputs)
        if all(agree(found, ours) for found in seen):
            return key
    return None


def pattern(*shape: int, seed: int = 0) -> Tensor:
    """Return fixed, irregular values from 0.5 to 1.5 in size, with either sign."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(shape, generator=generator, dtype=torch.float32) * 2 - 1
    return values + values.sign() / 2


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def likeness(module: Module) -> Hashable:
    """Return a key that is equal for modules that a probe could not tell apart."""
    settings = [
        (name, value if isinstance(value, bool | int | float | str) else id(value))
        for name, value in vars(module).items()
        if name not in _TORCHS_OWN
    ]
    tensors = {**module._parameters, **module._buffers}
    return (
        type(module),
        *settings,
        *[(name, getattr(tensor, "shape", None)) for name, tensor in tensors.items()],
        *[(name, likeness(child)) for name, child in module.named_children()],
    )
