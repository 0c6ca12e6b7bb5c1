"""The only code that uses JAX's private names, and what reads its traced and compiled programs."""
