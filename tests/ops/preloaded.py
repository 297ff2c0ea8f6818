"""What each process of `offline_gpu.in_subprocess` would otherwise spend seconds on."""

import gc

import torch.fx.experimental.symbolic_shapes  # noqa: F401 (autograd imports it at first use)
from triton.runtime.cache import triton_key

from . import promises  # noqa: F401

triton_key()
gc.freeze()
