"""Liger's kernels in a model, and out of it again. It has no undo of its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelzoo_bench.case import Function, require

from . import peers
from .fine_tuning import Implementation, compiled_layers


def liger(fused_head: bool) -> Implementation:
    """`fused_head` is Liger's default. Without it, its in-place loss is faster and holds logits."""
    apply = require("liger_kernel.transformers.monkey_patch", "_apply_liger_kernel_to_instance")
    return Implementation(partial(_applied, apply, fused_head))


def compiled_liger() -> Implementation:
    """Each stock decoder layer under `torch.compile`, and Liger's in-place loss on bf16 logits."""
    loss = partial(_shifted_loss, peers.liger_cross_entropy(in_place=True))
    torch.compiler.reset()  # Dynamo stops compiling after a few shapes unless reset.
    return Implementation(partial(compiled_layers, partial(_with_loss, loss)))


@contextmanager
def _with_loss(loss: Function, model: Any) -> Iterator[None]:
    model.loss_function = loss
    try:
        yield
    finally:
        del model._loss_function


@contextmanager
def _applied(apply: Function, fused_head: bool, model: Any) -> Iterator[None]:
    modeling = sys.modules[type(model).__module__]
    scopes = [vars(changed) for changed in (modeling, *model.modules())]
    saved = [dict(scope) for scope in scopes]
    try:
        apply(model=model, fused_linear_cross_entropy=fused_head)
        if not fused_head:
            # Liger's own switch for this replaces torch's function, after an fp32 copy is made.
            model.loss_function = partial(_shifted_loss, peers.liger_cross_entropy(in_place=True))
        yield
    finally:
        for scope, before in zip(scopes, saved, strict=True):
            for added in scope.keys() - before.keys():
                del scope[added]
            scope.update(before)


def _shifted_loss(loss: Function, logits: Tensor, labels: Tensor, *_: Any, **__: Any) -> Any:
    return loss(logits.flatten(0, 1), pad(labels[:, 1:], (0, 1), value=-100).flatten())
