"""Worker threads, streams, device contexts, their pool, `copy_async`, `prefetch` and the engine."""
