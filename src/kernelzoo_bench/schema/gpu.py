"""The facts about a GPU that decide what a package compiles for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """The defaults are an H100's."""

    capability: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    l2_bytes: int = 50 << 20
    memory_bytes: int = 80 << 30
