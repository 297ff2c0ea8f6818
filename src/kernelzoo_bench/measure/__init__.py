"""Timers, accuracy, memory and ceilings. They run inside a worker."""
