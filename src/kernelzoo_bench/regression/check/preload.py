"""Imported by the fork server, so that none of a check's workers repeats this work."""

import torch._dynamo  # noqa: F401  Meta kernels, autograd and optimizers all import it on demand.
from triton.runtime.cache import triton_key

triton_key()  # Hashes Triton's own files.
