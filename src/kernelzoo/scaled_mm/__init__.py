"""Linear layers and gated MLPs on scaled FP8 weights, as checkpoints store them."""
