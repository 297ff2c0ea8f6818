"""What the tests of both losses share."""

import math

import torch

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.125},
    "softcap": {"softcap": 5.0},
    "z_loss": {"z_loss": 2**-6},
    "all": {"label_smoothing": 0.1, "softcap": 30, "z_loss": 1e-4},
}
BAD_OPTIONS = [
    *[("reduction", value) for value in ("avg", None, ["mean"])],
    *[("ignore_index", value) for value in (None, -100.5, 2**63)],
    *[("label_smoothing", value) for value in (-0.1, 1.5, math.nan, "0")],
    *[("softcap", value) for value in (0, -1.0, math.inf)],
    *[("z_loss", value) for value in (-1.0, None)],
]


def labels(rows, classes):
    """A label for each row. They repeat every eight rows, and one of those is ignored."""
    index = torch.arange(math.prod(rows.shape[:-1]), device=rows.device) % 8
    target = torch.where(index == 2, -100, (index * 7919 - 1) % max(classes, 1))
    return (target if classes else torch.full_like(target, -100)).view(rows.shape[:-1])


def gradients(loss, **options):
    """Return a function from the arguments to the loss and the gradients, at an awkward scale."""

    def run(*tensors):
        value = loss(*tensors, **options)
        scale = torch.linspace(0.75, 3, value.numel(), device=value.device).view(value.shape)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        return value.detach(), *torch.autograd.grad(value, leaves, scale.to(value.dtype))

    return run
