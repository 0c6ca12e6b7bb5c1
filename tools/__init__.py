"""Development tools that the tests and the benchmarks share."""
