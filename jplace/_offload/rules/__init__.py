"""How each op is cut into tiles."""
