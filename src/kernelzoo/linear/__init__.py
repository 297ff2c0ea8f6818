"""The linear layers of a patched model, with or without LoRA adapters. It has no public op."""
