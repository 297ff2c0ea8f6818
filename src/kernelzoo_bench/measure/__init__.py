"""Timers, memory, error and ceilings, and the worker process that runs them."""
