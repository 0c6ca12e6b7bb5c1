"""Copies and checkpoint loads, beside JAX's own calls."""
