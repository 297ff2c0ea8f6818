"""kernelzoo inside other libraries."""
