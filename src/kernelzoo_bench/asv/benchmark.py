"""The base classes of a project's benchmarks, under the name that projects import."""

from ..suite.benchmark import HARNESS_REVISION, KernelBenchmark, WallClockBenchmark

__all__ = ["HARNESS_REVISION", "KernelBenchmark", "WallClockBenchmark"]
