"""From a jaxpr to a compiled program that keeps to a budget."""
