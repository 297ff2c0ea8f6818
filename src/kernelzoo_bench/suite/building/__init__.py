"""From a commit to the modules that a worker imports: copied where that will do, or else built."""
