"""The asv plugin: the only code that touches asv's insides."""
