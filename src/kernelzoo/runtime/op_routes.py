"""Define an op once, and get the three routes by which a call can reach its kernels.

1. A plain eager call runs the op's function directly. Torch's dispatcher would cost several times
   as much as a kernel launch.
2. An eager call that records a gradient runs it inside an `autograd.Function`.
3. Under `torch.compile`, `torch.export`, a dispatch mode or a tensor subclass, the call goes
   through a registered custom op, which is what those need to see.

On the third route, DTensors first go to the op's `sharded` rule, which is given the op itself and
then the arguments (see `sharding.py`). Without a rule, torch refuses them. `torch.func` gets a
wrapper (see `transforms.py`).

Each decorator takes the custom op's schema and returns a function that picks the route. Arguments
are positional, as in the schema, with the tensors first. Parameters with defaults are extras for
the eager routes, such as permission to overwrite a buffer. The custom op never receives them.

`fake` returns empty outputs of the right shapes, for tracing. `check` validates the arguments
before the custom op gets them; on the eager routes the op's planner does that, once for each kind
of call. An op or its `fake` may return None for an output that was not asked for. The custom op
returns an empty tensor in its place.
"""

import inspect
from collections.abc import Callable, Iterable
from textwrap import indent
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .dispatch import (
    NAMESPACE,
    Signature,
    any_requires_grad,
    eager_apply,
    has_tangent,
    is_eager,
    keeps_graph,
    transforming,
)
from .sharding import any_dtensor
from .transforms import refuse_tangents, transformable

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]

_AS_BYTES = {torch.float8_e4m3fn: torch.uint8, torch.float8_e8m0fnu: torch.int8}
_FROM_BYTES = {byte: own for own, byte in _AS_BYTES.items()}

# The bodies of the functions that pick a route. They are compiled with each op's own parameters,
# as `dataclasses` compiles an `__init__`. One generic function of `*arguments` would add a tenth to
# a small op's host time.
_INFERENCE = """
    if is_eager(({required}), ({optional} {extras})):
        return run({arguments} {keywords})
    return traced({arguments} {keywords})
"""
# Autograd spends time on each argument, so all but the tensors reach it as one.
_DIFFERENTIABLE = """
    if not is_eager(({required}), ({optional})):
        return traced({arguments})
    if torch.is_grad_enabled() and any_requires_grad({required} {optional}):
        return apply({required} {optional} (({arguments}), ({extras})))
    return run({arguments}){pick}
"""
_BACKWARD = """
    if not torch.is_grad_enabled() and is_eager(({required}), ({optional})):
        return run({arguments} {keywords})
    return traced({arguments})
"""


def inference_op(
    schema: str,
    *,
    check: Function,
    fake: Function,
    sharded: Function | None = None,
    fp8_as_bytes: bool = False,
) -> Decorator:
    """Define an op whose outputs carry no gradient. Its extras are optional tensors.

    With `fp8_as_bytes`, float8 arguments cross the custom op as integers, since
    `torch.library.opcheck` cannot compare float8.
    """
    signature = Signature.parse(schema)

    def define(run: Function) -> Function:
        def run_on_bytes(*arguments: Any) -> Any:
            return run(*_viewed(arguments, _FROM_BYTES))

        custom_op = _register(schema, run_on_bytes if fp8_as_bytes else run, fake)
        written = signature.written

        def traced(*arguments: Any, **extras: Any) -> Any:
            check(*arguments, **extras)
            if sharded and any_dtensor(arguments):
                return sharded(routed, *arguments)
            _check_tangents(signature.name, arguments)
            inputs = [
                value.detach() if isinstance(value, Tensor) and place not in written else value
                for place, value in enumerate(arguments)
            ]
            return custom_op(*(_viewed(inputs, _AS_BYTES) if fp8_as_bytes else inputs))

        routed = _router(_INFERENCE, signature, _extras(run), run=run, traced=traced)
        return routed

    return define


