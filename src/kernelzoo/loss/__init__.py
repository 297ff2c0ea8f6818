"""Cross-entropy, from logits or from the hidden states before the head."""
