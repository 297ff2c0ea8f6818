"""A project's benchmarks: declaring, finding, selecting and running them."""
