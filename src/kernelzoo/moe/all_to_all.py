"""Prepare/finalize parts for expert parallelism over `torch.distributed`.

A token goes once to each rank that has any of its experts, and that rank's weighted sum comes back.
The sizes of those messages depend on the routing, so these parts wait for the device.
Gradients take the same ways in the other direction.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.op_routes import records_gradient
from ..runtime.sizes import ceil_div
from . import movement
from .collectives import Ranks
from .formats import Batches, Tokens, Weights
from .local import batch
from .parts import Format, PrepareFinalize, Schedule

_SCALINGS = ("", "tensor", "token", "group")
_SHARED = (
    "the width of hidden_states",
    "the dtype of hidden_states",
    "top-k",
    "the kind of quantisation",
    "apply_router_weight_on_input",
    "the length of expert_map",
    "max_tokens",
)
_OWN = 6
"""A rank also tells its rounds, its experts, and four things about gradients."""
_REFUSED = -1


@dataclass(frozen=True)
class AllToAll(PrepareFinalize):
    """Each rank passes its own tokens and experts, with global ids. `group` defaults to the world.

    With `expert_map`, each rank says which experts it has. Without, they follow in rank order.
    """

    group: Any = None
    format: ClassVar[Format] = "standard"
    differentiable: ClassVar[bool] = True

    def schedule(self, tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
        return _agree(Ranks.of(self.group, tokens.x.device), tokens, weights, chunk, 0)

    def refuse(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            Ranks.of(self.group, None).gather(torch.full((_OWN + len(_SHARED),), _REFUSED), "sizes")

    def prepare(self, tokens: Tokens, schedule: Schedule) -> tuple[Tokens | Batches, Any]:
        return _dispatch(Ranks.of(self.group, tokens.x.device), tokens, schedule)

    def finalize(self, results: Tensor, receipt: Any) -> Tensor:
        ranks, sent, received, positions, schedule = receipt
        rows = _send(ranks, schedule, results, received, sent, "results", schedule.recorded[2])
        return movement.combined(rows, positions, None)


@dataclass(frozen=True)
class AllToAllBatched(AllToAll):
    """The same, into [E_local, ranks * max_tokens, K]. A rank sends `max_tokens` in a round."""

    max_tokens: int = 256
    format: ClassVar[Format] = "batched"

    def __post_init__(self) -> None:
        checks.count("max_tokens", self.max_tokens)

    def schedule(self, tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
        ranks = Ranks.of(self.group, tokens.x.device)
        return _agree(ranks, tokens, weights, min(chunk, self.max_tokens), self.max_tokens)

    def prepare(self, tokens: Tokens, schedule: Schedule) -> tuple[Batches, Any]:
        ranks = Ranks.of(self.group, tokens.x.device)
        arrived, journey = _dispatch(ranks, tokens, schedule)
        batches, slots = batch(arrived, schedule.local_experts, ranks.size * self.max_tokens)
        return batches, (slots, journey)

    def finalize(self, results: Tensor, receipt: Any) -> Tensor:
        slots, journey = receipt
        return super().finalize(movement.combined(results, *slots), journey)


def _agree(ranks: Ranks, tokens: Tokens, weights: Weights, chunk: int, max_tokens: int) -> Schedule:
    """Check that the ranks' calls match, and find out who has each expert."""
    expert_map, experts = tokens.expert_map, len(weights.w1)
    shared = (
        tokens.x.shape[1],
        checks.FLOATS.index(tokens.dtype),
        tokens.topk_ids.shape[1],
        _SCALINGS.index(weights.scaling),
        tokens.topk_weights is None,
        -1 if expert_map is None else len(expert_map),
        max_tokens,
    )
    recorded = [records_gradient(t) for t in (tokens.x, tokens.topk_weights)]
    recorded += [records_gradient(*tokens, *weights), torch.is_grad_enabled()]
    own = torch.tensor([max(1, ceil_div(len(tokens.x), chunk)), experts, *recorded, *shared])
    columns = ranks.gather(own, "sizes").T.tolist()
    (rounds, counts, *wanted, enabled), columns = columns[:_OWN], columns[_OWN:]
    if _REFUSED in rounds:
        raise RuntimeError(f"rank {rounds.index(_REFUSED)} refused its arguments; see its error")
    for name, values in zip(_SHARED, columns, strict=True):
        if other := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
            raise ValueError(f"ranks 0 and {other} differ in {name}; expected the same on all")
    if expert_map is None:
        owners = torch.arange(ranks.size).repeat_interleave(torch.tensor(counts))
        local = torch.arange(len(owners)) - sum(counts[: ranks.own])
        expert_map = torch.where(owners == ranks.own, local, -1).to(tokens.x.device)
    else:
        held = (expert_map >= 0) & (expert_map < experts)
        holders = ranks.gather(held.to(torch.uint8), "expert maps")
        # Of several copies a rank takes its own, or else the first. The last row stands for none.
        holders[ranks.own] *= 2
        owners = torch.cat([holders, holders.amax(0, keepdim=True) == 0]).argmax(0)
    # The last entry is for ids that are out of range.
    owners = torch.nn.functional.pad(owners, (0, 1), value=ranks.size).to(tokens.x.device)
    gradients = tuple(map(any, wanted)), None if all(enabled) else enabled.index(0)
    return Schedule(chunk, max(rounds), experts, len(expert_map), expert_map, owners, *gradients)