def differentiable_op(
    schema: str,
    *,
    check: Function,
    fake: Function,
    save: Function,
    backward: Function,
    sharded: Function | None = None,
    saved_outputs: bool = False,
    as_custom_op: Function | None = None,
) -> Decorator:
    """Define an op with a backward pass.

    `save(ctx, inputs, output, *extras)` stores what `backward(ctx, *grads)` needs. That returns
    a tuple with the gradients of the leading inputs. With
    `saved_outputs`, every output after the first is only for `save`, and callers do not get it.
    A backward pass that needs them again calls the op's `all_outputs`.
    `as_custom_op` is what the custom op runs, if it has to do more than the eager routes.
    """
    signature = Signature.parse(schema)

    nones = (None,) * (len(signature.required) + len(signature.optional) + 1)

    def eager_backward(ctx: Any, *grads: Tensor | None) -> Any:
        found = backward(ctx, *grads)
        return found + nones[len(found) :]

    def leading_gradients(ctx: Any, *grads: Tensor | None) -> Any:
        return backward(ctx, grads[0]) if saved_outputs else backward(ctx, *grads)

    def custom_op_backward(ctx: Any, *grads: Tensor | None) -> Any:
        found = leading_gradients(ctx, *grads)
        return found + (None,) * (len(signature.arguments) - len(found))

    def save_for_custom_op(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if saved_outputs:
            ctx.mark_non_differentiable(*output[1:])
        ctx.owns_outputs = False
        save(ctx, inputs, output)

    def define(run: Function) -> Function:
        def forward(ctx: Any, *inputs: Any) -> Any:
            arguments, extras = inputs[-1]
            output = run(*arguments)
            ctx.owns_outputs = True
            save(ctx, arguments, output, *extras)
            return output[0] if saved_outputs else output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(eager_backward)}
        class_name = signature.name.title().replace("_", "")  # Traces show it, with "Backward".
        apply = eager_apply(type(class_name, (torch.autograd.Function,), methods))
        custom_op = _register(schema, as_custom_op or run, fake)
        custom_op.register_autograd(custom_op_backward, setup_context=save_for_custom_op)
        all_outputs = _dispatching(signature.name, custom_op, save_for_custom_op, leading_gradients)

        def traced(*arguments: Any) -> Any:
            check(*arguments)
            if sharded and any_dtensor(arguments):
                return sharded(routed, *arguments)
            output = all_outputs(*arguments)
            return output[0] if saved_outputs else output

        source = _DIFFERENTIABLE.replace("{pick}", "[0]" if saved_outputs else "")
        routed = _router(source, signature, _extras(save), run=run, traced=traced, apply=apply)
        vars(routed)["all_outputs"] = all_outputs
        return routed

    return define


def backward_op(schema: str, *, fake: Function) -> Decorator:
    """Define a step of a backward pass.

    Under `create_graph` it takes the custom op, which has no derivative. So a second derivative
    raises an error, and is never silently zero.
    """

    def define(run: Function) -> Function:
        signature = Signature.parse(schema)
        traced = _dispatching(signature.name, _register(schema, run, fake))
        return _router(_BACKWARD, signature, _extras(run), run=run, traced=traced)

    return define


def take_saved(ctx: Any, grad: Tensor) -> tuple[tuple[Any, ...], bool]:
    """Return the saved tensors, and whether this backward pass may overwrite the op's own.

    It may if no caller has seen them and no later pass needs them. The graph then lets go of them.
    """
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() or not is_eager((grad,), saved):
        return saved, False
    ctx.maybe_clear_saved_tensors()
    return saved, ctx.owns_outputs and not keeps_graph()


def records_gradient(*values: object) -> bool:
    """Whether autograd tracks any of these. It is safe before the arguments have been checked."""
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def _dispatching(name: str, custom_op: Function, *autograd: Function) -> Function:
    transformed = transformable(name, custom_op, *autograd)

    def call(*arguments: Any) -> Any:
        if not is_compiling() and transforming():
            return transformed(*arguments)
        _check_tangents(name, arguments)
        return custom_op(*arguments)

    return call


def _check_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    lists = [value if isinstance(value, list) else [value] for value in arguments]
    if has_tangent([value for values in lists for value in values if isinstance(value, Tensor)]):
        refuse_tangents(name)


def _extras(function: Function) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _router(
    body: str, signature: Signature, extras: dict[str, Any], **routes: Function
) -> Function:
    lists = {
        "arguments": signature.arguments,
        "required": signature.required,
        "optional": signature.optional,
        "extras": extras,
        "keywords": [f"{name}={name}" for name in extras],
    }
    texts = {key: "".join(f"{item}, " for item in items) for key, items in lists.items()}
    parameters = texts["arguments"] + texts["extras"]
    router = indent(f"def {signature.name}({parameters}):{body.format(**texts)}", "    ")
    source = f"def bind({', '.join(routes)}):\n{router}    return {signature.name}"
    scope: dict[str, Any] = {
        "torch": torch,
        "is_eager": is_eager,
        "any_requires_grad": any_requires_grad,
    }
    exec(compile(source, f"<routes of {signature.name}>", "exec"), scope)
    function: Function = scope["bind"](**routes)
    function.__defaults__ = tuple(extras.values())
    return function


def _register(schema: str, run: Function, fake: Function) -> Any:
    signature = Signature.parse(schema)
    custom_op = torch.library.custom_op(
        f"{NAMESPACE}::{signature.name}",
        _adapted(run),
        mutates_args=tuple(signature.written.values()),
        schema=schema.removeprefix(signature.name),
    )
    custom_op.register_fake(_adapted(fake))
    return custom_op


def _adapted(function: Function) -> Function:
    """The dispatcher passes lists, which plans cannot hash, and takes no None among the outputs."""

    def call(*arguments: Any) -> Any:
        output = function(*[tuple(a) if isinstance(a, list) else a for a in arguments])
        if not isinstance(output, tuple):
            return output
        like = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
        return tuple([like.new_empty(0) if o is None else o for o in output])

    return call


def _viewed(values: Iterable[Any], dtypes: dict[torch.dtype, torch.dtype]) -> list[Any]:
    return [
        v.view(dtypes[v.dtype]) if isinstance(v, Tensor) and v.dtype in dtypes else v
        for v in values
    ]
