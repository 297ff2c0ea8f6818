"""Prepare/finalize parts for one device. Neither waits for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.sizes import ceil_div
from . import movement
from .formats import Batches, Tokens, Weights
from .parts import PrepareFinalize, Schedule


@dataclass(frozen=True)
class Local(PrepareFinalize):
    """Hands the tokens on as they are."""

    format = "standard"
    differentiable = True

    def schedule(self, tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
        return _schedule(tokens, weights, chunk)

    def prepare(self, tokens: Tokens, schedule: Schedule) -> tuple[Tokens, None]:
        return tokens, None

    def finalize(self, results: Tensor, receipt: None) -> Tensor:
        return results


@dataclass(frozen=True)
class LocalBatched(PrepareFinalize):
    """Copies the tokens into [E, max_tokens, K]. More tokens than that take several rounds."""

    max_tokens: int = 256
    format = "batched"
    differentiable = True

    def __post_init__(self) -> None:
        checks.count("max_tokens", self.max_tokens)

    def schedule(self, tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
        return _schedule(tokens, weights, min(chunk, self.max_tokens))

    def prepare(self, tokens: Tokens, schedule: Schedule) -> tuple[Batches, Any]:
        return batch(tokens, schedule.local_experts, self.max_tokens)

    def finalize(self, results: Tensor, receipt: Any) -> Tensor:
        return movement.combined(results, *receipt)


def _schedule(tokens: Tokens, weights: Weights, chunk: int) -> Schedule:
    experts = len(weights.w1)
    return Schedule(chunk, max(1, ceil_div(len(tokens.x), chunk)), experts, experts)


def batch(tokens: Tokens, experts: int, capacity: int) -> tuple[Batches, Any]:
    """Return at most `capacity` tokens as batches, and the slots' positions and weights.

    A token that names an expert twice takes one row, so no batch can overflow.
    """
    ids, spare = tokens.local_ids(experts), experts * capacity
    chosen = ids.new_zeros((len(ids), experts + 1)).scatter_(1, ids, 1)
    positions = ids * capacity + (chosen.cumsum(0) - chosen).gather(1, ids)
    routed = ids < experts
    targets, positions = (torch.where(routed, positions, none) for none in (spare, -1))

    def spread(rows: Tensor) -> Tensor:
        plain = rows.view(torch.uint8) if rows.element_size() == 1 else rows
        copies = plain.new_empty((spare + 1, rows.shape[1]))
        copies[targets] = plain[:, None]
        return copies[:spare].view(experts, capacity, rows.shape[1]).view(rows.dtype)

    scale = (
        tokens.scale if tokens.scale is None or tokens.scale.dim() == 0 else spread(tokens.scale)
    )
    counts = chosen.sum(0, dtype=torch.int32)[:experts]
    slots, known = ids.numel(), tokens.shared_by(experts)
    x = movement.copied(tokens.x, positions, spread)
    batches = Batches(x, scale, counts, slots, ceil_div(slots, known), tokens.dtype)
    return batches, (positions, tokens.topk_weights)