def _send(
    ranks: Ranks,
    schedule: Schedule,
    rows: Tensor,
    sent: list[int],
    received: list[int],
    what: str,
    recorded: bool,
) -> Tensor:
    """If any rank has `recorded` the exchange, all must, or that one would wait for the others."""

    def back(grad: Tensor) -> Tensor:
        if schedule.absent is not None:
            raise RuntimeError(
                f"rank {schedule.absent} made this call under no_grad, so it cannot join the "
                "backward pass; expected all ranks to record gradients"
            )
        return ranks.exchange(grad, received, sent, f"gradients of {what}")

    if recorded and not rows.requires_grad:
        rows = rows.detach().requires_grad_()
    return movement.moved(rows, lambda rows: ranks.exchange(rows, sent, received, what), back)


def _dispatch(ranks: Ranks, tokens: Tokens, schedule: Schedule) -> tuple[Tokens, Any]:
    assert schedule.owners is not None
    ids, known = tokens.topk_ids.long(), schedule.global_experts
    owner = schedule.owners[torch.where((ids >= 0) & (ids < known), ids, known)]
    wanted = ids.new_zeros((ranks.size + 1, len(ids))).scatter_(0, owner.T, 1)[:-1]
    counts = ranks.gather(wanted.sum(1), "token counts").tolist()
    sent, received = counts[ranks.own], [row[ranks.own] for row in counts]
    target, token = wanted.nonzero(as_tuple=True)
    positions = torch.full_like(wanted.T, -1, memory_format=torch.contiguous_format)
    positions[token, target] = torch.arange(len(token), device=token.device)

    def send(rows: Tensor, what: str, recorded: bool = False) -> Tensor:
        return _send(ranks, schedule, rows, sent, received, what, recorded)

    x, scale, weights = tokens.x, tokens.scale, tokens.topk_weights
    if scale is None:
        x = send(movement.copied(x, positions, lambda x: x[token]), "tokens", schedule.recorded[0])
    else:
        x = send(x.view(torch.uint8)[token], "tokens").view(x.dtype)
        # A whole tensor's scale differs from rank to rank, so it travels with each token.
        scale = send((scale if scale.dim() else scale.expand(len(ids), 1))[token], "scales")
    if weights is not None:
        weights = send(weights[token].float(), "router weights", schedule.recorded[1])
    ids = send(torch.where(owner[token] == target[:, None], ids[token], -1), "expert ids")
    arrived = Tokens(x, scale, weights, ids, schedule.expert_map, tokens.dtype)
    return arrived, (ranks, sent, received, positions, schedule)
