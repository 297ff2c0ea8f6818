"""Imported before a check's processes are forked, so that none of them repeats this work."""

import torch._dynamo  # noqa: F401  Meta kernels, autograd and optimizers all import it on demand.
from triton.runtime.cache import triton_key

from ..measure import binaries, stand_in  # noqa: F401

triton_key()  # Hashes Triton's own files.
