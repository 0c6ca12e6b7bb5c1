"""Speed beside a peer, measured in one run. `python -m benchmarks --all` runs them all."""
