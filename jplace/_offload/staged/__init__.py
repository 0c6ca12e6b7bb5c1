"""A call under `jit`, `grad`, `scan` or `shard_map`, which becomes part of the caller's program."""
