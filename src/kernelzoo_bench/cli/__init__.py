"""The `kernelzoo` command."""
