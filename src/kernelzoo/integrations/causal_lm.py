"""A language model's head and loss as one op, which never holds all the logits.

The model's own `forward` runs, with a head that returns lazy logits. They record any scaling and
capping on their way to `loss_function`, so no model needs a rule of its own.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..runtime import checks
from ..runtime.dispatch import is_unhooked
from ..runtime.recompute import remembered
from ..runtime.sharding import is_dtensor
from . import trl_head
from .causal_loss import loss_of_hidden, loss_of_logits
from .dropped_logits import without_logits
from .forwards import RECIPE, StandIn, View, innermost, redecorated, stock_class
from .lazy import Lazy, computed
from .probing import FakeChild, Mismatch, agree, attempt, parameter_names, pattern, replica
from .wrappers import linear_obstacle, only_places_weights, parallel_of, with_weights

_STAY_LAZY = "lazy"
"""The `skip_logits` with which a model calls the language model inside it."""


class Recipe(NamedTuple):
    head: str
    """The name of a child: the linear layer, or a language model that has it."""
    nested: bool
    obstacle: str | None
    """Why the model needs the logits themselves."""


class Logits(Lazy):
    """`after * tanh(before * head(hidden))`, or `before * head(hidden)` if `after` is None."""

    def __init__(
        self, head: Any, hidden: Tensor, before: float = 1.0, after: float | None = None
    ) -> None:
        self.head, self.hidden, self.before, self.after = head, hidden, before, after
        self.device = hidden.device
        self.widened = False
        self.result: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.head.out_features))

    def value(self) -> Tensor:
        if self.result is None:
            logits: Tensor = self.head(self.hidden)
            logits = logits.float() if self.widened else logits
            logits = logits if self.before == 1 else logits * self.before
            self.result = logits if self.after is None else logits.tanh() * self.after
        return self.result

    def record(self, name: str, *operands: Any) -> "Logits | None":
        before, after = self.before, self.after
        scales = len(operands) == 1 and isinstance(operands[0], int | float) and operands[0] > 0
        if self.result is not None:
            return None
        if scales and name in ("mul", "rmul", "truediv"):
            factor = operands[0] if "mul" in name else 1 / operands[0]
            before, after = (before * factor, None) if after is None else (before, after * factor)
        elif name == "tanh" and after is None:
            after = 1.0
        elif name != "float":
            return None
        later = Logits(self.head, self.hidden, before, after)
        later.widened = self.widened or name == "float"
        return later

    def float(self) -> Any:
        return self.record("float") or self.value().float()

    def tanh(self) -> Any:
        return self.record("tanh") or self.value().tanh()


def is_candidate(module: Any) -> bool:
    stock = stock_class(module)
    return (
        isinstance(getattr(stock, "loss_function", None), property)
        and "labels" in parameter_names(stock.forward)
        and module.get_output_embeddings() is not None
    )


def recognise(model: Any) -> Recipe:
    if stock_class(model).loss_function.fget(model) is not _usual_loss():
        raise Mismatch("its loss_function is not transformers' ForCausalLMLoss")
    if "loss_function" not in innermost(stock_class(model)).__code__.co_names:
        raise Mismatch("its forward computes the loss without loss_function")
    head = model.get_output_embeddings()
    path = next((name for name, child in model.named_modules() if child is head), "")
    name, _, rest = path.partition(".")
    inner = vars(getattr(model, name, model)).get(RECIPE) if rest else None
    recipe = Recipe(name, bool(rest), None)
    seen = _logits_at_the_loss(model, recipe, lazily=False)
    if rest and not (isinstance(inner, Recipe) and inner.obstacle is None):
        return recipe._replace(obstacle=f"{name} has steps of its own round the linear layer")
    lazy = _logits_at_the_loss(model, recipe, lazily=True)
    if lazy is None or seen is None or not agree([lazy], [seen]):
        return recipe._replace(obstacle="it does more with the logits than scale and cap them")
    return recipe


def _usual_loss() -> Any:
    """A model's own package has been imported, so transformers need not be imported here."""
    return sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss


class _Outputs:
    """A stand-in for what a base model returns, with nothing but its first item."""

    def __init__(self, first: Any) -> None:
        self.last_hidden_state = self.logits = first

    def __getitem__(self, index: int | slice) -> Any:
        return (self.logits,)[index]

    def __getattr__(self, name: str) -> Any:
        return None

    def get(self, name: str, default: object = None) -> object:
        return default


