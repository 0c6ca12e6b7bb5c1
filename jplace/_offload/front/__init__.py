"""From a call to a jaxpr: its arguments, its trace, and what cannot be offloaded."""
