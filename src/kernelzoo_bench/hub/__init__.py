"""Hugging Face `kernels`: writing a build for it, and loading modules through it."""
