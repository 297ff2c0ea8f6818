"""The `kernelzoo` command: argument parsing, and calls into the layers below."""
