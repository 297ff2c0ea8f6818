"""The norms.

Each class declares its cases. `KernelBenchmark` gives it `setup`, `time_call` on the headline
shapes, and on all shapes `track_latency`, `track_speedup`, `track_speedup_vs_peer`,
`track_peak_memory`, `track_error`, `track_ceiling_share`, `track_host_cost` and
`track_host_cost_vs_native`. Small shapes also have `track_lone_latency` and
`track_lone_speedup_vs_peer`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelzoo_bench.asv.benchmark import KernelBenchmark
from kernelzoo_bench.case import Case, Draw, Function, dtype_named, require

from . import hub_peers, peers, quack_peers
from .references import norm as reference


def _inputs(
    draw: Draw, rows: int, width: int, dtype: torch.dtype, *, operands: int, grads: int = 0
) -> list[Tensor]:
    """Return the operands, a weight near 1, and any output gradients."""
    return [
        *[draw.normal(rows, width, dtype=dtype, grad=grads > 0) for _ in range(operands)],
        draw.normal(width, dtype=dtype, mean=1, std=0.2, grad=grads > 0),
        *[draw.normal(rows, width, dtype=dtype) for _ in range(grads)],
    ]


def _add_peers() -> dict[str, Callable[[], Function]]:
    return {
        "liger": peers.liger_add_rms_norm,
        "compile": peers.compiled(reference.add_rms_norm),
        "quack": quack_peers.add_rms_norm,
    }


class FusedAddRMSNorm(KernelBenchmark):
    """The in-place residual add and norm of a decoder layer, from decoding to prefill sizes.

    FlashInfer is the peer with the same contract. The others move the same bytes out of place.
    """

    param_names = ["rows", "width", "dtype"]
    params = [[1, 19, 99, 989], [111, 500, 1024, 3072, 4096, 8192], ["float16", "bfloat16"]]
    headline = [[1, 989], [4096], ["float16"]]
    routine = {"rows": [1, 989], "width": [111, 4096], "dtype": ["float16"]}

    def case(self, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: _inputs(draw, rows, width, element, operands=2),
            ours=require("kernelzoo", "fused_add_rmsnorm"),
            overwrites=(0, 1),
            reference=reference.fused_add_rmsnorm,
            peers={
                "flashinfer": peers.flashinfer_fused_add_rmsnorm,
                "liger": peers.liger_add_rms_norm,
                "compile": peers.compiled(reference.fused_add_rmsnorm),
                "quack": quack_peers.add_rms_norm,
            },
            bytes_moved=(4 * rows + 1) * width * element.itemsize,
        )


class FusedAddRMSNormLarge(FusedAddRMSNorm):
    """The same op where only bandwidth counts."""

    params = [[16384], [4096], ["float16", "bfloat16"]]
    headline = [[16384], [4096], ["float16"]]
    routine = {"dtype": ["float16"]}


class RMSNorm(KernelBenchmark):
    """The forward pass alone."""

    param_names = ["rows", "width", "dtype"]
    params = [[1, 512, 16384], [4096], ["bfloat16"]]
    routine = {"rows": [1, 512]}

    def case(self, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: _inputs(draw, rows, width, element, operands=1),
            ours=require("kernelzoo", "rms_norm"),
            reference=reference.rms_norm,
            peers={
                "flashinfer": peers.flashinfer_rms_norm,
                "liger": peers.liger_rms_norm,
                "compile": peers.compiled(reference.rms_norm),
                "torch": peers.torch_rms_norm,
                "quack": quack_peers.rms_norm,
            },
            hub_peer=hub_peers.rms_norm,
            bytes_moved=(2 * rows + 1) * width * element.itemsize,
        )


class RMSNormTraining(KernelBenchmark):
    """Forward and backward, with gradients for x and the weight."""

    param_names = ["rows", "width", "dtype"]
    params = [[512, 16384], [4096], ["bfloat16"]]

    def case(self, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: _inputs(draw, rows, width, element, operands=1, grads=1),
            output_grads=1,
            ours=require("kernelzoo", "rms_norm"),
            reference=reference.rms_norm,
            peers={
                "liger": peers.liger_rms_norm,
                "compile": peers.compiled(reference.rms_norm),
                "torch": peers.torch_rms_norm,
                "quack": quack_peers.rms_norm,
            },
            hub_peer=hub_peers.rms_norm,
            # Forward reads x and writes y; backward reads x and y's gradient, and writes x's.
            bytes_moved=(5 * rows + 3) * width * element.itemsize,
        )


class WideRMSNormTraining(RMSNormTraining):
    """At Llama 3.1 405B's width, where a row does not fit in registers beside its gradients."""

    params = [[8192], [16384], ["bfloat16"]]


class AddRMSNorm(KernelBenchmark):
    """The out-of-place add and norm, forward, where only bandwidth counts."""

    param_names = ["rows", "width", "dtype"]
    params = [[16384], [4096], ["bfloat16"]]
    routine = {"rows": []}

    def case(self, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: _inputs(draw, rows, width, element, operands=2),
            ours=require("kernelzoo", "add_rms_norm"),
            reference=reference.add_rms_norm,
            peers=_add_peers(),
            bytes_moved=(4 * rows + 1) * width * element.itemsize,
        )


class AddRMSNormTraining(KernelBenchmark):
    """The out-of-place add and norm, forward and backward, with gradients from both outputs."""

    param_names = ["rows", "width", "dtype"]
    params = [[512, 16384], [4096], ["bfloat16"]]
    routine = {"rows": [512]}

    def case(self, rows: int, width: int, dtype: str) -> Case:
        element = dtype_named(dtype)
        return Case(
            inputs=lambda draw: _inputs(draw, rows, width, element, operands=2, grads=2),
            output_grads=2,
            ours=require("kernelzoo", "add_rms_norm"),
            reference=reference.add_rms_norm,
            peers=_add_peers(),
            # Forward reads two and writes two; backward reads the sum and two gradients, and
            # writes the one that both operands share.
            bytes_moved=(8 * rows + 3) * width * element.itemsize,
        )
