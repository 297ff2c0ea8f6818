"""The cases that kernelzoo is measured on, the references that define its ops, and its peers."""

import os

# Liger's MoE would tune itself for minutes a shape. It reads this when any part of it is imported.
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
