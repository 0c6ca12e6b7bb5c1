"""What a compiled program needs, and which of the user's lines need it."""
