"""The engine and `prefetch`, beside thread pools, Dask and Grain."""
