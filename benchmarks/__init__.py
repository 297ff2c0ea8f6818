"""The cases that kernelzoo is measured on, the references that define its ops, and its peers."""
