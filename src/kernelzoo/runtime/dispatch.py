"""Fast ways round torch's dispatcher and autograd, through torch's private names."""

from collections.abc import Callable, Iterable
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards
from torch.autograd import forward_ad
from torch.compiler import is_compiling

NAMESPACE = __name__.split(".")[-3]
"""Of the custom ops. A build for `kernels` has its own package name, and so its own ops."""

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
OPTIONAL_TYPES = PLAIN_TYPES | {type(None)}
_dispatch_modes = torch._C._len_torch_dispatch_stack
transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether a function transform of `torch.func` is running."""
unwrap_if_dead = torch._C._functorch.unwrap_if_dead
_jit_tracing = torch._C._is_tracing
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
_modules = torch.nn.modules.module

after_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)
"""From inside a backward pass, have a function called when that pass has ended."""

accumulates_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""Whether this backward pass is a plain `backward`, and no `autograd.grad` or one with `inputs`."""

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled

mark_written: Callable[[tuple[torch.Tensor, ...]], None] = torch._C._increment_version
"""Tell autograd that a kernel wrote these tensors, so that it rejects stale saved copies."""

# A CPU build of torch has neither of the two fast functions.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)


def is_eager(tensors: Iterable[object], optional: Iterable[object] = ()) -> bool:
    """Whether these are ordinary tensors and nothing is tracing or intercepting the call.

    The `optional` ones may also be None.
    """
    return (
        not is_compiling()
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and (not optional or OPTIONAL_TYPES.issuperset(map(type, optional)))
        and not (_dispatch_modes() or transforming() or _jit_tracing())
        and forward_ad._current_level < 0
    )


def has_tangent(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether forward-mode differentiation is tracking any of these."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def matcher(tensors: tuple[torch.Tensor, ...]) -> Callable[..., bool] | None:
    """Return a fast test for tensors with these shapes, strides, dtypes and devices.

    It errs only towards no: for example under another autocast state.
    """
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    if len(places) < len(tensors):  # torch's test turns down a tensor that is given twice.
        distinct = itemgetter(*places.values()) if len(places) > 1 else itemgetter(slice(1))
        repeated = itemgetter(*[places[id(tensor)] for tensor in tensors])
        test = matcher(distinct(tensors))
        return test and (lambda *t: all(map(is_, t, repeated(t))) and test(*distinct(t)))
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    matches = guard.check
    return matches if matches(*tensors) else None


def empty(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, strides: tuple[int, ...] = ()
) -> Callable[[], Any]:
    """Return a function that allocates such a tensor. It skips the dispatcher, as Inductor does."""
    strides, index = strides or torch.empty(shape, device="meta").stride(), device.index
    on_current_device = guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate() -> Any:
        if index is not None and current_device() == index:
            return on_current_device(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


class Signature(NamedTuple):
    """What a custom op's schema says about its arguments, by name."""

    name: str
    arguments: list[str]
    required: list[str]
    """The tensors that must be given. A list of tensors has a star before its name."""
    optional: list[str]
    written: dict[int, str]
    """The tensors that the op overwrites, by position."""

    @classmethod
    def parse(cls, schema: str) -> "Signature":
        parsed = torch._C.parse_schema(schema)
        types = {argument.name: str(argument.type) for argument in parsed.arguments}
        required = {"Tensor": "", "List[Tensor]": "*"}
        return cls(
            parsed.name,
            list(types),
            [required[kind] + name for name, kind in types.items() if kind in required],
            [name for name, kind in types.items() if kind == "Optional[Tensor]"],
            {place: a.name for place, a in enumerate(parsed.arguments) if a.is_write},
        )


def may_autocast() -> bool:
    """A quick test, after which a caller asks `torch.is_autocast_enabled` about its own device."""
    return is_compiling() or autocasting()


def is_unhooked(*modules: torch.nn.Module) -> bool:
    """Whether calling any of these runs its class's `forward`, and nothing else."""
    for module in modules:
        own = module.__dict__  # An attribute would go through `Module`'s slower lookup.
        if "forward" in own or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            return False
        if own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return False
    return not has_global_hooks()


def has_global_hooks() -> bool:
    return bool(
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def call_outside_trace(caller: Callable[..., None], function: Any, module: torch.nn.Module) -> None:
    """Run `caller(function, module)`. `torch.compile` does so as it traces, and records nothing."""
    if not torch.compiler.is_dynamo_compiling():
        caller(function, module)
        return
    from torch._dynamo.comptime import comptime

    comptime(_call_with_locals)


def _call_with_locals(context: Any) -> None:
    caller, function, module = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("caller", "function", "module")
    )
    caller.get_function()(function.get_function(), module.value)
