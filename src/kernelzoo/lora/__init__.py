"""Linear layers and gated MLPs with low-rank adapters (LoRA), forward and backward."""
