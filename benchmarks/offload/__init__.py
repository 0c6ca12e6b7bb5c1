"""`offload`, beside `jax.jit` and hand-cut loops."""
