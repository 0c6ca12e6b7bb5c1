"""Computes values again near far users, where that takes less time than a trip to the host.

activations.py does so in straight code, and residuals.py between two scans, with pairs.py,
levels.py and nested.py. Both ask choice.py what to keep. constants.py and sums.py move the large
values before and after a loop into its body. ties.py finds the comparisons that a second rounding
would break. With no host, branches.py recomputes between two branches, and barriers.py keeps
XLA from undoing any of it.
"""
