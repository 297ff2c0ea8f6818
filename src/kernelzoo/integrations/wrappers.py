"""What other libraries have put round a module, and whether a fusion may step past it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Linear, Module

from ..runtime.closures import cells_of, closure_of
from ..runtime.dispatch import PLAIN_TYPES, has_global_hooks, is_unhooked
from ..runtime.sharding import dtensors, is_dtensor
from .forwards import Shadowed

_STYLES = {
    "ColwiseParallel": "column",
    "UnitColwiseParallel": "heads",
    "RowwiseParallel": "row",
    "SequenceParallel": "sequence",
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class Parallel(NamedTuple):
    """How tensor parallelism, torch's or transformers', converts a module's input and output."""

    style: str
    mesh: Any
    given: tuple[Any, ...]
    """The placements that a plain input is taken to have."""
    result: tuple[Any, ...] | None
    local: bool
    """Whether the output is handed on as a plain tensor."""

    def enter(self, x: Tensor) -> Any:
        if is_dtensor(x):
            return x
        return dtensors().DTensor.from_local(x, self.mesh, self.given, run_check=False)

    def leave(self, y: Any) -> Any:
        if self.result is not None and y.placements != self.result:
            y = y.redistribute(placements=self.result)
        return y.to_local() if self.local else y

    @property
    def splits_output(self) -> bool:
        """Whether each rank hands on only its own columns."""
        return self.style in ("column", "heads") and self.result == (dtensors().Shard(-1),)


def parallel_of(module: Module, beside_fsdp: bool = False) -> Parallel | None:
    """Return the module's tensor parallelism, if calling it adds nothing else to its `forward`."""
    if is_compiling() or _has_other_hooks(module):
        return None
    before, after = (
        [hook for hook in getattr(module, name).values() if not (beside_fsdp and _is_fsdps(hook))]
        for name in _HOOKS
    )
    if "forward" in vars(module):
        return None if before or after else _of_transformers(module)
    return _of_torch(*before, *after) if len(before) == len(after) == 1 else None


def _of_transformers(module: Any) -> Parallel | None:
    scope = closure_of(module.forward)
    if bound_forward_cell(module) is None or not (name := _STYLES.get(_name_of(scope["self"]))):
        return None
    style, mesh = scope["self"], scope["mesh"]
    if name == "sequence":
        given = dtensors().Shard(style.sequence_dim)
        return Parallel(name, mesh, (given,), None, style.use_local_output)
    if name == "heads" and module._unit_mesh.size(1) > 1:  # Some ranks hold the same heads.
        return None
    layouts = (style.input_layouts,), (style.output_layouts,)
    return Parallel(name, mesh, *layouts, style.use_local_output)


def _name_of(style: object) -> str:
    return type(style).__name__ if type(style).__module__.startswith("transformers.") else ""


def _of_torch(before: Any, after: Any) -> Parallel | None:
    scope = closure_of(before) | closure_of(after)
    steps: list[Any] = [scope.get("input_fn"), scope.get("output_fn")]
    functions: list[Any] = [getattr(step, "func", None) for step in steps]
    if not all(getattr(f, "__module__", "").startswith("torch.distributed.") for f in functions):
        return None
    name = _STYLES.get(functions[0].__qualname__.partition(".")[0])
    if name is None:
        return None
    *result, local = steps[1].args
    placements = tuple(result[0]) if result else None
    return Parallel(name, scope["device_mesh"], tuple(steps[0].args[0]), placements, local)


def bound_forward_cell(module: Module) -> Any:
    """Return where transformers' tensor parallelism keeps the class's `forward`, or None."""
    cell = cells_of(vars(module).get("forward")).get("original_forward")
    is_classs = cell and getattr(cell.cell_contents, "__func__", None) is type(module).forward
    return cell if is_classs and "mesh" in cells_of(module.forward) else None


def _is_fsdps(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _has_other_hooks(module: Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks or has_global_hooks())


def only_watches_output(module: Module) -> bool:
    """Whether a call reaches the class's `forward` with the arguments as they were given."""
    return not ("forward" in vars(module) or module._forward_pre_hooks or _has_other_hooks(module))


def only_places_weights(module: Module) -> bool:
    """Whether all that is round the module is FSDP2, or accelerate's hook for devices."""
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    if is_compiling() or _has_other_hooks(module) or not all(map(_is_fsdps, hooks)):
        return False
    return "forward" not in vars(module) or _has_device_hook(module)


def computes_the_same(activation: Module) -> bool:
    """Whether its `forward` has been replaced only by accelerate, or by `kernels` with a kernel."""
    if activation._forward_hooks or activation._forward_pre_hooks or _has_other_hooks(activation):
        return False
    return hasattr(activation, "_kernel_repo") or _has_device_hook(activation)


def _has_device_hook(module: Module) -> bool:
    members = vars(module)
    return (
        type(members.get("_hf_hook")).__name__ == "AlignDevicesHook"
        and getattr(members["_old_forward"], "__func__", None) is type(module).forward
        and getattr(members["forward"], "__wrapped__", None) is members["_old_forward"]
    )


def with_weights(module: Module, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Call `function` in place of the module's `forward`, while its weights are in place."""
    if is_unhooked(module):
        return function(x)
    results = []

    def forward(x: Tensor) -> Tensor:
        results.append(function(x))
        return results[0]

    stand_ins: dict[str, Any] = {
        name: {key: hook for key, hook in getattr(module, name).items() if _is_fsdps(hook)}
        for name in _HOOKS
    }
    stand_ins["_old_forward" if _has_device_hook(module) else "forward"] = forward
    with Shadowed(module, stand_ins):
        returned: Tensor = module(x)
    # FSDP2's mixed precision may have rounded it, as if it were logits.
    return returned if returned.dtype == results[0].dtype else results[0]


def linear_obstacle(linear: Any, bias: bool = False) -> str | None:
    """Say how a module differs from `x @ weight.T`, or with `bias` from that plus a bias."""
    kind = type(linear)
    if kind.forward is not Linear.forward:
        return f"is a {kind.__module__.partition('.')[0]} {kind.__name__}"
    if not bias and linear.bias is not None:
        return "has a bias"
    weight = linear.weight
    if type(weight) not in PLAIN_TYPES and not is_dtensor(weight):
        return f"has a {type(weight).__name__} as its weight"
    return None


def held_parameters(linear: Any) -> dict[str, Any]:
    """Each layer of a model asks at every step, so this avoids `Module`'s slow lookup."""
    if "weight" in linear.__dict__ or "bias" in linear.__dict__:
        return {"weight": linear.weight, "bias": linear.bias}
    held: dict[str, Any] = linear._parameters
    return held


def plain_parameters(linears: list[Any]) -> list[Any] | None:
    """Return the weights and then the biases, if these are ordinary linear layers without hooks."""
    weights, biases = [], []
    for linear in linears:
        if type(linear) is not Linear:
            return None
        held = held_parameters(linear)
        if type(held["weight"]) not in PLAIN_TYPES:
            return None
        weights.append(held["weight"])
        biases.append(held["bias"])
    return weights + biases if is_unhooked(*linears) else None


def first_obstacle(parent: Any, names: tuple[str, ...], bias: bool = False) -> str | None:
    """Say why one of these children, all linear layers, has to be called as a module."""
    for name in names:
        linear = getattr(parent, name)
        if found := linear_obstacle(linear, bias):
            return f"{name} {found}"
        if not is_unhooked(linear) and parallel_of(linear) is None:
            return f"{name} has hooks"
    return None
