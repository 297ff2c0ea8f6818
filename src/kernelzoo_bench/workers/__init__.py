"""The one kind of worker process, its pool, and dying with the parent."""