def _logits_at_the_loss(model: Any, recipe: Recipe, lazily: bool) -> Tensor | None:
    """Run the model's `forward` round a stand-in for its layers, with logits that reach any cap.

    Return None if lazy logits had to be computed.
    """
    hidden = pattern(1, 3, 8) * torch.tensor([1, 30, 1e5], dtype=torch.float32)[:, None]
    labels, seen, head_calls = torch.zeros(1, 3, dtype=torch.long), [], []

    def project(hidden: Tensor) -> Tensor:
        head_calls.append(hidden)
        return 2 * hidden.flip(-1)

    def loss_function(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(logits)
        return hidden.new_zeros(())

    def base(*args: Any, **kwargs: Any) -> Any:
        return hidden if args and args[0] is hidden else _Outputs(hidden)

    vars(project)["out_features"] = hidden.shape[-1]
    logits: Any = partial(Logits, project) if lazily else project
    stand_ins = {name: FakeChild(child, base) for name, child in model.named_children()}
    stand_ins[recipe.head] = FakeChild(
        getattr(model, recipe.head),
        lambda x=hidden, **__: _Outputs(logits(x)) if recipe.nested else logits(x),
    )
    forward = innermost(stock_class(model))
    names = parameter_names(forward)
    inputs: dict[str, Any] = (
        {"inputs_embeds": hidden} if "inputs_embeds" in names else {"input_ids": labels}
    )
    if "output_router_logits" in names:  # The stand-in has none to make an auxiliary loss from.
        inputs["output_router_logits"] = False
    view = View(replica(model, True, stand_ins), {"loss_function": loss_function})
    attempt(forward, view, **inputs, labels=labels)
    if len(seen) != 1:
        raise Mismatch(f"its forward calls loss_function {len(seen)} times")
    if lazily and (head_calls or not isinstance(seen[0], Logits)):
        return None
    result: Tensor = computed(seen[0])
    return result


def members(stock: Any, keep_logits: bool) -> dict[str, Any]:
    body, chosen_loss, usual_loss = innermost(stock), stock.loss_function.fget, _usual_loss()
    names = list(inspect.signature(body).parameters)[1:]

    def loss_function(self: Any) -> Any:
        chosen = chosen_loss(self)
        return loss_of_logits if chosen is usual_loss else chosen

    @wraps(body)
    def forward(self: Any, *args: Any, skip_logits: Any = None, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        # A bound copy of this method may have outlived `unpatch`.
        if not (hasattr(self, RECIPE) and _skips(self, given, skip_logits, keep_logits)):
            return body(self, *args, **kwargs)
        recipe = self._kernelzoo_recipe
        head = StandIn(getattr(self, recipe.head), _inner_model if recipe.nested else Logits)
        stand_ins = {recipe.head: head, "loss_function": partial(_loss, self.loss_function)}
        result = body(View(self, stand_ins), *args, **kwargs)
        return result if skip_logits == _STAY_LAZY else _without_logits(result, skip_logits is None)

    return {
        "forward": redecorated(stock.forward, forward),
        "loss_function": property(loss_function, stock.loss_function.fset),
    }


def _skips(model: Any, given: dict[str, Any], skip_logits: Any, keep_logits: bool) -> bool:
    if skip_logits is None:
        kept = given.get("logits_to_keep", 0)
        wanted = given.get("labels") is not None and model.training and not keep_logits
        wanted = wanted and isinstance(kept, int) and kept == 0
        return wanted and remembered(model, _obstacle(model) is None)
    if skip_logits == _STAY_LAZY:
        return True
    checks.flag("skip_logits", skip_logits)
    if skip_logits and given.get("labels") is None:
        raise ValueError("skip_logits is True and labels is None; expected labels to score")
    if skip_logits and (obstacle := model._kernelzoo_recipe.obstacle):
        raise ValueError(f"skip_logits is True, but {obstacle}; expected False for this model")
    return bool(skip_logits)


def _inner_model(model: Module, *args: Any, **kwargs: Any) -> Any:
    if is_unhooked(model):  # Otherwise its head's weights may be in place only during the call.
        kwargs["skip_logits"] = _STAY_LAZY
    return model(*args, **kwargs)


def _loss(chosen: Callable[..., Tensor], logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    fusable = chosen is loss_of_logits and isinstance(logits, Logits) and logits.result is None
    if not fusable or remembered(logits.head, _head_obstacle(logits.head)):
        return chosen(computed(logits), *args, **kwargs)
    head, softcap = logits.head, logits.after
    scale = logits.before * (softcap or 1.0)
    parallel = None if is_unhooked(head) else parallel_of(head, beside_fsdp=True)

    def fused(hidden: Tensor) -> Tensor:
        weight, bias = head.weight, head.bias
        if is_dtensor(weight) and not (parallel or is_dtensor(hidden)):
            raise ValueError("the head's weight is a DTensor; expected its input to be one too")
        if abs(scale - 1) > 1e-12:  # Dividing by a cap and multiplying by it may round.
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        hidden = parallel.enter(hidden) if parallel else hidden
        return loss_of_hidden(hidden, weight, bias, softcap, *args, **kwargs)

    return with_weights(head, fused, logits.hidden)


def _without_logits(result: Any, unasked: bool) -> Any:
    if isinstance(result, tuple):
        return tuple(item for item in result if not isinstance(item, Logits))
    if not isinstance(result, dict):
        return computed(result)
    kind = type(result)
    if unasked and not is_compiling() and is_dataclass(kind):
        kind = without_logits(kind)
    return kind(**{name: computed(v) for name, v in result.items() if name != "logits"})


def _obstacle(model: Any) -> str | None:
    """Say why a training step has to compute the logits."""
    recipe: Recipe = model._kernelzoo_recipe
    child = getattr(model, recipe.head)
    if recipe.obstacle:
        return recipe.obstacle
    if trl_head.reads_logits(model):
        return "TRL's SFTTrainer reads them"
    if model.loss_function is not loss_of_logits:
        return "loss_function has been replaced"
    if recipe.nested:
        return _obstacle(child) if is_unhooked(child) else f"{recipe.head} has hooks"
    obstacle = _head_obstacle(child)
    return obstacle and f"{recipe.head} {obstacle}"


def _head_obstacle(head: Module) -> str | None:
    if obstacle := linear_obstacle(head, bias=True):
        return obstacle
    if is_unhooked(head) or only_places_weights(head):
        return None
    parallel = parallel_of(head, beside_fsdp=True)
    if parallel and parallel.style == "column" and not (parallel.local and parallel.splits_output):
        return None
    return "has hooks"


def limit(model: Any) -> str | None:
    if trl_head.has_own_head(model):
        advice = "TRL's trainer runs a head of its own; call kernelzoo.patch_trl() to use ours"
        return None if trl_head.is_patched() else advice
    obstacle = _obstacle(model)
    return obstacle and f"it computes all the logits, since {obstacle}"
