"""Tests of the passes, the rules and the loops that they make."""
