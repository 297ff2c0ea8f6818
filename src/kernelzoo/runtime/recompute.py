"""Routes that stay the same when `torch.utils.checkpoint` runs a forward pass again.

The second pass must save the same tensors as the first. A module that picks its route by the hooks
and modes of the moment would not, if one of them had come or gone in between.
"""

import inspect
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from .closures import closure_of

Route = TypeVar("Route")

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def remembered(owner: object, route: Route) -> Route:
    """Return `route`, or in a recomputation the one that `owner` took at this point before."""
    if is_compiling() or not (hooks := _saved_tensor_hooks(True)):
        return route
    # Both passes' hooks refer to one record of the checkpointed call, which counts what is saved.
    scope = closure_of(inspect.unwrap(hooks[0]))
    frame: Any = scope.get("frame")
    if hasattr(frame, "weak_holders"):
        _routes(frame)[id(owner), len(frame.weak_holders)] = route
    elif "target_frame_ref" in scope:
        frame = scope["target_frame_ref"]()
        route = _routes(frame).get((id(owner), frame.recomp_counter[scope["gid"]]), route)
    return route


def remembered_if_any(owner: object, route: Route | None) -> Route | None:
    """For a route that holds tensors. A recomputation prefers its own, if both passes have one."""
    first = remembered(owner, route)
    return first and (route or first)


def _routes(frame: Any) -> dict[tuple[int, int], Any]:
    routes: dict[tuple[int, int], Any] = vars(frame).setdefault("kernelzoo_routes", {})
    return routes
