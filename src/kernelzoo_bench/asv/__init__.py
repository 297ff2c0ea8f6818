"""The asv plugin and the benchmark base class: the only code that touches asv's insides."""
