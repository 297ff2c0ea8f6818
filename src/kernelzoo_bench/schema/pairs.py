"""Timings of two commits from pairs of processes that took turns on one device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """One process's turn."""

    latency_seconds: float
    host_seconds: float | None = None
    """None where the latency includes the host's time."""
    baseline_seconds: float | None = None
    """Eager PyTorch's latency in the same turn, where it was asked for."""
    lone_seconds: float | None = None
    """The latency behind an ordinary kernel, which only small cases have."""


@dataclass(frozen=True)
class Pair:
    """Readings at the same index were taken one right after the other."""

    base: list[Reading]
    head: list[Reading]
