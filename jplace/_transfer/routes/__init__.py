"""The ways in which data can travel. selection.py says which one serves which leaf."""
