"""Sends less of the weights: only the experts that a call chooses, and narrow values packed."""
