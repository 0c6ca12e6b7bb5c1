"""Errors, sizes, trees, and the locks and threads that an interrupt cannot break."""
