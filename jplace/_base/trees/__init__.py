"""Pytrees, with the containers that JAX does not know."""
