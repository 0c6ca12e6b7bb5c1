"""Programs that run out of memory, and what jplace says of them."""
